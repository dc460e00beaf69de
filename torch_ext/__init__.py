"""Fast gcd and prefix scans for PyTorch that give the same bits every time."""

import importlib
from types import ModuleType

from torch_ext import distributed
from torch_ext.graph import registration as _registration
from torch_ext.graph.override import override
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
from torch_ext.ops.selective_scan import selective_scan

__all__ = [
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "distributed",
    "gcd",
    "lcm",
    "lengths_to_offsets",
    "linear_scan",
    "logcumsumexp",
    "override",
    "selective_scan",
]

_registration.register()


def __getattr__(name: str) -> ModuleType:
    if name in ("onnx", "transformers"):  # Optional extras.
        return importlib.import_module(f"torch_ext.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
