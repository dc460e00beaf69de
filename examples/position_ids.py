"""Position ids that restart at each of the documents packed into the rows of a batch."""

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

import torch_ext


def usual(starts: Tensor) -> Tensor:
    columns = torch.arange(starts.size(1))
    return columns - (columns * starts).cummax(1).values


def ours(starts: Tensor) -> Tensor:
    ones = torch.ones((), dtype=torch.int64).expand(starts.shape)
    return torch_ext.cumsum(ones, 1, exclusive=True, reset=starts)


torch.manual_seed(0)
starts = torch.rand(32, 8192) < 1 / 256  # True at each document's first token.
assert torch.equal(ours(starts), usual(starts))

for function in (usual, ours):
    threads = torch.get_num_threads()
    timer = Timer("function(starts)", globals=globals(), num_threads=threads)
    print(f"{function.__name__}: {timer.blocked_autorange().median * 1e6:.0f} us")
