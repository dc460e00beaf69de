"""Where a compiled graph gains from our ops. `python -m bench graphs` times the borders."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ext._extension import build_info

# Our CPU scans are at their best with a line for each vector lane.
_ENOUGH_LINES = 8


def has_kernel(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and build_info.gpu != "none")


@dataclass(frozen=True)
class Gain:
    """When an op's CPU kernel beats torch's, which is what Inductor would call."""

    elements: int  # From this many.
    length_per_byte: int = 0  # From this length of the scanned axis, per byte of an element.
    # Of these dtypes, a few lines are no faster. None: of any dtype.
    level: tuple[torch.dtype, ...] | None = ()

    def is_large(self, x: Tensor) -> bool:
        """A dynamic size counts as large: a call can lose a microsecond, and gain without limit."""
        return not isinstance(x.numel(), int) or x.numel() >= self.elements

    def has_many_short_lines(self, x: Tensor, dim: int) -> bool:
        if x.dim() == 0 or not x.is_cpu:
            return False
        length, elements = _expected(x.size(dim)), _expected(x.numel())
        return length < self.length_per_byte * x.element_size() and elements >= self.elements

    def on_scan(self, x: Tensor, dim: int, saves_a_pass: bool) -> bool:
        if not has_kernel(x.device) or not self.is_large(x) or x.dim() == 0:
            return False
        # For a GPU, Inductor writes a scan of its own, fused with the ops around it, unless the
        # numbers are complex.
        if not x.is_cpu:
            return x.is_complex()
        if self.has_many_short_lines(x, dim) or _expected(x.size(dim)) <= 1:
            return False
        if self.level is not None and (saves_a_pass or x.dtype not in self.level):
            return True
        # Torch scans a row of int64 as fast as memory allows.
        if x.dtype == torch.int64 and _expected(x.stride(dim)) == 1:
            return False
        return _expected(x.numel()) >= _ENOUGH_LINES * _expected(x.size(dim))


def _expected(size: int | torch.SymInt) -> float:
    """A size as the example has it, with no guard. One that depends on data may be anything."""
    hint = size if isinstance(size, int) else size.node.hint
    return float("inf") if hint is None else hint
