"""Routes torch's own functions to our kernels."""

import functools
import sys
import threading

from torch import Tensor

from torch_ext._compat.tracing import is_plain, unwrapped
from torch_ext._extension import _C, build_info
from torch_ext.graph.table import OPS

_lock = threading.Lock()
_active: set["Override"] = set()


class Override:
    """Keeps torch's functions routed to our kernels until it is removed."""

    def __enter__(self) -> "Override":
        with _lock:
            _add_overrides()
            _active.add(self)
            _C.enable_overrides(True)
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def remove(self) -> None:
        """Gives torch its kernels back, unless another override is still active."""
        with _lock:
            _active.discard(self)
            _C.enable_overrides(bool(_active))


def override() -> Override:
    """Makes `torch.cumsum`, `torch.gcd` and the rest run our kernels, from now on, in all threads.

    That lasts for the whole process, or until the end of a `with torch_ext.override():` block, or
    until `remove()` is called on the result. Overrides nest.
    """
    return Override().__enter__()


@functools.cache
def _add_overrides() -> None:
    devices = ["CPU"] if build_info.gpu == "none" else ["CPU", "CUDA"]
    for op in OPS:
        if op.in_torch:
            _C.add_override(op.name, devices, _has_rule)


def _has_rule(x: Tensor) -> bool:
    """Other subclasses know only torch's ops. Those reach our kernels once they have unwrapped."""
    x = unwrapped(x)
    return is_plain(x) or is_dtensor(x)


def is_dtensor(x: Tensor) -> bool:
    return type(x) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
