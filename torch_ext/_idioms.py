"""What users write without torch_ext, for `python -m torch_ext` and the benchmarks."""

from typing import Any

import torch
from torch import Tensor


def values_of(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def loop_over_time(a: Tensor, b: Tensor, dim: int) -> Tensor:
    h, steps = torch.zeros_like(b.select(dim, 0)), []
    for gate, term in zip(a.unbind(dim), b.unbind(dim), strict=True):
        h = torch.addcmul(term, gate, h)
        steps.append(h)
    return torch.stack(steps, dim)


def padded_cumsum(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(-1, dtype=lengths.dtype), (1, 0))
