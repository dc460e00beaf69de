"""Reads and copies the structure of a jagged nested tensor.

Its class, its ragged dimension and its cached least and greatest lengths are private.

Needed for: every torch.
"""

from typing import Any

from torch import Tensor
from torch.nested._internal.nested_tensor import (
    NestedTensor,
    nested_view_from_values_offsets_lengths,
)

__all__ = ["NestedTensor", "jagged_like", "ragged_dim"]


def ragged_dim(x: Any) -> int:
    return x._ragged_idx


def jagged_like(x: Any, values: Tensor) -> Tensor:
    """A view of `values` with the components of x. Gradients pass through it."""
    return nested_view_from_values_offsets_lengths(
        values, x.offsets(), x.lengths(), x._ragged_idx, x._maybe_min_seqlen, x._maybe_max_seqlen
    )
