"""Position ids that restart at each of the sequences packed into one row."""

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

import torch_ext


def usual(lengths: Tensor, total: int) -> Tensor:
    starts = lengths.cumsum(0) - lengths
    return torch.arange(total) - starts.repeat_interleave(lengths, output_size=total)


def ours(lengths: Tensor, total: int) -> Tensor:
    ones = lengths.new_ones(()).expand(total)
    return torch_ext.cumsum(ones, 0, exclusive=True, offsets=torch_ext.lengths_to_offsets(lengths))


torch.manual_seed(0)
lengths = torch.randint(0, 512, (1024,))
total = int(lengths.sum())
assert torch.equal(ours(lengths, total), usual(lengths, total))

for function in (usual, ours):
    threads = torch.get_num_threads()
    timer = Timer("function(lengths, total)", globals=globals(), num_threads=threads)
    print(f"{function.__name__}: {timer.blocked_autorange().median * 1e6:.0f} us")
