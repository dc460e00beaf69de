"""cumsum along a sharded axis: each rank scans its part, and adds the totals of those before it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from torch_ext._extension import _C


def sharded_cumsum(
    arguments: dict[str, Any], wholes: Sequence[Tensor], mesh: DeviceMesh, cuts: Sequence[int]
) -> list[Tensor]:
    """This rank's parts of the results that `wholes` describe: the output, and maybe `final`.

    `cuts` are the dimensions of the mesh that shard the scanned axis.
    """
    results = _add_totals(arguments, wholes, mesh, cuts)
    dtype = wholes[0].dtype
    if dtype not in (torch.float64, torch.complex128):
        return results

    # With no wider type to add in, a shard's own sums may overflow where the whole line's do not.
    # The same scan of scaled-down terms stands in for those.
    operands = {name: arguments.get(name) for name in ("x", "initial")}
    small = {name: _scaled(x.to(dtype), 2.0**-64) for name, x in operands.items() if x is not None}
    rescued = _add_totals(arguments | small, wholes, mesh, cuts)
    return [
        torch.where(result.isfinite(), result, _scaled(other, 2.0**64))
        for result, other in zip(results, rescued, strict=True)
    ]


def _scaled(x: Tensor, factor: float) -> Tensor:
    """A complex product would turn an infinite part into NaN."""
    return torch.complex(x.real * factor, x.imag * factor) if x.is_complex() else x * factor


def _add_totals(
    arguments: dict[str, Any], wholes: Sequence[Tensor], mesh: DeviceMesh, cuts: Sequence[int]
) -> list[Tensor]:
    x, dim, exclusive, reverse = (arguments[name] for name in ("x", "dim", "exclusive", "reverse"))
    dtype = wholes[0].dtype
    if arguments["dtype"] is not None:
        x = x.to(dtype)
    # Totals stay in the accumulator's type, so that they lose nothing that one scan would keep.
    wide = accumulator_dtype(dtype, x.device)
    sums = torch.ops.torch_ext.cumsum.default(x, dim, exclusive, reverse, None, wide)

    if x.size(dim) == 0:
        total = sums.sum(dim, keepdim=True)
    else:
        end = 0 if reverse else -1
        total = sums.narrow(dim, end, 1)
        if exclusive:
            total = total + x.narrow(dim, end, 1).to(wide)

    totals, place = _gather(total, mesh, cuts)
    if reverse:
        totals, place = totals[::-1], len(totals) - 1 - place
    if (initial := arguments.get("initial")) is not None:
        shape = total.shape if initial.dim() == x.dim() else total.squeeze(dim).shape
        initial = initial.to(x.device, wide).expand(shape).reshape(total.shape)
        totals, place = [initial, *totals], place + 1
    if place > 0:
        # One by one, each carry is exactly the last output of the rank before, so that sums of
        # non-negative values never decrease.
        sums.add_(sum(totals[1:place], start=totals[0]))

    finals = [sum(totals[1:], start=totals[0]).squeeze(dim).to(final.dtype) for final in wholes[1:]]
    if wide == dtype:
        return [sums, *finals]
    output = torch.empty_like(sums, dtype=dtype)
    _C.prefer_huge_pages(output)
    return [output.copy_(sums), *finals]


def accumulator_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if not dtype.is_floating_point and not dtype.is_complex:
        return torch.int64
    has_doubles = device.type in ("cpu", "cuda")
    return torch.promote_types(dtype, torch.float64 if has_doubles else torch.float32)


def _gather(total: Tensor, mesh: DeviceMesh, cuts: Sequence[int]) -> tuple[list[Tensor], int]:
    """Every shard's total in the shards' order, and which of them is this rank's."""
    mine = (torch.view_as_real(total) if total.is_complex() else total).contiguous()[None]
    placements = [Shard(0) if i in cuts else Replicate() for i in range(mesh.ndim)]
    totals = DTensor.from_local(mine, mesh, placements).full_tensor()
    place = 0
    for i in cuts:
        place = place * mesh.size(i) + mesh.get_local_rank(i)
    return list(torch.view_as_complex(totals) if total.is_complex() else totals), place
