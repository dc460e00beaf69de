"""The backend's order of reduction, for groups whose transport is NCCL, RCCL or Gloo."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from torch_ext._compat.collectives import reduce_scatter_single
from torch_ext._extension import require
from torch_ext.distributed.runtime.shared_tensors import empty, uses_our_backend

_Op = dist.ReduceOp | dist.ReduceOp.RedOpType

_FIELD_BYTES = 48  # Holds PREMUL_SUM with any factor.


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

    Ranks with CPU tensors raise if they disagree on dtype, op or size. With GPU tensors that is not
    checked, because the host would have to wait for the device.
    """
    require("comm", "torch_ext.distributed.reduce_scatter")
    ranks = dist.get_world_size(group)
    if ranks < 0:  # This process is not in the group.
        return
    if uses_our_backend(group, input.device):
        reduce_scatter_single(output, input, op, group)
        return

    name, factor = _name_and_factor(op)
    if input.device.type == "cpu":
        call = {
            "dtype": str(input.dtype).removeprefix("torch."),
            "op": f"{name}({factor!r})" if name == "PREMUL_SUM" else name,
            "size": f"an input of {input.numel()} elements",
            "output size": f"{output.numel()} elements",
        }
        _require_agreement(call, group)
    if input.numel() != ranks * output.numel():
        raise ValueError(
            f"reduce_scatter: with {ranks} ranks and an output of {output.numel()} elements, "
            f"the input needs {ranks * output.numel()}, but has {input.numel()}"
        )
    with torch.no_grad():
        sent = input.resolve_conj().resolve_neg().contiguous().view(-1)
        received = torch.empty_like(sent)
        if sent.numel() > 0:
            # As bytes, because no transport knows every dtype.
            dist.all_to_all_single(_bytes(received), _bytes(sent), group=group)
        stacked = received.view(ranks, *output.shape)
        torch.ops.torch_ext.reduce_ranks_into(stacked, name, factor, output)


def _require_agreement(call: dict[str, str], group: dist.ProcessGroup | None) -> None:
    """Gloo would return garbage for another dtype, and abort the process on another size."""
    header = bytearray("".join(value.ljust(_FIELD_BYTES) for value in call.values()), "ascii")
    own = header * dist.get_world_size(group)
    heard = own.copy()
    received, sent = (torch.frombuffer(each, dtype=torch.uint8) for each in (heard, own))
    dist.all_to_all_single(received, sent, group=group)
    if heard == own:
        return
    fields = [
        heard[i : i + _FIELD_BYTES].decode().strip() for i in range(0, len(heard), _FIELD_BYTES)
    ]
    ranks = dist.get_process_group_ranks(group or dist.distributed_c10d._get_default_group())
    for index, what in enumerate(call):
        values = fields[index :: len(call)]
        for rank, value in zip(ranks, values, strict=True):
            if value != values[0]:
                raise dist.DistBackendError(
                    f"reduce_scatter: ranks disagree on {what}: "
                    f"rank {ranks[0]} passed {values[0]}, rank {rank} passed {value}"
                )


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
