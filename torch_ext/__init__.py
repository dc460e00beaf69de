"""Fast gcd and prefix scans for PyTorch that give the same bits every time."""

from torch_ext.ops.gcd import gcd, lcm

__all__ = ["gcd", "lcm"]
