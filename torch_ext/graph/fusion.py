"""Finds the flips, shifts and casts around a scan that its kernel can do on the way."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ext._compat.schemas import named_arguments
from torch_ext.graph.table import Op

aten, prims = torch.ops.aten, torch.ops.prims

_FLIPS = (prims.rev.default, aten.flip.default)
_RESHAPES = (
    aten.clone.default,
    aten.expand.default,
    aten.permute.default,
    aten.reshape.default,
    aten.unsqueeze.default,
    aten.view.default,
)


@dataclass
class Scan:
    """One call of our scan that would compute `result` from `source`."""

    op: Op
    source: Node
    result: Node
    options: dict[str, Any]  # The arguments after x, by name.
    _absorbed: list[Node] = field(default_factory=list)

    def absorb_neighbours(self) -> None:
        while self._absorb_cast() or self._absorb_flips() or self._absorb_shift():
            pass
        # With dynamic shapes the graph may read sizes off these, which would keep them alive.
        for node in self._absorbed:
            _redirect_sizes(node, self.source)

    @property
    def _axis(self) -> int | None:
        """None where flips and shifts cannot be folded in."""
        dim, rank = self.options["dim"], self.source.meta["val"].dim()
        # Offsets, a reset mask and an initial state would have to be flipped or shifted too.
        has_more_operands = any(isinstance(value, Node) for value in self.options.values())
        return None if has_more_operands or rank == 0 else dim % rank

    def _absorb_cast(self) -> bool:
        cast = self.source
        if "dtype" not in self.options or not _has_one_user(cast):
            return False
        if cast.target is not prims.convert_element_type.default:
            return False
        origin = cast.all_input_nodes[0]
        before, between, after = (node.meta["val"].dtype for node in (origin, cast, self.result))
        if between != after and not _is_exact(before, between):
            return False
        # Inductor would have to store a wider intermediate than it does now, or bools, which its
        # CPU kernels store slowly.
        costly = before.itemsize > between.itemsize or before == torch.bool
        if costly and origin.op != "placeholder":
            return False
        self._absorbed.append(cast)
        self.source, self.options["dtype"] = origin, after
        return True

    def _absorb_flips(self) -> bool:
        before, after = self.source, _only_user(self.result)
        if after is None or not _has_one_user(before):
            return False
        axes = _flipped_axes(before)
        if self._axis not in axes or axes != _flipped_axes(after):
            return False
        self._absorbed += [before, self.result]
        self.source, self.result = before.all_input_nodes[0], after
        self.options["reverse"] = not self.options["reverse"]
        return True

    def _absorb_shift(self) -> bool:
        """Adding the identity at the start, and dropping the end, both commute with a scan."""
        axis, identity = self._axis, self.op.identity
        if axis is None or identity is None or self.options["exclusive"]:
            return False

        def read(node: Node) -> _Resize | None:
            resize = _read_resize(node, axis, identity)
            if resize is None or _dtype(resize.source) != _dtype(node):
                return None
            start, end = (resize.front, resize.back)[:: -1 if self.options["reverse"] else 1]
            return resize if start in (0, 1) and end in (0, -1) else None

        before = list(islice(_upstream(self.source, read), 2))
        after = list(islice(_downstream(self.result, read), 2))
        shift = (-1, 1) if self.options["reverse"] else (1, -1)
        for i, j in product(range(len(before) + 1), range(len(after) + 1)):
            steps = before[:i] + after[:j]
            if (sum(step.front for step in steps), sum(step.back for step in steps)) == shift:
                self._absorbed += [step.result for step in before[:i]]
                self._absorbed += [step.source for step in after[:j]]
                self.source = before[i - 1].source if i else self.source
                self.result = after[j - 1].result if j else self.result
                self.options["exclusive"] = True
                return True
        return False


def _redirect_sizes(node: Node, to: Node) -> None:
    """Makes the readers of a node's sizes read another's, which differ by constants."""
    for reader in [user for user in node.users if user.target is aten.sym_size.int]:
        size = to.meta["val"].size(reader.args[1])
        with node.graph.inserting_before(reader):
            read = node.graph.call_function(aten.sym_size.int, (to, reader.args[1]))
        read.meta["val"] = size
        reader.target, reader.args = operator.add, (read, int(reader.meta["val"] - size))


def has_values(node: Node) -> bool:
    """Nodes that another pass has just added may lack their fake values."""
    return all("val" in n.meta for n in (node, *node.all_input_nodes))


def values_of(node: Node) -> Node | None:
    """A scan's values, unless its indices are used too: a flip would change those."""
    if isinstance(node.meta["val"], torch.Tensor):
        return node
    user = _only_user(node)
    return user if user and user.target is operator.getitem and user.args[1] == 0 else None


