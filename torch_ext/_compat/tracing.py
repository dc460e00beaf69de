"""Looks through the wrappers and modes with which torch traces and transforms tensors.

`torch.func.debug_unwrap` is missing from the oldest releases, `torch.compiler.is_compiling` is
false inside a dispatch rule, and the rest has no public form.

Needed for: every torch.
"""

from torch import Tensor
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes as untraced

__all__ = ["is_plain", "is_tracing", "untraced", "unwrapped"]


def unwrapped(x: Tensor) -> Tensor:
    """The tensor inside all the wrappers of `torch.func`."""
    return unwrapped(get_unwrapped(x)) if is_functorch_wrapped_tensor(x) else x


def is_plain(x: Tensor) -> bool:
    """Whether x is no subclass with dispatch rules of its own. A fake tensor stands for such."""
    return isinstance(x, FakeTensor) or type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_tracing() -> bool:
    return TracingContext.try_get() is not None
