"""Swaps our ops for torch's in Inductor's graphs, and fuses scans with the ops around them."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_ext._compat.schemas import OpOverload, named_arguments
from torch_ext._extension import build_info
from torch_ext.graph.fusion import Scan, has_values, values_of
from torch_ext.graph.table import OPS, Op

aten = torch.ops.aten

# Torch's lcm stays, because ours raises where that one wraps.
_BY_TARGET = {
    target: op for op in OPS if op.in_torch and op.name != "lcm" for target in (op.theirs, op.ours)
}
_READS_STORAGE = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
    aten.view.dtype,
)


def should_swap(op: Op, x: Tensor, for_derivative: bool = False) -> bool:
    """On the CPU always, so that no result depends on which sizes a graph was compiled for.

    For a GPU, Inductor writes a scan of real numbers itself, fused with the ops around it.
    """
    if x.is_cuda and build_info.gpu != "none":
        return op.is_elementwise or x.is_complex() or for_derivative
    return x.is_cpu


def rewrite(graph: Graph) -> None:
    """Rewrites a functional graph of ATen ops whose nodes hold their fake values."""
    for node in list(graph.nodes):
        op = _BY_TARGET.get(node.target) if node.op == "call_function" else None
        if op is None or not node.users or not has_values(node):
            continue
        if not op.is_elementwise:
            _rewrite_scan(op, node)
        elif node.target is op.theirs:
            _rewrite_elementwise(op, node)


def _rewrite_elementwise(op: Op, node: Node) -> None:
    result = node.meta["val"]
    operands = map_arg(node.args, lambda operand: operand.meta["val"])
    # Torch wraps a 0-d operand to the result's dtype, and ours does not.
    if any(
        not isinstance(x, Tensor) or (x.dim() == 0 and x.dtype != result.dtype) for x in operands
    ):
        return
    if should_swap(op, result):
        _replace(node, node, op.ours, node.args, {}, may_copy=True)


def _rewrite_scan(op: Op, node: Node) -> None:
    options = named_arguments(op.ours, node.args, node.kwargs)
    source, values = options.pop("x"), values_of(node)
    if node.target is op.theirs and not should_swap(op, source.meta["val"]):
        return

    def replace_by(scan: Scan, may_copy: bool) -> bool:
        flags = {name: value for name, value in scan.options.items() if name != "dim" and value}
        return _replace(node, scan.result, op.ours, (scan.source, options["dim"]), flags, may_copy)

    if values is not None:
        fused = Scan(op, source, values, dict(options))
        fused.absorb_neighbours()
        has_absorbed = fused.source is not source or fused.result is not values
        if has_absorbed and replace_by(fused, may_copy=False):
            return
    if node.target is op.theirs:
        replace_by(Scan(op, source, node, options), may_copy=True)


def _replace(
    at: Node, old: Node, target: OpOverload, args: Any, kwargs: dict[str, Any], may_copy: bool
) -> bool:
    """Puts a call in the place of `at`, to stand for `old`, if its result can."""
    value = _evaluate(target, args, kwargs)
    if value is None:
        return False
    ours, theirs = _first(value), _first(old.meta["val"])
    if ours.dtype != theirs.dtype or not statically_known_true(sym_eq(ours.shape, theirs.shape)):
        return False
    # Inductor gives the graph's outputs, and the inputs of ops that care, the strides they had.
    layouts = [(*x.stride(), x.storage_offset()) for x in (ours, theirs)]
    needs_copy = not statically_known_true(sym_eq(*layouts)) and _storage_is_read(old)
    if needs_copy and not (may_copy and isinstance(value, Tensor)):
        return False
    with at.graph.inserting_before(at):
        new = _insert(at, target, args, kwargs)
        if isinstance(old.meta["val"], Tensor) and not isinstance(value, Tensor):
            new = _insert(at, operator.getitem, (new, 0), {})
        if needs_copy:
            order = theirs.dim_order()
            new = _insert(at, aten.permute.default, (new, order), {})
            new = _insert(
                at, aten.clone.default, (new,), {"memory_format": torch.contiguous_format}
            )
            new = _insert(at, aten.permute.default, (new, [*map(order.index, sorted(order))]), {})
    old.replace_all_uses_with(new)
    _erase_unused(old)
    return True


def _evaluate(target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The fake result, or None where our op refuses what torch's took: a rare dtype, say."""
    args, kwargs = map_arg((args, kwargs), lambda node: node.meta["val"])
    try:
        return target(*args, **kwargs)
    except (TypeError, RuntimeError):
        return None


def _first(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else value[0]


def _storage_is_read(node: Node) -> bool:
    return any(
        user.target in _READS_STORAGE or (_is_view(user) and _storage_is_read(user))
        for user in node.users
    )


def _is_view(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _insert(at: Node, target: Any, args: Any, kwargs: dict[str, Any]) -> Node:
    node = at.graph.call_function(target, args, kwargs)
    node.meta.update(at.meta, val=_evaluate(target, args, kwargs))
    for stale in ("tensor_meta", "eager_input_vals"):
        node.meta.pop(stale, None)
    return node


def _erase_unused(node: Node) -> None:
    pending = {node}
    while pending:
        node = pending.pop()
        is_tensors = isinstance(node.meta.get("val"), Tensor | tuple | list)
        if is_tensors and not node.users and node.op == "call_function" and not node.is_impure():
            pending.update(node.all_input_nodes)
            node.graph.erase_node(node)
