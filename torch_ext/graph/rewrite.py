"""Swaps our ops for torch's in Inductor's graphs, and fuses scans with the ops around them."""

import operator
from collections.abc import Iterator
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
_SWAPPED = {op.theirs: op for op in OPS if op.in_torch and op.name != "lcm"}
_FUSED = {op.ours: op for op in _SWAPPED.values() if not op.is_elementwise}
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


def swap_ops(graph: Graph) -> None:
    """This and `fuse_scans` take a functional graph whose nodes hold their fake values."""
    for op, node in _calls(graph, _SWAPPED):
        first, second = (_value(argument) for argument in node.args)
        if not op.is_elementwise:
            if should_swap(op, first):
                _replace(node, node, op.ours, node.args, dict(node.kwargs))
            continue
        result = _value(node)
        # Torch wraps a 0-d operand to the result's dtype, and ours does not.
        wraps = any(
            not isinstance(x, Tensor) or (x.dim() == 0 and x.dtype != result.dtype)
            for x in (first, second)
        )
        if not wraps and should_swap(op, result):
            _replace(node, node, op.ours, node.args, {})


def fuse_scans(graph: Graph) -> None:
    for op, node in _calls(graph, _FUSED):
        options = named_arguments(op.ours, node.args, node.kwargs)
        source, values = options.pop("x"), values_of(node)
        if values is None:
            continue
        scan = Scan(op, source, values, options)
        scan.absorb_neighbours()
        if scan.source is not source or scan.result is not values:
            flags = {name: value for name, value in options.items() if name != "dim" and value}
            _replace(node, scan.result, op.ours, (scan.source, options["dim"]), flags)
    for op, node in _calls(graph, _FUSED):
        if op.identity is not None:
            _widen_computed_mask(node)


def _widen_computed_mask(scan: Node) -> None:
    """Inductor's CPU kernels store bools many times slower than they store numbers."""
    source: Any = scan.args[0]
    if source.op != "placeholder" and _value(source).dtype == torch.bool and _value(source).is_cpu:
        cast = torch.ops.prims.convert_element_type.default
        dtype = _value(scan).dtype
        with scan.graph.inserting_before(scan):
            scan.update_arg(0, _insert(scan, cast, (source, dtype), {}))


def _calls(graph: Graph, ops: dict[Any, Op]) -> Iterator[tuple[Op, Node]]:
    for node in list(graph.nodes):
        if node.op == "call_function" and node.target in ops and node.users and has_values(node):
            yield ops[node.target], node


def _value(argument: Any) -> Any:
    return map_arg(argument, lambda node: node.meta["val"])


def _replace(at: Node, old: Node, target: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    """Puts a call in the place of `at`, to stand for `old`, if its result can."""
    value = _evaluate(target, args, kwargs)
    if value is None:
        return
    ours, theirs = _first(value), _first(old.meta["val"])
    if ours.dtype != theirs.dtype or not statically_known_true(sym_eq(ours.shape, theirs.shape)):
        return
    # Inductor gives the graph's outputs, and the inputs of ops that care, the strides they had.
    layouts = [(*x.stride(), x.storage_offset()) for x in (ours, theirs)]
    needs_copy = not statically_known_true(sym_eq(*layouts)) and _storage_is_read(old)
    # A slice of a longer tensor has a layout that no copy can give.
    if needs_copy and not (old is at and isinstance(value, Tensor)):
        return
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


def _evaluate(target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The fake result, or None where our op refuses what torch's took: a rare dtype, say."""
    try:
        return target(*_value(args), **_value(kwargs))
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
