"""Generalised advantage estimation over episodes that are packed end to end."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.benchmark import Timer

import torch_ext

GAMMA, LAMBDA = 0.99, 0.95


def usual(errors: Tensor, lengths: Tensor) -> Tensor:
    padded = pad_sequence(list(errors.split(lengths.tolist())))
    for t in reversed(range(len(padded) - 1)):
        padded[t].add_(padded[t + 1], alpha=GAMMA * LAMBDA)
    return padded.t()[torch.arange(len(padded)) < lengths[:, None]]


def ours(errors: Tensor, lengths: Tensor) -> Tensor:
    offsets = torch_ext.lengths_to_offsets(lengths)
    return torch_ext.linear_scan(GAMMA * LAMBDA, errors, 0, reverse=True, offsets=offsets)


torch.manual_seed(0)
lengths = torch.randint(1, 1000, (256,))
errors = torch.randn(int(lengths.sum()))  # reward + GAMMA * next value - value, at each step
torch.testing.assert_close(ours(errors, lengths), usual(errors, lengths), atol=1e-4, rtol=1e-4)

for function in (usual, ours):
    threads = torch.get_num_threads()
    timer = Timer("function(errors, lengths)", globals=globals(), num_threads=threads)
    print(f"{function.__name__}: {timer.blocked_autorange().median * 1e6:.0f} us")
