"""Prefix scans. `cumsum` describes the arguments that they share."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext.ops.dispatch import NUMBERS, as_python, operator, quick

_IS_OLD = torch.__version__ < "2.11"


def cumsum(
    x: Tensor,
    dim: int | Tensor,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    offsets: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the running sum along `dim`. With no flags it is `torch.cumsum`.

    Args:
        x: A tensor of any strides.
        dim: An int, or an integer tensor of one element.
        exclusive: Leaves each position's own element out of its output.
        reverse: Runs from the last element to the first.
        offsets: n + 1 int32 or int64 boundaries along `dim`, from 0 to its length, as in
            `cu_seqlens`. The scan restarts at each.
        dtype: What `x` is cast to first, and the result's dtype. By default integers give int64.
        out: Where to write the result. It may be `x`, and its dtype stands in for `dtype`.
    """
    if out is None:
        return quick(_cumsum)(x, _axis("cumsum", dim), exclusive, reverse, offsets, dtype)
    return quick(_cumsum_out)(x, _axis("cumsum", dim), exclusive, reverse, offsets, dtype, out=out)


def cumprod(
    x: Tensor,
    dim: int | Tensor,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    offsets: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the running product, which is infinite or NaN only where the true one is."""
    if out is None:
        return quick(_cumprod)(x, _axis("cumprod", dim), exclusive, reverse, offsets, dtype)
    return quick(_cumprod_out)(
        x, _axis("cumprod", dim), exclusive, reverse, offsets, dtype, out=out
    )


def logcumsumexp(
    x: Tensor,
    dim: int | Tensor,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    offsets: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `log(cumsum(exp(x)))` with no overflow. Elements of -inf get a zero gradient."""
    if out is None:
        return quick(_logcumsumexp)(
            x, _axis("logcumsumexp", dim), exclusive, reverse, offsets, dtype
        )
    return quick(_logcumsumexp_out)(
        x, _axis("logcumsumexp", dim), exclusive, reverse, offsets, dtype, out=out
    )


def cummax(
    x: Tensor, dim: int | Tensor, *, reverse: bool = False, offsets: Tensor | None = None
) -> torch.return_types.cummax:
    """Returns the running maximum and its index along `dim`.

    As in torch, NaN beats every number, and of equal values the one scanned last wins.
    """
    return _named(
        torch.return_types.cummax, quick(_cummax)(x, _axis("cummax", dim), reverse, offsets)
    )


def cummin(
    x: Tensor, dim: int | Tensor, *, reverse: bool = False, offsets: Tensor | None = None
) -> torch.return_types.cummin:
    """Returns the running minimum and its index along `dim`, by the rules of `cummax`."""
    return _named(
        torch.return_types.cummin, quick(_cummin)(x, _axis("cummin", dim), reverse, offsets)
    )


def linear_scan(
    a: Tensor | complex,
    b: Tensor,
    dim: int | Tensor,
    *,
    initial: Tensor | complex | None = None,
    reverse: bool = False,
    offsets: Tensor | None = None,
) -> Tensor:
    """Returns `h`, where `h[t] = a[t] * h[t - 1] + b[t]` along `dim`.

    Args:
        a: The gates: a number, or a tensor that broadcasts with `b`.
        b: The terms.
        dim: An axis of the result.
        initial: The state before each segment; zero by default. It broadcasts to the result's
            shape without `dim`, or has all its dimensions and one entry per segment along `dim`.
        reverse: Computes `h[t] = a[t] * h[t + 1] + b[t]` instead.
        offsets: As for `cumsum`.
    """
    if initial is not None and isinstance(b, Tensor):
        initial = _as_state(as_python(initial), b)
    return quick(_linear_scan)(
        as_python(a), b, _axis("linear_scan", dim), initial, reverse, offsets
    )


def lengths_to_offsets(lengths: Tensor) -> Tensor:
    """Turns n int32 or int64 lengths, along the last dimension, into n + 1 offsets of that dtype.

    Raises:
        RuntimeError: If a length is negative.
        OverflowError: If the total does not fit. On a GPU both are device-side assertions.
    """
    return quick(_lengths_to_offsets)(lengths)


class _Extrema(NamedTuple):
    values: Tensor
    indices: Tensor


def _named(kind: Any, pair: tuple[Tensor, Tensor]) -> Any:
    # In older releases, Dynamo puts the whole pair into the first field of torch's own type.
    return _Extrema(*pair) if _IS_OLD and torch.compiler.is_dynamo_compiling() else kind(pair)


def _as_state(value: Any, b: Tensor) -> Any:
    """A number gets no dimensions, so it keeps its precision, yet does not widen the result."""
    if not isinstance(value, NUMBERS):
        return value
    dtype = b.dtype if b.dim() == 0 and (b.is_floating_point() or b.is_complex()) else torch.float64
    if isinstance(value, complex):
        dtype = torch.promote_types(dtype, torch.complex64)
    # Some other devices have no doubles, and they compute on the CPU anyway.
    return torch.full((), value, dtype=dtype, device=b.device if b.is_cuda else "cpu")


def _axis(name: str, dim: Any) -> Any:
    if type(dim) is int or not isinstance(dim, Tensor):
        return dim
    if dim.numel() != 1 or dim.is_floating_point() or dim.is_complex() or dim.dtype == torch.bool:
        raise TypeError(
            f"{name}: dim must be an int or an integer tensor of one element, "
            f"not a {dim.dtype} tensor of shape {list(dim.shape)}"
        )
    return dim.item()


_op = partial(operator, "scan")
_cumsum, _cumsum_out = _op("cumsum", "default"), _op("cumsum", "out")
_cumprod, _cumprod_out = _op("cumprod", "default"), _op("cumprod", "out")
_logcumsumexp, _logcumsumexp_out = _op("logcumsumexp", "default"), _op("logcumsumexp", "out")
_cummax, _cummin = _op("cummax", "default"), _op("cummin", "default")
_linear_scan = _op("linear_scan")
_lengths_to_offsets = _op("lengths_to_offsets", "default")
# Compiled backward graphs call these.
_DERIVATIVES = _op("_recurrence"), _op("_softmax_sum"), _op("_record_sum")
