"""Swaps our scans for torch's in Dynamo's graph, so that our derivatives and rules are traced.

Calls that this graph does not show, such as those inside torch's other ops, are left to rewrite.py.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torch_ext._compat.compile_cache import key_by_rank
from torch_ext._compat.tracing import is_plain, untraced, unwrapped
from torch_ext.graph.override import is_dtensor
from torch_ext.graph.rewrite import should_swap
from torch_ext.graph.table import OPS, Op

aten = torch.ops.aten


def _spellings(name: str) -> list[Any]:
    """The targets by which Dynamo records a call. That of a method is its name."""
    packet = getattr(aten, name, None)
    return [name, packet, packet.default, getattr(torch, name, name)] if packet else []


_SCANS = [op for op in OPS if op.in_torch and not op.is_elementwise]
_RETURNING = {target: op for op in _SCANS for target in _spellings(op.name)}
_IN_PLACE = {target: op for op in _SCANS for target in _spellings(f"{op.name}_")}
# Torch's derivatives of these take so many more passes that ours gain on a GPU too.
_SLOW_DERIVATIVES = ("cumprod", "logcumsumexp")
# Torch's functions also take NumPy's names for their arguments.
_ALIASES = {"self": "input", "x": "input", "a": "input", "axis": "dim"}


def swap_before_autograd(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.op in ("call_function", "call_method"):
            op = _RETURNING.get(node.target) or _IN_PLACE.get(node.target)
            if op is not None:
                _swap(op, node)


def _swap(op: Op, node: Node) -> None:
    given: dict[str, Any] = dict(zip(("input", "dim"), node.args, strict=False))
    given |= {_ALIASES.get(k, k): value for k, value in node.kwargs.items() if value is not None}
    source, dim = given.pop("input"), given.pop("dim")
    x, result = _example(source), _example(node)
    if "out" in given or result is None or not isinstance(_example(dim), int | torch.SymInt):
        return
    if not isinstance(x, Tensor) or not _accepts(op, x, given):
        return

    target: Any = op.ours
    if is_dtensor(x):
        values: Any = result if isinstance(result, Tensor) else result[0]
        placements = values.placements
        if any(placement.is_partial() for placement in placements):
            return  # Each rank scans its own terms.
        key_by_rank()
        if placements != x.placements:  # type: ignore[attr-defined]
            target = _redistributing(op, placements)
    else:
        for_derivative = x.requires_grad and op.name in _SLOW_DERIVATIVES
        if not is_plain(unwrapped(x)) or not should_swap(op, x, for_derivative):
            return

    if node.target in _RETURNING:
        node.op, node.target, node.args, node.kwargs = "call_function", target, (source, dim), given
        return
    with node.graph.inserting_before(node):
        before = node.graph.call_function(aten.clone.default, (source,))  # The derivative reads it.
        after = node.graph.call_function(target, (before, dim), {"dtype": x.dtype})
    before.meta, after.meta = dict(node.meta), dict(node.meta)
    node.op, node.target = "call_function", aten.copy_.default
    node.args, node.kwargs = (source, after), {}


def _example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def _accepts(op: Op, x: Tensor, options: dict[str, Any]) -> bool:
    """False where our op refuses what torch's took: a rare dtype, say."""
    try:
        with untraced():
            op.ours(torch.empty(1, dtype=x.dtype, device="meta"), 0, **options)
    except (TypeError, RuntimeError):
        return False
    return x.layout == torch.strided


def _redistributing(op: Op, placements: Any) -> Any:
    """The rest of the graph was traced with the placements that torch's op gives its result."""

    def scan_and_redistribute(x: Any, dim: int, **options: Any) -> Any:
        result = op.ours(x, dim, **options)
        if isinstance(result, Tensor):
            return result.redistribute(placements=placements)  # type: ignore[attr-defined]
        return tuple(part.redistribute(placements=placements) for part in result)

    return scan_and_redistribute
