"""Counts a scan kernel's instructions along paths through its control-flow graph."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import networkx

from bench.machine_code.disassembly import Instruction, Kernel

BATCH = 11  # kBatch in csrc/cuda/scan/walk.h

Counts = Counter[str]  # Instructions by unit.


def total(parts: Iterable[tuple[float, Counts]]) -> Counts:
    """The sum of counts, each taken so many times."""
    result: Counts = Counter()
    for times, counts in parts:
        result.update({unit: times * count for unit, count in counts.items()})
    return result


@dataclass(frozen=True)
class Loop:
    header: int
    latches: frozenset[int]  # The blocks that branch back to the header.
    blocks: frozenset[int]


class Flow:
    """A kernel's basic blocks by address, its loops, and the graph of its forward edges."""

    def __init__(self, kernel: Kernel) -> None:
        starts = {0} | {i.target for i in kernel.code}
        for before, after in itertools.pairwise(kernel.code):
            if before.target is not None or not before.falls_through or before.opcode == "EXIT":
                starts.add(after.address)
        self.code: dict[int, list[Instruction]] = {}
        for instruction in kernel.code:
            if instruction.address in starts:
                block = self.code[instruction.address] = []
            block.append(instruction)

        graph = networkx.DiGraph()
        for (start, block), following in itertools.zip_longest(self.code.items(), [*self.code][1:]):
            successors = [block[-1].target, following if block[-1].falls_through else None]
            graph.add_edges_from((start, one) for one in successors if one in self.code)
        graph = graph.subgraph({0} | networkx.descendants(graph, 0))
        order = {b: -i for i, b in enumerate(networkx.dfs_postorder_nodes(graph, 0))}
        self.forward = networkx.DiGraph((a, b) for a, b in graph.edges if order[a] < order[b])
        self.counts = {b: Counter(i.unit for i in self.code[b]) for b in graph}
        self.accesses = {
            b: Counter(filter(None, (i.shared_access for i in self.code[b]))) for b in graph
        }

        self.loops = []
        for header in graph:
            if latches := {b for b in graph.predecessors(header) if order[b] >= order[header]}:
                blocks, pending = {header}, [*latches]
                while pending:
                    if (last := pending.pop()) not in blocks:
                        blocks.add(last)
                        pending += graph.predecessors(last)
                self.loops.append(Loop(header, frozenset(latches), frozenset(blocks)))
                # A path that has made one turn may leave the loop by any of its exits.
                exits = [
                    b for b in networkx.node_boundary(graph, blocks) if order[b] > order[header]
                ]
                self.forward.add_edges_from(itertools.product(latches, exits))
        self.order = list(networkx.topological_sort(self.forward))
        self.innermost = [a for a in self.loops if not any(b.blocks < a.blocks for b in self.loops)]

    def has(self, blocks: Iterable[int], opcode: str) -> bool:
        return any(re.match(opcode, i.opcode) for block in blocks for i in self.code[block])

    def paths(
        self,
        start: int,
        ends: Collection[int],
        within: Collection[int],
        choose: Callable[..., Counts],
        label: Callable[[int, Counter], Counter | None] = lambda block, so_far: so_far,
        free: Collection[int] = (),
    ) -> dict[frozenset, Counts]:
        """For each label that a path can collect, the counts of the shortest or longest one.

        A path ends at a block for which `label` returns None.
        """
        best: dict[int, dict[frozenset, Counts]] = {}
        for block in self.order:
            if block not in within:
                continue
            earlier = [best.get(b, {}) for b in self.forward.predecessors(block)]
            best[block] = {}
            for options in [{frozenset(): Counter()}] if block == start else earlier:
                for key, counts in options.items():
                    if (collected := label(block, Counter(dict(key)))) is None:
                        continue
                    key = frozenset(collected.items())
                    counts = counts if block in free else counts + self.counts[block]
                    rival = best[block].get(key, counts)
                    best[block][key] = choose(counts, rival, key=Counter.total)
        found: dict[frozenset, Counts] = {}
        for key, counts in (item for end in ends for item in best.get(end, {}).items()):
            found[key] = choose(counts, found.get(key, counts), key=Counter.total)
        return found

    def turn(self, loop: Loop, choose: Callable[..., Counts]) -> Counts:
        return self.paths(loop.header, loop.latches, loop.blocks, choose)[frozenset()]


@dataclass(frozen=True)
class InnerLoop:
    loop: Loop
    plain: Counts  # For one element.
    flagged: Counts  # The same with selections, as for offsets.


