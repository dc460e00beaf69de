"""One sharding rule for all the ops. Importing both torch_ext and DTensor registers it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._redistribute import redistribute_local_tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from torch_ext.graph.sharded_sum import sharded_cumsum
from torch_ext.graph.table import OPS, Op, named_arguments

Placements = tuple[Placement, ...]


def _run(op: Op, overload: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result is sharded as the operands are. Lines are gathered only where they must be."""
    if TracingContext.try_get() is not None:
        _cache_graphs_by_rank()
    arguments = named_arguments(overload, args, kwargs)
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    mesh = _common_mesh(op, tensors)
    wholes = _whole_results(overload, arguments)
    whole = wholes if isinstance(wholes, Tensor) else wholes[0]
    dim = arguments.get("dim", op.axis)
    axis = None if dim is None or whole.dim() == 0 else dim % whole.dim()
    dims = {name: _result_dims(name, x, whole, axis) for name, x in tensors.items()}
    final = _placements_of_result(mesh, tensors, dims)
    if mesh.get_coordinate() is None:  # This rank holds no part.
        return tree_map(lambda x: _wrap(_nothing(x, mesh), mesh, final, x), wholes)

    across = [i for i, p in enumerate(final) if isinstance(p, Shard) and p.dim == axis]
    adds_totals = op.adds_totals and across and arguments["offsets"] is None
    working = tuple(
        Replicate() if i in across and not adds_totals else p for i, p in enumerate(final)
    )

    for name, x in tensors.items():
        spec = x._spec if isinstance(x, DTensor) else _spec(mesh, (Replicate(),) * mesh.ndim, x)
        local = x._local_tensor if isinstance(x, DTensor) else x
        arguments[name] = _move(local, spec, _placements_of_operand(working, dims[name]))
    if adds_totals:
        assert axis is not None
        results = sharded_cumsum(arguments, axis, whole.dtype, mesh, across)
    else:
        results = overload(**arguments)

    def finish(local: Tensor, whole: Tensor) -> DTensor:
        return _wrap(_move(local, _spec(mesh, working, whole), final), mesh, final, whole)

    return tree_map(finish, results, wholes)


def _cache_graphs_by_rank() -> None:
    """A traced graph holds its rank's place, but torch's cache keys leave that out.

    Ranks that share a cache would run each other's graphs. Dynamo comes here before it makes a key.
    """
    config: Any = getattr(torch.compiler, "config", None)  # Older releases cache no such graphs.
    suffix = f" rank {torch.distributed.get_rank()}"
    if hasattr(config, "cache_key_tag") and not config.cache_key_tag.endswith(suffix):
        config.cache_key_tag += suffix


def _common_mesh(op: Op, tensors: dict[str, Tensor]) -> DeviceMesh:
    mesh = next(x.device_mesh for x in tensors.values() if isinstance(x, DTensor))
    for name, x in tensors.items():
        if isinstance(x, DTensor):
            if x.device_mesh != mesh:
                raise RuntimeError(f"{op.name}: operands are on both {mesh} and {x.device_mesh}")
        elif (
            x.dim() > 0
            and name != "offsets"
            and not DTensor._op_dispatcher._allow_implicit_replication
        ):
            raise RuntimeError(
                f"{op.name}: {name} is a plain tensor but another operand is a DTensor; "
                "convert it with DTensor.from_local"
            )
    return mesh


def _whole_results(overload: OpOverload, arguments: dict[str, Any]) -> Any:
    """Meta tensors like the results. Bad arguments raise here, on every rank, before any waits."""
    with _disable_current_modes():
        return overload(
            **{
                name: torch.empty(x.shape, dtype=x.dtype, device="meta")
                if isinstance(x, Tensor)
                else x
                for name, x in arguments.items()
            }
        )


def _result_dims(name: str, x: Tensor, whole: Tensor, axis: int | None) -> list[int | None]:
    """For each dimension of x, the one of the result that it spans, if any."""
    if name == "offsets":
        return [None]
    dims = list(range(whole.dim()))
    if name == "initial" and axis is not None and x.dim() < whole.dim():
        dims.remove(axis)
    return [
        d if size == whole.size(d) and (name, d) != ("initial", axis) else None
        for size, d in zip(x.shape, dims[len(dims) - x.dim() :], strict=True)
    ]


def _placements_of_result(
    mesh: DeviceMesh, tensors: dict[str, Tensor], dims: dict[str, list[int | None]]
) -> Placements:
    """Along each dimension of the mesh, the first operand that is plainly sharded decides."""
    placements: list[Placement] = [Replicate()] * mesh.ndim
    for name, x in reversed(tensors.items()):
        for i, placement in enumerate(x.placements if isinstance(x, DTensor) else ()):
            if type(placement) is Shard and (dim := dims[name][placement.dim]) is not None:
                placements[i] = Shard(dim)
    return tuple(placements)


def _placements_of_operand(of_result: Placements, dims: Sequence[int | None]) -> Placements:
    return tuple(
        Shard(dims.index(p.dim)) if isinstance(p, Shard) and p.dim in dims else Replicate()
        for p in of_result
    )


def _spec(mesh: DeviceMesh, placements: Placements, whole: Tensor) -> DTensorSpec:
    strides = make_contiguous_strides_for(whole.shape)
    return DTensorSpec(mesh, placements, TensorMeta(whole.shape, tuple(strides), whole.dtype))


def _move(local: Tensor, spec: DTensorSpec, placements: Placements) -> Tensor:
    target = DTensorSpec(spec.mesh, placements, spec.tensor_meta)
    return local if target == spec else redistribute_local_tensor(local, spec, target)


def _nothing(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    return torch.empty(0, dtype=whole.dtype, device=mesh.device_type)


def _wrap(local: Tensor, mesh: DeviceMesh, placements: Placements, whole: Tensor) -> DTensor:
    return DTensor(local.contiguous(), _spec(mesh, placements, whole), requires_grad=False)


# A strategy from `register_sharding` could not exchange totals, or take plain offsets.
DTensor._op_dispatcher._custom_op_handlers.update(
    {overload: partial(_run, op) for op in OPS for overload in op.ours}
)
