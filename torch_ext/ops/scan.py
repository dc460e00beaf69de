"""Prefix scans. `cumsum` describes the arguments that they share."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ext._extension import build_info
from torch_ext.ops import scan_vmap
from torch_ext.ops.dispatch import caller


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
        return _cumsum(x, _axis(dim), exclusive, reverse, offsets, dtype)
    return _cumsum_out(x, _axis(dim), exclusive, reverse, offsets, dtype, out)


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
        return _cumprod(x, _axis(dim), exclusive, reverse, offsets, dtype)
    return _cumprod_out(x, _axis(dim), exclusive, reverse, offsets, dtype, out)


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
        return _logcumsumexp(x, _axis(dim), exclusive, reverse, offsets, dtype)
    return _logcumsumexp_out(x, _axis(dim), exclusive, reverse, offsets, dtype, out)


def cummax(
    x: Tensor, dim: int | Tensor, *, reverse: bool = False, offsets: Tensor | None = None
) -> torch.return_types.cummax:
    """Returns the running maximum and its index along `dim`.

    As in torch, NaN beats every number, and of equal values the one scanned last wins.
    """
    return torch.return_types.cummax(_cummax(x, _axis(dim), reverse, offsets))


def cummin(
    x: Tensor, dim: int | Tensor, *, reverse: bool = False, offsets: Tensor | None = None
) -> torch.return_types.cummin:
    """Returns the running minimum and its index along `dim`, by the rules of `cummax`."""
    return torch.return_types.cummin(_cummin(x, _axis(dim), reverse, offsets))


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
    if initial is not None and not isinstance(initial, Tensor):
        initial = _as_state(_as_number(initial), b)
    if isinstance(a, Tensor):
        return _linear_scan(a, b, _axis(dim), initial, reverse, offsets)
    return _linear_scan_by_number(_as_number(a), b, _axis(dim), initial, reverse, offsets)


def lengths_to_offsets(lengths: Tensor) -> Tensor:
    """Turns n int32 or int64 lengths, along the last dimension, into n + 1 offsets of that dtype.

    Raises:
        RuntimeError: If a length is negative.
        OverflowError: If the total does not fit. On a GPU both are device-side assertions.
    """
    return _lengths_to_offsets(lengths)


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _as_state(value: complex, b: Tensor) -> Tensor:
    """With no dimensions it keeps its precision, yet does not widen the result."""
    dtype = b.dtype if b.dim() == 0 and (b.is_floating_point() or b.is_complex()) else torch.float64
    if isinstance(value, complex):
        dtype = torch.promote_types(dtype, torch.complex64)
    # Some other devices have no doubles, and they compute on the CPU anyway.
    return torch.full((), value, dtype=dtype, device=b.device if b.is_cuda else "cpu")


def _axis(dim: Any) -> Any:
    if type(dim) is int or not isinstance(dim, Tensor):
        return dim
    if dim.numel() != 1 or dim.is_floating_point() or dim.is_complex() or dim.dtype == torch.bool:
        raise TypeError(
            f"dim must be an int or an integer tensor of one element, not a {dim.dtype} tensor "
            f"of shape {list(dim.shape)}"
        )
    return dim.item()


_caller = partial(caller, "scan")
_cumsum, _cumsum_out = _caller("cumsum"), _caller("cumsum", "out")
_cumprod, _cumprod_out = _caller("cumprod"), _caller("cumprod", "out")
_logcumsumexp, _logcumsumexp_out = _caller("logcumsumexp"), _caller("logcumsumexp", "out")
_cummax, _cummin = _caller("cummax"), _caller("cummin")
_linear_scan, _linear_scan_by_number = _caller("linear_scan"), _caller("linear_scan", "Scalar")
_lengths_to_offsets = _caller("lengths_to_offsets")

if "scan" in build_info.families:
    scan_vmap.register()
