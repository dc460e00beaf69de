"""Where a compiled graph gains from our ops. `python -m bench graphs` times the borders."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_ext._extension import build_info

# Along a strided axis of this length or more, ours gain in every dtype.
_LONG_COLUMN = 8


def has_kernel(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and build_info.gpu != "none")


@dataclass(frozen=True)
class Gain:
    """When an op's CPU kernel beats torch's, which is what Inductor would call."""

    elements: int  # From this many.
    # By dtype, the least and greatest length of a contiguous axis along which torch is as fast.
    level: Mapping[torch.dtype, tuple[int, float]] = field(default_factory=dict)

    def is_large(self, x: Tensor) -> bool:
        """A dynamic size counts as large: a call can lose a microsecond, and gain without limit."""
        return not isinstance(x.numel(), int) or x.numel() >= self.elements

    def on_scan(self, x: Tensor, dim: int, saves_a_pass: bool) -> bool:
        if not has_kernel(x.device) or not self.is_large(x) or x.dim() == 0:
            return False
        # For a GPU, Inductor writes a scan of its own, fused with the ops around it, unless the
        # numbers are complex.
        if not x.is_cpu:
            return x.is_complex()
        length = _expected(x.size(dim))
        if length <= 1:
            return False
        if saves_a_pass or (_expected(x.stride(dim)) != 1 and length >= _LONG_COLUMN):
            return True
        least, greatest = self.level.get(x.dtype, (0, 0))
        return not least <= length <= greatest


def _expected(size: int | torch.SymInt) -> float:
    """A size as the example has it, with no guard. One that depends on data may be anything."""
    hint = size if isinstance(size, int) else size.node.hint
    return float("inf") if hint is None else hint
