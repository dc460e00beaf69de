"""One sharding rule for all the ops. It runs below autograd, and finds arguments by their names."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from torch_ext._compat.compile_cache import key_by_rank
from torch_ext._compat.implicit_replication import replicates_implicitly
from torch_ext._compat.schemas import OpOverload, named_arguments
from torch_ext._compat.tracing import is_tracing, untraced
from torch_ext.graph.sharded_sum import sharded_cumsum
from torch_ext.graph.table import Op

Placements = tuple[Placement, ...]
# For each dimension of a tensor, the dimension of the output that it spans, if any.
Dims = list[int | None]

_BOUNDARIES = ("offsets", "reset")


@torch.no_grad()
def run(op: Op, overload: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The output is sharded as the operands are. Lines are gathered only where they must be."""
    if is_tracing():  # Dynamo comes here before it makes a cache key.
        key_by_rank()
    arguments = named_arguments(overload, args, kwargs)
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    mesh = _common_mesh(op, tensors)
    wholes = _whole_results(overload, arguments)
    output = wholes[0]
    axis = (
        None if op.is_elementwise or output.dim() == 0 else arguments.get("dim", -1) % output.dim()
    )
    dims = {name: _dims_spanned(name, x, output, axis) for name, x in tensors.items()}
    wanted = _placements_of_output(mesh, tensors, dims)

    # The dimensions of the mesh that cut the scanned axis.
    cuts = [i for i, p in enumerate(wanted) if isinstance(p, Shard) and p.dim == axis]
    adds_totals = bool(cuts) and op.name == "cumsum" and not tensors.keys() & _BOUNDARIES
    working = tuple(
        Replicate() if i in cuts and not adds_totals else p for i, p in enumerate(wanted)
    )

    if mesh.get_coordinate() is None:  # This rank holds no part.
        parts = [torch.empty(0, dtype=x.dtype, device=mesh.device_type) for x in wholes]
    else:
        for name, x in tensors.items():
            arguments[name] = _local_part(x, mesh, _project(working, dims[name]))
        if adds_totals:
            parts = sharded_cumsum(arguments, wholes, mesh, cuts)
        else:
            parts = _as_list(overload(**arguments))

    results = []
    for i, (part, whole) in enumerate(zip(parts, wholes, strict=True)):
        name = "final" if i > 0 and "return_final" in arguments else "output"
        spanned = _dims_spanned(name, whole, output, axis)
        now, then = _project(working, spanned), _project(wanted, spanned)
        if now != then and mesh.get_coordinate() is not None:
            part = _local_part(_from_part(part, mesh, now, whole), mesh, then)
        results.append(_from_part(part, mesh, then, whole))
    return results[0] if len(results) == 1 else tuple(results)


def _common_mesh(op: Op, tensors: dict[str, Tensor]) -> DeviceMesh:
    mesh = next(x.device_mesh for x in tensors.values() if isinstance(x, DTensor))
    for name, x in tensors.items():
        if isinstance(x, DTensor):
            if x.device_mesh != mesh:
                raise RuntimeError(f"{op.name}: operands are on both {mesh} and {x.device_mesh}")
        elif x.dim() > 0 and name not in _BOUNDARIES and not replicates_implicitly():
            raise RuntimeError(
                f"{op.name}: {name} is a plain tensor but another operand is a DTensor; "
                "convert it with DTensor.from_local"
            )
    return mesh


def _whole_results(overload: OpOverload, arguments: dict[str, Any]) -> list[Tensor]:
    """Meta tensors like the results. Bad arguments raise here, on every rank, before any waits."""
    with untraced():
        stand_ins = {
            name: torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x
            for name, x in arguments.items()
        }
        return _as_list(overload(**stand_ins))


def _as_list(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def _dims_spanned(name: str, x: Tensor, output: Tensor, axis: int | None) -> Dims:
    if name == "offsets" or output.dim() == 0:
        return [None] * x.dim()
    # A state either lacks the scanned axis, or has one entry per segment along it.
    is_state = name in ("initial", "final")
    dims = [
        d for d in range(output.dim()) if not (is_state and d == axis and x.dim() < output.dim())
    ]
    return [
        d if size == output.size(d) and not (is_state and d == axis) else None
        for size, d in zip(x.shape, dims[len(dims) - x.dim() :], strict=True)
    ]


def _placements_of_output(
    mesh: DeviceMesh, tensors: dict[str, Tensor], dims: dict[str, Dims]
) -> Placements:
    """Along each dimension of the mesh, the first operand that is plainly sharded decides."""
    placements: list[Placement] = [Replicate()] * mesh.ndim
    for name, x in reversed(tensors.items()):
        for i, placement in enumerate(x.placements if isinstance(x, DTensor) else ()):
            if type(placement) is Shard and (dim := dims[name][placement.dim]) is not None:
                placements[i] = Shard(dim)
    return tuple(placements)


def _project(of_output: Placements, dims: Dims) -> Placements:
    """The placements of a tensor whose parts line up with those of the output."""
    return tuple(
        Shard(dims.index(p.dim)) if isinstance(p, Shard) and p.dim in dims else Replicate()
        for p in of_output
    )


def _local_part(x: Tensor, mesh: DeviceMesh, placements: Placements) -> Tensor:
    if not isinstance(x, DTensor):
        if all(placement.is_replicate() for placement in placements):
            return x
        x = DTensor.from_local(x, mesh)
    if x.placements != placements:
        x = cast(DTensor, x.detach()).redistribute(mesh, placements)
    return x.to_local()


def _from_part(part: Tensor, mesh: DeviceMesh, placements: Placements, whole: Tensor) -> DTensor:
    shape, stride = whole.shape, whole.stride()
    return DTensor.from_local(part.contiguous(), mesh, placements, shape=shape, stride=stride)
