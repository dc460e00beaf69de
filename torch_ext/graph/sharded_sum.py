"""cumsum along a sharded axis: each rank scans its part, and adds the totals of those before it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torch_ext._extension import _C


def sharded_cumsum(
    arguments: dict[str, Any],
    axis: int,
    dtype: torch.dtype,
    mesh: DeviceMesh,
    mesh_dims: Sequence[int],
) -> Tensor:
    """This rank's part of the result. `mesh_dims` are those that shard the axis."""
    x, exclusive, reverse = arguments["x"], arguments["exclusive"], arguments["reverse"]
    if arguments["dtype"] is not None:
        x = x.to(dtype)
    # Totals stay in the accumulator's type, so that they lose nothing that one scan would keep.
    wide = _accumulator(dtype, x.device)
    sums = torch.ops.torch_ext.cumsum.default(x, axis, exclusive, reverse, None, wide)

    if x.size(axis) == 0:
        total = sums.sum(axis, keepdim=True)
    else:
        end = 0 if reverse else -1
        total = sums.narrow(axis, end, 1)
        if exclusive:
            total = total + x.narrow(axis, end, 1).to(wide)

    totals, place = _gather(total, mesh, mesh_dims)
    earlier = totals[place + 1 :].flip(0) if reverse else totals[:place]
    if earlier.size(0) > 0:
        # One by one, each carry is exactly the last output of the rank before, so that sums of
        # non-negative values never decrease.
        sums.add_(sum(earlier[1:], start=earlier[0]))
    if wide == dtype:
        return sums
    result = torch.empty_like(sums, dtype=dtype)
    _C.prefer_huge_pages(result)
    return result.copy_(sums)


def _accumulator(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if not dtype.is_floating_point and not dtype.is_complex:
        return torch.int64
    return torch.promote_types(dtype, torch.float64 if device.type == "cpu" else torch.float32)


def _gather(total: Tensor, mesh: DeviceMesh, mesh_dims: Sequence[int]) -> tuple[Tensor, int]:
    """Stacks every shard's total in the shards' order, and tells which one is this rank's."""
    collectives = torch.ops._c10d_functional
    totals, place = total.contiguous()[None], 0
    if total.is_complex():
        totals = torch.view_as_real(totals)
    for mesh_dim in reversed(mesh_dims):
        group = mesh.get_group(mesh_dim)
        place += mesh.get_local_rank(mesh_dim) * totals.size(0)
        totals = collectives.all_gather_into_tensor(totals, group.size(), group.group_name)
        totals = collectives.wait_tensor(totals)
    return torch.view_as_complex(totals) if total.is_complex() else totals, place
