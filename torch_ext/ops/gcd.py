"""Exact greatest common divisors and least common multiples."""

from typing import Any

import torch
from torch import Tensor

from torch_ext._compat.numbers import as_op_argument
from torch_ext.ops.dispatch import Operator, as_python, operator, quick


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
    return _call(_gcd, a, b, dtype, out)


def lcm(
    a: Tensor | int, b: Tensor | int, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """Returns the least common multiple of each pair of elements, as `math.lcm` does.

    The arguments are those of `gcd`.

    Raises:
        OverflowError: If a result does not fit its dtype; a wider `dtype` or `out` may hold it. On
            a GPU this is a device-side assertion.
    """
    return _call(_lcm, a, b, dtype, out)


def _as_operand(name: str, value: Any) -> Any:
    value = as_python(value)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        if not 0 < value < 2**64:
            raise OverflowError(f"{name}: {value} does not fit any integer dtype")
        return as_op_argument(value)
    return value


def _call(op: Operator, a: Any, b: Any, dtype: torch.dtype | None, out: Any) -> Tensor:
    if not isinstance(a, Tensor):
        a = _as_operand(op.name, a)
    if not isinstance(b, Tensor):
        b = _as_operand(op.name, b)
    return quick(op)(a, b, dtype=dtype) if out is None else quick(op)(a, b, dtype=dtype, out=out)


_gcd, _lcm = operator("gcd", "gcd"), operator("gcd", "lcm")
