"""One vmap rule for all the scans: the batch becomes one more leading dimension."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from torch_ext.ops.batching import register_vmap

_SCANS = (
    "cumsum",
    "cumprod",
    "logcumsumexp",
    "cummax",
    "cummin",
    "linear_scan",
    "_recurrence",
    "_softmax_sum",
    "_record_sum",
)


def register() -> None:
    for name in _SCANS:
        op = getattr(torch.ops.torch_ext, name).default
        register_vmap(op, partial(_batch_scan, op))
    register_vmap(torch.ops.torch_ext.lengths_to_offsets.default, _batch_lengths)


def _batch_lengths(info: Any, batch_dims: tuple[int], lengths: Tensor) -> tuple[Tensor, int]:
    if lengths.dim() < 2:
        raise RuntimeError("lengths_to_offsets: lengths must have at least one dimension")
    return torch.ops.torch_ext.lengths_to_offsets(lengths.movedim(batch_dims[0], 0)), 0


def _batch_scan(
    op: OpOverload, info: Any, batch_dims: tuple[int | None, ...], *values: Any
) -> tuple[Any, Any]:
    names = [argument.name for argument in op._schema.arguments]
    arguments = dict(zip(names, values, strict=False))
    batched = {name: dim for name, dim in zip(names, batch_dims, strict=False) if dim is not None}
    for name, dim in batched.items():
        arguments[name] = arguments[name].movedim(dim, 0)

    if "offsets" in batched and info.batch_size == 0:
        arguments["offsets"] = None
        del batched["offsets"]
    if "offsets" in batched:  # One call has one set of offsets for all its lines.
        samples = [
            op(**{**arguments, **{name: arguments[name][i] for name in batched}})
            for i in range(info.batch_size)
        ]
        result = tree_map(lambda *parts: torch.stack(parts), *samples)
    else:
        result = _scan_with_leading_batch(op, arguments, set(batched), info.batch_size)
    return result, tree_map(lambda _: 0, result)


def _scan_with_leading_batch(
    op: OpOverload, arguments: dict[str, Any], batched: set[str], size: int
) -> Any:
    ranks = {
        name: value.dim() - (name in batched)
        for name, value in arguments.items()
        if isinstance(value, Tensor) and name != "offsets"
    }
    lead = max((name for name in ranks if name != "initial"), key=ranks.__getitem__)
    rank = max(ranks[lead], 1)
    dim = arguments["dim"]
    if not -rank <= dim < rank:
        raise IndexError(f"{op._opname}: dim must be from {-rank} to {rank - 1}, not {dim}")
    # Within a sample, an operand with no dimensions does not widen the result. In a batch it would.
    dtype = None
    if any(ranks[name] == 0 < ranks[lead] for name in batched):
        sample = {
            name: torch.empty([1] * own_rank, dtype=arguments[name].dtype, device="meta")
            for name, own_rank in ranks.items()
        }
        dtype = op(**{**arguments, **sample, "offsets": None}).dtype
    arguments["dim"] = dim % rank + 1

    for name, own_rank in ranks.items():
        x = arguments[name]
        if name not in batched:
            if own_rank == 0 < ranks[lead]:
                continue
            x = x.expand(size, *x.shape)
        wanted = rank - 1 if name == "initial" and own_rank < rank else rank
        arguments[name] = x[(slice(None), *[None] * (wanted - own_rank))]

    result = op(**arguments) if dtype is None else op(**arguments).to(dtype)
    return result if ranks[lead] else tree_map(lambda x: x.squeeze(1), result)