@dataclass(frozen=True)
class _Resize:
    """`result` is `source` with so many identities added, or elements dropped, at each end."""

    source: Node
    result: Node
    front: int
    back: int


def _upstream(node: Node, read: Callable[[Node], _Resize | None]) -> Iterator[_Resize]:
    while _has_one_user(node) and (resize := read(node)):
        yield resize
        node = resize.source


def _downstream(node: Node, read: Callable[[Node], _Resize | None]) -> Iterator[_Resize]:
    while (user := _only_user(node)) and (resize := read(user)) and resize.source is node:
        yield resize
        node = user


def _read_resize(node: Node, axis: int, identity: float) -> _Resize | None:
    """Reads a pad, concatenation or slice along `axis` alone, or a slice's derivative."""
    if node.target is aten.constant_pad_nd.default:
        source, pad, value = _arguments(node)
        at = 2 * (source.meta["val"].dim() - 1 - axis)
        if not all(isinstance(n, int) for n in pad) or any(pad[:at]) or any(pad[at + 2 :]):
            return None
        fits = at < len(pad) and (max(pad) <= 0 or value == identity)
        return _Resize(source, node, *pad[at : at + 2]) if fits else None

    if node.target is aten.cat.default:
        parts, dim = _arguments(node)
        if len(parts) != 2 or dim % node.meta["val"].dim() != axis:
            return None
        for front in (0, 1):
            source, filling = parts[front], parts[1 - front]
            if _is_filled(filling, identity) and _is_one_longer(node, source, axis):
                return _Resize(source, node, front, 1 - front)

    if node.target is aten.slice.Tensor:
        source, _, start, _, step = _arguments(node)
        if step == 1 and start in (None, 0, 1) and _is_one_longer(source, node, axis):
            return _Resize(source, node, *((-1, 0) if start else (0, -1)))

    if node.target is aten.slice_scatter.default:
        filling, source, _, start, _, step = _arguments(node)
        fits = step == 1 and start in (None, 0, 1) and _is_filled(filling, identity)
        if fits and _is_one_longer(node, source, axis):
            return _Resize(source, node, *((1, 0) if start else (0, 1)))
    return None


def _arguments(node: Node) -> Any:
    return named_arguments(node.target, node.args, node.kwargs).values()  # type: ignore[arg-type]


def _dtype(node: Node) -> torch.dtype:
    return node.meta["val"].dtype


def _only_user(node: Node) -> Node | None:
    users = [user for user in node.users if user.target is not aten.sym_size.int]
    return users[0] if len(users) == 1 and has_values(node) and has_values(users[0]) else None


def _has_one_user(node: Node) -> bool:
    return _only_user(node) is not None


def _flipped_axes(node: Node) -> set[int]:
    if node.target not in _FLIPS:
        return set()
    source, dims = _arguments(node)
    return {dim % max(source.meta["val"].dim(), 1) for dim in dims}


def _is_one_longer(longer: Node, shorter: Node, axis: int) -> bool:
    a, b = longer.meta["val"], shorter.meta["val"]
    return a.dim() == b.dim() and statically_known_true(a.size(axis) == b.size(axis) + 1)


def _is_filled(node: Node, value: float) -> bool:
    while node.target in _RESHAPES:
        node = node.all_input_nodes[0]
    return node.target is aten.full.default and bool(node.args[1] == value)


def _is_exact(before: torch.dtype, after: torch.dtype) -> bool:
    """Whether a cast keeps every value."""
    if before == torch.bool:
        return True
    if any(
        d.is_floating_point != before.is_floating_point or d.is_complex for d in (before, after)
    ):
        return False
    return after.itemsize > before.itemsize and (after.is_signed or not before.is_signed)
