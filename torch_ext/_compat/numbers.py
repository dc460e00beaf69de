"""Python ints of 2^63 and more, which torch.ops may refuse for a `Scalar` argument.

Needed for: torch 2.5 to 2.10.
"""

import torch

from torch_ext._compat.version import TORCH


def as_op_argument(uint64: int) -> int | torch.Tensor:
    return uint64 if TORCH >= (2, 11) else torch.tensor(uint64, dtype=torch.uint64, device="cpu")
