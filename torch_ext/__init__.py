"""Fast gcd and prefix scans for PyTorch that give the same bits every time."""

from torch_ext.ops.gcd import gcd, lcm
from torch_ext.ops.scan import (
    cummax,
    cummin,
    cumprod,
    cumsum,
    lengths_to_offsets,
    linear_scan,
    logcumsumexp,
)

__all__ = [
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "gcd",
    "lcm",
    "lengths_to_offsets",
    "linear_scan",
    "logcumsumexp",
]
