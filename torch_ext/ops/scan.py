"""Prefix scans. `cumsum` describes the arguments that they share."""

from typing import Any

import torch
from torch import Tensor

from torch_ext._compat.return_types import values_and_indices
from torch_ext.ops.dispatch import NUMBERS, Operator, as_python, operator, quick


def cumsum(
    x: Tensor,
    dim: int | Tensor,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    offsets: Tensor | None = None,
    reset: Tensor | None = None,
    initial: Tensor | complex | None = None,
    return_final: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Any:
    """Returns the running sum along `dim`. With no flags it is `torch.cumsum`.

    Args:
        x: A tensor of any strides.
        dim: An int, or an integer tensor of one element.
        exclusive: Leaves each position's own element out of its output.
        reverse: Runs from the last element to the first.
        offsets: n + 1 int32 or int64 boundaries along `dim`, from 0 to its length, as in
            `cu_seqlens`. The scan restarts at each.
        reset: A bool tensor that broadcasts to the result. Where it is true, nothing that was
            scanned earlier counts, `initial` included.
        initial: The state before each segment, which is never rounded to the result's dtype. It
            broadcasts to the result's shape without `dim`, or has all its dimensions and one entry
            per segment along `dim`.
        return_final: Returns `(output, final)`, where `final` is the state after each segment, in
            double precision or as an integer. It can be the next call's `initial`.
        dtype: What `x` is cast to first, and the result's dtype. By default integers give int64.
        out: Where to write the result. It may be `x`, and its dtype stands in for `dtype`.
    """
    return _accumulate(
        _cumsum, x, dim, exclusive, reverse, offsets, dtype, reset, initial, return_final, out
    )


def cumprod(
    x: Tensor,
    dim: int | Tensor,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    offsets: Tensor | None = None,
    reset: Tensor | None = None,
    initial: Tensor | complex | None = None,
    return_final: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Any:
    """Returns the running product, which is infinite or NaN only where the true one is."""
    return _accumulate(
        _cumprod, x, dim, exclusive, reverse, offsets, dtype, reset, initial, return_final, out
    )


def logcumsumexp(
    x: Tensor,
    dim: int | Tensor,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    offsets: Tensor | None = None,
    reset: Tensor | None = None,
    initial: Tensor | complex | None = None,
    return_final: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Any:
    """Returns `log(cumsum(exp(x)))` with no overflow. Elements of -inf get a zero gradient."""
    return _accumulate(
        _logcumsumexp, x, dim, exclusive, reverse, offsets, dtype, reset, initial, return_final, out
    )


def cummax(
    x: Tensor,
    dim: int | Tensor,
    *,
    reverse: bool = False,
    offsets: Tensor | None = None,
    reset: Tensor | None = None,
) -> torch.return_types.cummax:
    """Returns the running maximum and its index along `dim`.

    As in torch, NaN beats every number, and of equal values the one scanned last wins.
    """
    pair = quick(_cummax)(x, _axis("cummax", dim), reverse, offsets, reset)
    return values_and_indices(torch.return_types.cummax, pair)


def cummin(
    x: Tensor,
    dim: int | Tensor,
    *,
    reverse: bool = False,
    offsets: Tensor | None = None,
    reset: Tensor | None = None,
) -> torch.return_types.cummin:
    """Returns the running minimum and its index along `dim`, by the rules of `cummax`."""
    pair = quick(_cummin)(x, _axis("cummin", dim), reverse, offsets, reset)
    return values_and_indices(torch.return_types.cummin, pair)


def linear_scan(
    a: Tensor | complex,
    b: Tensor,
    dim: int | Tensor,
    *,
    initial: Tensor | complex | None = None,
    reverse: bool = False,
    offsets: Tensor | None = None,
    reset: Tensor | None = None,
    return_final: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Any:
    """Returns `h`, where `h[t] = a[t] * h[t - 1] + b[t]` along `dim`.

    Args:
        a: The gates: a number, or a tensor that broadcasts with `b`.
        b: The terms.
        dim: An axis of the result.
        initial: As for `cumsum`; zero by default. It promotes with `a` and `b`.
        reverse: Computes `h[t] = a[t] * h[t + 1] + b[t]` instead.
        offsets: As for `cumsum`.
        reset: As for `cumsum`. Where it is true, `h` is `b`, whatever the gate.
        return_final: As for `cumsum`.
        dtype: The result's dtype, in place of the promoted one. No operand is cast to it.
        out: Where to write the result. It may be `b`, and its dtype stands in for `dtype`.
    """
    if initial is not None:
        # Between tensors with no dimensions, a float64 state would widen the result.
        is_narrow = isinstance(b, Tensor) and b.dim() == 0 and dtype is None and out is None
        keeps_dtype = is_narrow and (b.is_floating_point() or b.is_complex())
        initial = _as_state(initial, b, b.dtype if keeps_dtype else torch.float64)
    arguments = as_python(a), b, _axis("linear_scan", dim), initial, reverse, offsets, reset, dtype
    if out is None and return_final is False:
        return quick(_linear_scan)(*arguments)
    return _with_options(_linear_scan, arguments, return_final, out)


def lengths_to_offsets(lengths: Tensor) -> Tensor:
    """Turns n int32 or int64 lengths, along the last dimension, into n + 1 offsets of that dtype.

    Raises:
        RuntimeError: If a length is negative.
        OverflowError: If the total does not fit. On a GPU both are device-side assertions.
    """
    return quick(_lengths_to_offsets)(lengths)


def _accumulate(
    op: Operator,
    x: Tensor,
    dim: Any,
    exclusive: bool,
    reverse: bool,
    offsets: Tensor | None,
    dtype: torch.dtype | None,
    reset: Tensor | None,
    initial: Any,
    return_final: bool,
    out: Tensor | None,
) -> Any:
    if type(dim) is not int:
        dim = _axis(op.name, dim)
    if initial is not None:
        initial = _as_state(initial, x, torch.int64)
    if return_final is not False:
        arguments = x, dim, exclusive, reverse, offsets, dtype, reset, initial
        return _with_options(_ALL_OVERLOADS[op.name], arguments, return_final, out)
    if out is None:
        return quick(op)(x, dim, exclusive, reverse, offsets, dtype, reset, initial)
    call = quick(_OUT_OVERLOADS[op.name])
    return call(x, dim, exclusive, reverse, offsets, dtype, reset, initial, out=out)


def _with_options(op: Operator, arguments: tuple[Any, ...], return_final: Any, out: Any) -> Any:
    """Each of these two arguments selects an overload by being there."""
    if out is None:
        return quick(op)(*arguments, **({"return_final": return_final} if return_final else {}))
    if return_final:
        return quick(op)(*arguments, return_final=return_final, out=out)
    return quick(op)(*arguments, out=out)


def _as_state(value: Any, operand: Any, dtype: torch.dtype) -> Any:
    """Turns a number into a tensor with no dimensions, of `dtype` if that is of the right sort."""
    value = as_python(value)
    if not isinstance(value, NUMBERS):
        return value
    if isinstance(value, complex):
        dtype = torch.complex128 if dtype == torch.int64 else dtype
        dtype = torch.promote_types(dtype, torch.complex64)
    elif dtype == torch.int64 and isinstance(value, (float, torch.SymFloat)):
        dtype = torch.float64
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        is_exact = dtype == torch.int64 and 0 < value < 2**64
        return torch.tensor(
            value if is_exact else float(value),
            dtype=torch.uint64 if is_exact else torch.float64,
            device="cpu",
        )
    # Some other devices have no doubles, and they compute on the CPU anyway.
    on_gpu = isinstance(operand, Tensor) and operand.is_cuda
    return torch.full((), value, dtype=dtype, device=operand.device if on_gpu else "cpu")


def _axis(name: str, dim: Any) -> Any:
    if type(dim) is int or not isinstance(dim, Tensor):
        return dim
    if dim.numel() != 1 or dim.is_floating_point() or dim.is_complex() or dim.dtype == torch.bool:
        raise TypeError(
            f"{name}: dim must be an int or an integer tensor of one element, "
            f"not a {dim.dtype} tensor of shape {list(dim.shape)}"
        )
    return dim.item()


_cumsum = operator("scan", "cumsum", "default")
_cumprod = operator("scan", "cumprod", "default")
_logcumsumexp = operator("scan", "logcumsumexp", "default")
_ALL_OVERLOADS = {name: operator("scan", name) for name in ("cumsum", "cumprod", "logcumsumexp")}
_OUT_OVERLOADS = {name: operator("scan", name, "out") for name in _ALL_OVERLOADS}
_cummax = operator("scan", "cummax", "default")
_cummin = operator("scan", "cummin", "default")
_linear_scan = operator("scan", "linear_scan")
_lengths_to_offsets = operator("scan", "lengths_to_offsets", "default")
