"""Exact greatest common divisors and least common multiples."""

from collections.abc import Callable
from functools import partial
from numbers import Integral, Number
from typing import Any

import torch
from torch import Tensor

from torch_ext._extension import build_info
from torch_ext.ops.batching import register_vmap
from torch_ext.ops.dispatch import caller

_NUMBERS = (int, torch.SymInt, Number)
# In older releases, torch.ops may refuse a Python int of 2^63 or more.
_TAKES_UINT64 = torch.__version__ >= "2.11"


def gcd(
    a: Tensor | int, b: Tensor | int, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """Returns the greatest common divisor of each pair of elements, as `math.gcd` does.

    The result is never negative, except that in a signed dtype the magnitude of the most negative
    value comes back as that value, as with `abs`. A wider `dtype` avoids that.

    Args:
        a: An integer tensor or a Python int.
        b: Likewise. The two broadcast and promote as in torch.
        dtype: The result's dtype, in place of the promoted one.
        out: Where to write the result: any integer dtype and strides, and may be `a` or `b`.

    Raises:
        OverflowError: If a Python int does not fit the tensor's dtype, or a result does not fit a
            narrower `dtype` or `out`.
    """
    return _gcd(a, b, dtype, out)


def lcm(
    a: Tensor | int, b: Tensor | int, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """Returns the least common multiple of each pair of elements, as `math.lcm` does.

    The arguments are those of `gcd`.

    Raises:
        OverflowError: If a result does not fit its dtype; a wider `dtype` or `out` may hold it. On
            a GPU this is a device-side assertion.
    """
    return _lcm(a, b, dtype, out)


def _as_operand(name: str, value: Any) -> Any:
    if isinstance(value, Integral) and not isinstance(value, int):
        value = int(value)  # One of NumPy's.
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        if not 0 < value < 2**64:
            raise OverflowError(f"{name}: {value} does not fit any integer dtype")
        return value if _TAKES_UINT64 else torch.tensor(value, dtype=torch.uint64, device="cpu")
    return value


def _entry(name: str) -> Callable[..., Tensor]:
    """Returns a function of (a, b, dtype, out) that calls the overload which fits them."""
    # Indexed by 2 * (a is a number) + (b is a number).
    overloads = ("", "Tensor_Scalar", "Scalar_Tensor", "Scalar")
    returning = tuple(caller("gcd", name, overload) for overload in overloads)
    writing = tuple(caller("gcd", name, f"{overload}_out".lstrip("_")) for overload in overloads)

    def call(a: Any, b: Any, dtype: torch.dtype | None, out: Tensor | None) -> Tensor:
        index = 0
        if not isinstance(a, Tensor):
            a = _as_operand(name, a)
            index += 2 if isinstance(a, _NUMBERS) else 0
        if not isinstance(b, Tensor):
            b = _as_operand(name, b)
            index += 1 if isinstance(b, _NUMBERS) else 0
        return returning[index](a, b, dtype) if out is None else writing[index](a, b, dtype, out)

    if "gcd" in build_info.families:
        packet = getattr(torch.ops.torch_ext, name)
        register_vmap(packet.default, partial(_batch_tensors, returning[0]))
        register_vmap(packet.Tensor_Scalar, partial(_batch_with_number, returning[1]))
    return call


def _batch_with_number(
    op: Callable[..., Tensor],
    info: Any,
    batch_dims: tuple[int, None],
    a: Tensor,
    b: int,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, int]:
    return op(a, b, dtype), batch_dims[0]


def _batch_tensors(
    op: Callable[..., Tensor],
    info: Any,
    batch_dims: tuple[int | None, int | None],
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, int]:
    a_rank = a.dim() - (batch_dims[0] is not None)
    b_rank = b.dim() - (batch_dims[1] is not None)
    rank = max(a_rank, b_rank)
    # Promotion treats 0-d operands apart, and must see them as they are within one sample.
    if dtype is None and (a_rank == 0) != (b_rank == 0):
        leading = a.dtype if a_rank else b.dtype
        dtype = None if leading == torch.bool else leading
    elif rank == 0:
        device = (b if batch_dims[0] is None else a).device
        a, b = (x if x.dim() else x.to(device)[None] for x in (a, b))

    def batch_first(x: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            return x
        x = x.movedim(dim, 0) if dim else x
        for _ in range(rank + 1 - x.dim()):
            x = x.unsqueeze(1)
        return x

    return op(batch_first(a, batch_dims[0]), batch_first(b, batch_dims[1]), dtype), 0


_gcd = _entry("gcd")
_lcm = _entry("lcm")
