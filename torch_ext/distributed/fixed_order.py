"""The backend's order of reduction, for groups whose transport is NCCL, RCCL or Gloo."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from torch_ext._extension import require
from torch_ext.distributed.shared_tensors import empty, uses_our_backend

_Op = dist.ReduceOp | dist.ReduceOp.RedOpType


def reduce_scatter(
    output: torch.Tensor,
    input: torch.Tensor,
    op: _Op = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Reduces `input` across the ranks in the fixed tree, and gives rank r's `output` part r of it.

    On any backend and device, the result has the bits that the torch_ext backend gives on one host.
    It costs one all-to-all, and a temporary of the size of `input`. A group that already has the
    torch_ext backend runs its own reduce-scatter.
    """
    require("comm", "torch_ext.distributed.reduce_scatter")
    ranks = dist.get_world_size(group)
    if ranks < 0:  # This process is not in the group.
        return
    if uses_our_backend(group, input.device):
        native = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        native(output, input, op, group)
        return

    if input.numel() != ranks * output.numel():
        raise ValueError(
            f"reduce_scatter: with {ranks} ranks and an output of {output.numel()} elements, "
            f"the input needs {ranks * output.numel()}, but has {input.numel()}"
        )
    name, factor = _name_and_factor(op)
    with torch.no_grad():
        sent = input.resolve_conj().resolve_neg().contiguous().view(-1)
        received = torch.empty_like(sent)
        if sent.numel() > 0:
            # As bytes, because no transport knows every dtype.
            dist.all_to_all_single(_bytes(received), _bytes(sent), group=group)
        stacked = received.view(ranks, *output.shape)
        torch.ops.torch_ext.reduce_ranks_into(stacked, name, factor, output)


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    # One element counts as contiguous whatever its stride, but has no view as another dtype.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _name_and_factor(op: Any) -> tuple[str, float]:
    # A ReduceOp holds a RedOpType, and may hold a factor.
    name = getattr(getattr(op, "op", op), "name", None)
    if name is None:
        raise TypeError(f"reduce_scatter: op must be a torch.distributed.ReduceOp, not {op!r}")
    if name != "PREMUL_SUM":
        return name, 1.0
    if not hasattr(op, "op"):
        raise ValueError("reduce_scatter: PREMUL_SUM needs its factor")
    _, factor = op.__getstate__()
    return name, float(factor)


class FixedOrderReduceScatter:
    """Gives an FSDP2 module gradients whose bits do not depend on how they are bucketed.

    Pass an instance to the module's `set_custom_reduce_scatter`. If the mesh's `group` has the
    torch_ext backend and is given here, the gradient buffers are shared tensors.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        if self._group is not None and torch.device(device).type == "cpu":
            return empty(size, dtype=dtype, group=self._group)
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: _Op,
        async_op: bool = False,
    ) -> None:
        reduce_scatter(output_tensor, input_tensor, op, group)