def find_inner_loop(flow: Flow, reads: Iterable[int], writes: Iterable[int]) -> InnerLoop:
    """The loop that moves a batch of elements of just these sizes, and its path that does so."""
    wanted = Counter([("read", size) for size in reads] * BATCH)
    wanted += Counter([("write", size) for size in writes] * BATCH)
    key = frozenset(wanted.items())

    def label(block: int, so_far: Counter) -> Counter | None:
        so_far += flow.accesses[block]
        return so_far if so_far <= wanted else None

    for loop in flow.innermost:
        shortest, longest = (
            flow.paths(loop.header, loop.latches, loop.blocks, choose, label)
            for choose in (min, max)
        )
        if key in shortest:
            return InnerLoop(loop, *(total([(1 / BATCH, p[key])]) for p in (shortest, longest)))
    raise LookupError(f"no unrolled loop makes the accesses {dict(wanted)}")


class RunCosts:
    """What an NVIDIA thread executes outside the inner loops, on a long and aligned line.

    Code that only offsets, initial and final states or unusual values reach is left out. Other
    branches depend on values or options, so the mean of the shortest and longest path is taken.
    """

    def __init__(self, flow: Flow, inner: Sequence[Loop]) -> None:
        self.flow = flow
        load, store = self._vector_loop(r"LDGSTS.*128"), self._vector_loop(r"STG\.E\.128$")
        self.vector = [flow.turn(loop, max) for loop in (load, store)]

        # The stretches between these loops, and the tree, are counted here.
        self.apart = {block for loop in (load, store, *inner) for block in loop.blocks}
        tree = [x for x in flow.loops if flow.has(x.blocks, "BAR") and not x.blocks & self.apart]
        self.apart |= {block for loop in tree for block in loop.blocks}
        rare = {block for loop in flow.innermost for block in loop.blocks}
        rare |= {block for block in flow.order if flow.has([block], r"CALL|(LDG|STG)\.")}
        self.usual = set(flow.order) - rare | self.apart
        exits = [block for block in flow.order if flow.has([block], "EXIT")]
        self.once = self._mean([0, *(loop.header for loop in (load, *inner, store))], exits)

        self.operand = []
        for loop in (load, store):
            around = [other for other in flow.loops if other.blocks > loop.blocks]
            roles = max(around, key=lambda other: len(other.blocks))
            self.operand.append(self._mean([roles.header, loop.header], roles.latches))

        levels = [loop for loop in tree if loop in flow.innermost]
        levels.sort(key=lambda loop: flow.order.index(loop.header))
        self.idle_level = flow.turn(levels[0], min)
        self.join_up, self.join_down = self._join(levels[0]), self._join(levels[-1])

    def of(self, read: Sequence[float], written: Sequence[float], threads: int) -> Counts:
        """From the number of vectors that a thread copies of each operand."""
        parts = [(1.0, self.once)]
        for vectors, operand, vector in zip(
            (read, written), self.operand, self.vector, strict=True
        ):
            parts += [(len(vectors) - 1, operand), (sum(vectors), vector)]
        # Every warp passes each level of the two sweeps, but only few join there: half the warps,
        # then a quarter, and one for the last six levels. That one also makes some seven joins
        # to gather the earlier tiles of a line that has thousands.
        warps = threads // 32
        joins = warps - 1 + 5
        parts += [(2 * (threads.bit_length() - 1), self.idle_level)]
        return total([*parts, (joins / warps, self.join_up), ((joins + 7) / warps, self.join_down)])

    def _vector_loop(self, opcode: str) -> Loop:
        loops = [loop for loop in self.flow.innermost if self.flow.has(loop.blocks, opcode)]
        return min(loops, key=lambda loop: self.flow.turn(loop, max).total())

    def _mean(self, stops: Sequence[int], ends: Collection[int]) -> Counts:
        legs = zip(stops, [*([stop] for stop in stops[1:]), ends], strict=True)
        return total(
            (0.5, self.flow.paths(start, end, self.usual, choose, free=self.apart)[frozenset()])
            for start, end in legs
            for choose in (min, max)
        )

    def _join(self, level: Loop) -> Counts:
        def label(block: int, so_far: Counter) -> Counter:
            return so_far | Counter(joins=min(1, self.flow.counts[block]["float64"]))

        ways = (
            self.flow.paths(level.header, level.latches, level.blocks, choose, label)
            for choose in (min, max)
        )
        return total((0.5, way[frozenset([("joins", 1)])]) for way in ways)
