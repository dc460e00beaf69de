"""The state-space recurrence of Mamba and Mamba-2."""

from typing import Any

from torch import Tensor

from torch_ext.ops.dispatch import operator, quick


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    initial: Tensor | None = None,
    offsets: Tensor | None = None,
    reset: Tensor | None = None,
    return_final: bool = False,
) -> Any:
    """Returns `y`, of the shape and dtype of `x`, without writing the states `h` to memory::

        h[t] = exp(dt[t] * A) * h[t - 1] + dt[t] * outer(x[t], B[t])
        y[t] = h[t] @ C[t] + D * x[t]

    An output has the same bits in a whole sequence, in chunks, token by token, packed, and in any
    batch. The state is float32, or float64 if any operand is.

    Args:
        x: `[batch, length, heads, width]`. For Mamba, `width` is 1.
        dt: `[batch, length, heads]`, after any softplus.
        A: `[heads]` as in Mamba-2, or `[heads, state]` as in Mamba. Negative values decay.
        B: `[batch, length, groups, state]`. Consecutive heads share a group; `state` is 1 to 256.
        C: Of the same shape.
        D: `[heads]` or `[heads, width]`.
        initial: The state before the first step, `[batch, heads, width, state]`. With `offsets`
            each segment starts from it, unless it is `[batch, segments, heads, width, state]`.
        offsets: n + 1 int32 or int64 boundaries from 0 to `length`, which all rows share.
        reset: A bool `[batch, length]`, true where a document starts. The state before it is zero.
        return_final: Also returns the last state, or with `offsets` that of each segment.
    """
    if return_final:
        return quick(_with_final)(x, dt, A, B, C, D, initial, offsets, reset, return_final=True)
    return quick(_plain)(x, dt, A, B, C, D, initial, offsets, reset)


_plain = operator("selective_scan", "selective_scan", "default")
_with_final = operator("selective_scan", "selective_scan", "final")
