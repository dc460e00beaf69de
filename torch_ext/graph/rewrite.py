"""Swaps our ops for torch's in FX graphs, where ours are faster."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_ext.graph.fusion import Scan, has_values, values_of
from torch_ext.graph.gains import has_kernel
from torch_ext.graph.table import OPS, Op, named_arguments

aten = torch.ops.aten

_SWAPPED = [op for op in OPS if op.gain is not None]
_BY_TARGET = {target: op for op in _SWAPPED for target in (op.theirs, op.ours[0])}
# The ways in which Dynamo records a call; a method is its name.
_BY_SPELLING = {
    spelling: op
    for op in _SWAPPED
    for spelling in (op.name, getattr(torch, op.name), op.theirs, op.theirs.overloadpacket)
    if op.swaps_derivative
}
_READS_STORAGE = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
    aten.view.dtype,
)


def swap_before_autograd(graph: Graph) -> None:
    """Rewrites Dynamo's graph, so that the backward graph is traced from our derivatives."""
    for node in graph.nodes:
        op = _BY_SPELLING.get(node.target) if node.op in ("call_function", "call_method") else None
        if op is None or not node.kwargs.keys() <= {"input", "dim", "dtype"}:
            continue
        given = {**dict(zip(("input", "dim"), node.args, strict=False)), **node.kwargs}
        source, dim = given.pop("input"), given.pop("dim", None)
        x = source.meta.get("example_value")
        if type(x) is not FakeTensor or not x.requires_grad or not isinstance(dim, int):
            continue
        # Torch's derivatives take several more passes, which outweighs any loss going forward.
        if has_kernel(x.device) and _evaluate(op.ours[0], (x, dim), given) is not None:
            node.op, node.target = "call_function", op.ours[0]
            node.args, node.kwargs = (source, dim), given


def rewrite(graph: Graph) -> None:
    """Rewrites a functional graph of ATen ops whose nodes hold their fake values."""
    for node in list(graph.nodes):
        op = _BY_TARGET.get(node.target) if node.op == "call_function" else None
        if op is None or not node.users or not has_values(node):
            continue
        if op.family == "scan":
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
    if has_kernel(result.device) and op.gain and op.gain.is_large(result):
        _replace(node, node, op.ours[0], node.args, {})


def _rewrite_scan(op: Op, node: Node) -> None:
    assert op.gain is not None
    options = named_arguments(op.ours[0], node.args, node.kwargs)
    source, values = options.pop("x"), values_of(node)
    plain = Scan(op, source, node, options)
    candidates = [plain] if node.target is op.theirs else []
    if values is not None:
        fused = Scan(op, source, values, dict(options))
        fused.absorb_neighbours()
        if fused.source is not source or fused.result is not values:
            candidates.insert(0, fused)
    for scan in candidates:
        x, dim = scan.source.meta["val"], scan.options["dim"]
        # For torch's scan, Inductor widens a mask as it computes it. It stores bools far slower.
        stores_bools = x.dtype == torch.bool and scan.source.op != "placeholder"
        if node.target is op.theirs and (
            stores_bools or not op.gain.on_scan(x, dim, scan is not plain)
        ):
            continue
        flags = {name: value for name, value in scan.options.items() if name != "dim" and value}
        if _replace(node, scan.result, op.ours[0], (scan.source, dim), flags):
            return


def _replace(
    at: Node, old: Node, target: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """Puts a call in the place of `at`, to stand for `old`, if its result can."""
    value = _evaluate(target, *map_arg((args, kwargs), lambda node: node.meta["val"]))
    if value is None or not _can_stand_for(_first(value), old):
        return False
    with at.graph.inserting_before(at):
        new = _insert(at, target, args, kwargs, value)
        if isinstance(old.meta["val"], Tensor) and not isinstance(value, Tensor):
            new = _insert(at, operator.getitem, (new, 0), {}, value[0])
    old.replace_all_uses_with(new)
    _erase_unused(old)
    return True


def _evaluate(target: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """The fake result, or None where our op refuses what torch's took: a rare dtype, say."""
    try:
        with args[0].fake_mode:
            return target(*args, **kwargs)
    except (TypeError, RuntimeError):
        return None


def _first(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else value[0]


def _can_stand_for(new: Tensor, node: Node) -> bool:
    old = _first(node.meta["val"])
    if new.dtype != old.dtype or not statically_known_true(sym_eq(new.shape, old.shape)):
        return False
    layouts = [(*x.stride(), x.storage_offset()) for x in (new, old)]
    # A slice becomes a tensor of its own. Inductor gives the graph's outputs, and the inputs of
    # ops that care, the strides that they had.
    return statically_known_true(sym_eq(*layouts)) or not _storage_is_read(node)


def _storage_is_read(node: Node) -> bool:
    return any(
        user.target in _READS_STORAGE or (_is_view(user) and _storage_is_read(user))
        for user in node.users
    )


def _is_view(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _insert(at: Node, target: Any, args: Any, kwargs: dict[str, Any], value: Any) -> Node:
    node = at.graph.call_function(target, args, kwargs)
    node.meta.update(at.meta, val=value)
    for stale in ("tensor_meta", "eager_input_vals"):
        node.meta.pop(stale, None)
    return node


def _erase_unused(node: Node) -> None:
    if node.users or node.op != "call_function" or node.is_impure() or node._erased:
        return
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for source in inputs:
        if isinstance(source.meta.get("val"), Tensor | tuple | list):
            _erase_unused(source)
