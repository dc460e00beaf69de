"""Scans of jagged nested tensors, as scans of their packed values. Autograd sees only the latter.

A jagged tensor of shape [batch, ..., j, ...] keeps its components in `values()`, joined along the
ragged dimension j, so those have one dimension fewer.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._compat.jagged import jagged_like, ragged_dim
from torch_ext._compat.schemas import OpOverload, named_arguments
from torch_ext.graph.table import Op


def run(op: Op, overload: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    arguments = named_arguments(overload, args, kwargs)
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    lead = _leading_operand(op, tensors)
    ragged, rank = ragged_dim(lead), lead.dim()
    dim = _scanned_dim(op, arguments, lead)

    out = arguments.get("out")
    for name, x in tensors.items():
        if name == "initial" and dim == ragged:
            arguments[name] = _state_per_component(op, x, lead)
        elif name != "offsets":
            lacks_dim = name == "initial" and x.dim() < rank
            arguments[name] = _packed(op, name, x, lead, rank - lacks_dim)
    if "dim" in arguments:
        arguments["dim"] = dim - 1
    if dim == ragged:
        arguments["offsets"] = lead.offsets()

    results = overload(**arguments)
    output, second = (results, None) if isinstance(results, Tensor) else results
    output = jagged_like(lead, output) if out is None else out
    if second is None:
        return output
    if dim != ragged:
        return output, jagged_like(lead, second)
    if "return_final" in arguments:
        return output, second.movedim(dim - 1, 0)
    # The indices of cummax and cummin count from the start of each component.
    starts = lead.offsets()[:-1].view(-1, *[1] * (rank - 1 - ragged))
    return output, jagged_like(lead, second - _repeated(starts, lead, 0))


def _leading_operand(op: Op, tensors: dict[str, Tensor]) -> Any:
    """The jagged tensor whose components the result has."""
    nested = {name: x for name, x in tensors.items() if x.is_nested}
    for name, x in nested.items():
        if x.layout != torch.jagged:
            raise RuntimeError(f"{op.name}: {name} is a nested tensor, but not of layout jagged")
    first = next(iter(nested))
    if first in ("initial", "reset", "out") or "offsets" in nested:
        name = "offsets" if "offsets" in nested else first
        raise RuntimeError(f"{op.name}: {name} is a nested tensor, which it cannot be in this call")
    if "out" in tensors and "out" not in nested:
        raise RuntimeError(f"{op.name}: out must be a jagged tensor, as {first} is")
    return nested[first]


def _scanned_dim(op: Op, arguments: dict[str, Any], lead: Any) -> int:
    given, ragged, rank = arguments.get("dim", -1), ragged_dim(lead), lead.dim()
    if not -rank <= given < rank:
        raise IndexError(f"{op.name}: dim must be from {-rank} to {rank - 1}, not {given}")
    dim = given % rank
    if dim < ragged:
        problem = f"dim must be the ragged dimension, {ragged}, or one after it, not {given}"
    elif dim > ragged:
        return dim
    elif "dim" not in arguments:
        problem = "the last dimension must not be the ragged one"
    elif arguments["offsets"] is not None:
        problem = "offsets cannot cut the ragged dimension further; pass reset instead"
    elif lead.lengths() is not None:
        problem = "the components must have no gaps between them; call contiguous() first"
    else:
        return dim
    raise RuntimeError(f"{op.name}: for a jagged tensor, {problem}")


def _packed(op: Op, name: str, x: Tensor, lead: Any, rank: int) -> Tensor:
    """Lines x up with `lead.values()`, given that it broadcasts to a jagged shape of this rank."""
    ragged = ragged_dim(lead)
    if x.is_nested:
        if x.dim() == rank and ragged_dim(x) == ragged and x.size(ragged) == lead.size(ragged):
            return x.values()
    elif x.dim() < rank - ragged:
        return x
    elif x.dim() <= rank:
        padded = x[(None,) * (rank - x.dim())]
        if padded.size(ragged) == 1 and padded.size(0) == 1:
            return padded[0]
        if padded.size(ragged) == 1 and padded.size(0) == lead.size(0):
            return _repeated(padded.squeeze(ragged).movedim(0, ragged - 1), lead, ragged - 1)
    raise RuntimeError(
        f"{op.name}: {name} has shape {list(x.shape)}, which does not broadcast to the jagged "
        f"{list(lead.shape)}; jagged operands must share one offsets tensor"
    )


def _repeated(x: Tensor, lead: Any, dim: int) -> Tensor:
    """Repeats the entry that x has for each component along `dim`, over that component's values."""
    offsets, count = lead.offsets(), lead.values().size(ragged_dim(lead) - 1)
    positions = torch.arange(count, dtype=offsets.dtype, device=offsets.device)
    return x.index_select(dim, torch.searchsorted(offsets[1:-1], positions, right=True))


def _state_per_component(op: Op, initial: Tensor, lead: Any) -> Tensor:
    """Turns the batch dimension of a state into the one that has an entry per segment."""
    ragged, rank = ragged_dim(lead), lead.dim()
    if initial.dim() == 0:
        return initial
    if not initial.is_nested:
        state = initial.squeeze(ragged) if initial.dim() == rank else initial
        if state.dim() < rank:
            state = state[(None,) * (rank - 1 - state.dim())]
            if state.size(0) in (1, lead.size(0)):
                return state.movedim(0, ragged - 1)
    raise RuntimeError(
        f"{op.name}: initial has shape {list(initial.shape)}, but must be dense and broadcast to "
        f"{list(lead.shape)} without its ragged dimension"
    )
