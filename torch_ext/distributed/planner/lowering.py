"""Lowers one rank's phases to the steps of a schedule.

Reduce-scatter runs the phases forwards. All-gather runs them backwards, with each merge turned into
a hand-out from its keeper, and all-reduce does one after the other.

Within a host, the block at position p lies in slot p, so a rank finds its peers' data without
knowing their schedules. Network messages get slots of their own after those.

Each network phase is a stage of the pipeline. Its Receives start one turn ahead of its Sends, so
that the peer's go-ahead is never queued behind data, and it finishes one turn after them, so that
the link has the next round to carry meanwhile.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch_ext.distributed.planner.composition import Phase, RankMerge, block_order
from torch_ext.distributed.schedule import (
    Buffer,
    Collective,
    Copy,
    Finish,
    Place,
    Receive,
    Reduce,
    Send,
    Signal,
    Step,
    Wait,
)
from torch_ext.distributed.topology import Level, Topology

# A large schedule names the same few places millions of times.
_place = lru_cache(maxsize=1 << 14)(Place)


class _Where(NamedTuple):
    """A buffer, and for a staging buffer the slot of each position."""

    buffer: Buffer
    slots: Mapping[int, int] | range | None = None
    rank: int | None = None

    def place(self, position: int) -> Place:
        return _place(self.buffer, 0 if self.slots is None else self.slots[position], self.rank)


_INPUT = _Where(Buffer.INPUT)
_OUTPUT = _Where(Buffer.OUTPUT)


class Lowering:
    """One rank's `steps`, and the `slots` and `depth` that they need.

    `shared` reads the peers' tensors in place. `replicated` makes an all-reduce one phase shorter:
    in the last merge everyone is a keeper, so there is nothing to hand back.
    """

    def __init__(
        self,
        topology: Topology,
        rank: int,
        collective: Collective,
        phases: Sequence[Phase],
        *,
        shared: bool,
        replicated: bool,
    ) -> None:
        self._rank = rank
        self._collective = collective
        self._shared = shared
        self._order = block_order(topology)
        self._own_slots = range(topology.size)
        self._receives: list[Step] = []
        self._homes: dict[int, tuple[int, int]] = {}
        """The PARTIAL slot in which a later phase expects each position, and until which lag."""
        self._published: set[int] = set()
        """The results that are already staged for the host."""

        has_network = len(topology.hosts) > 1
        self.depth = 3 if has_network else 2
        self.slots = dict.fromkeys((Buffer.STAGE, Buffer.PARTIAL), 0)
        if len(topology.host_of(rank)) > 1:
            if has_network or not shared:
                self.slots[Buffer.STAGE] = topology.size
            # What passes from one phase to the next is in no caller's tensor, shared or not.
            if sum(phase.level is Level.HOST for phase in phases) > 1:
                gathers = collective is Collective.ALL_GATHER
                self.slots[Buffer.STAGE if gathers else Buffer.PARTIAL] = topology.size

        forwards = [] if collective is Collective.ALL_GATHER else list(phases)
        backwards = [] if collective is Collective.REDUCE_SCATTER else list(phases)[::-1]
        if replicated and phases:
            del backwards[0]
        lags = [int(has_network)]
        for phase in forwards + backwards:
            lags.append(lags[-1] + (phase.level is not Level.HOST))

        # Last phase first, so that each result is written straight to where it is next needed.
        body: list[Step] = []
        for tag, phase in reversed(list(enumerate(forwards))):
            is_last = tag == len(forwards) - 1
            body[:0] = self._reduce(phase, tag, lags[tag], is_last, replicated and is_last)
        for tag, phase in enumerate(backwards, len(forwards)):
            body += self._hand_out(phase, tag, lags[tag])
        if not phases and collective is Collective.ALL_GATHER:
            body.append(self._keep_own_block(0))
        elif not phases:
            # A lone rank still has PREMUL_SUM's factor to apply.
            body.append(Reduce((rank,), _place(Buffer.OUTPUT), (_place(Buffer.INPUT),)))
        if len(phases) == 1 and not has_network and not shared:
            body = _pipelined(body)
        self.steps = (*self._receives, *body)

    def _reduce(
        self, phase: Phase, tag: int, lag: int, is_last: bool, replicated: bool
    ) -> list[Step]:
        if not phase.merges:
            return []
        me = self._rank
        merges = _joined(phase.merges) if replicated else phase.merges
        kept = [merge for merge in merges if replicated or merge.keeper == me]
        given: dict[int, list[int]] = defaultdict(list)
        untouched = True
        for merge in merges:
            for keeper in merge.ranks if replicated else (merge.keeper,):
                if keeper != me:
                    given[keeper] += merge.positions
                    untouched = phase.is_untouched(merge, me)

        in_host = phase.level is Level.HOST
        done = lag if in_host else lag + 1
        target = _OUTPUT
        if not is_last:
            target = self._claim_homes((p for merge in kept for p in merge.positions), done)
        if in_host:
            steps, sources = self._share(phase, kept, given, untouched, tag, lag)
        else:
            steps, sources = self._send_partials(phase, kept, given, untouched, tag, lag)

        for merge in kept:
            if phase.is_untouched(merge, me):
                sources[me] = _INPUT
            else:
                sources[me] = self._make_homes(merge.positions, done, in_host)
            operands = [sources[rank] for rank in merge.ranks]
            for blocks, places in self._runs(merge.positions, target, *operands):
                steps.append(Reduce(blocks, places[0], places[1:], done))
        return steps

    def _share(
        self,
        phase: Phase,
        kept: Sequence[RankMerge],
        given: Mapping[int, list[int]],
        untouched: bool,
        tag: int,
        lag: int,
    ) -> tuple[list[Step], dict[int, _Where]]:
        """Shows `given` to the host, and says where the peers' sides of `kept` can be read."""
        staged = _Where(Buffer.STAGE, self._own_slots)
        steps: list[Step] = []
        positions = sorted({position for part in given.values() for position in part})
        if not untouched:
            self._make_homes(positions, lag, in_host=True)
        elif not self._shared:
            steps += self._copy(positions, staged, _INPUT, lag)

        sources = {}
        for merge in kept:
            for peer in merge.ranks:
                if not phase.is_untouched(merge, peer):
                    sources[peer] = _Where(Buffer.PARTIAL, self._own_slots, peer)
                elif self._shared:
                    sources[peer] = _Where(Buffer.INPUT, None, peer)
                else:
                    sources[peer] = _Where(Buffer.STAGE, self._own_slots, peer)
        if tag > 0 or not self._shared:
            steps += [Signal(tag, lag), self._wait({*given, *sources}, tag, lag)]
        return steps, sources

    def _send_partials(
        self,
        phase: Phase,
        kept: Sequence[RankMerge],
        given: Mapping[int, list[int]],
        untouched: bool,
        tag: int,
        lag: int,
    ) -> tuple[list[Step], dict[int, _Where]]:
        """Sends `given`, and says where the peers' sides of `kept` arrive."""
        steps = self._send(given, _INPUT if untouched else None, tag, lag)
        expected: dict[int, list[int]] = defaultdict(list)
        buffers = {}
        for merge in kept:
            for peer in merge.ranks:
                if peer != self._rank:
                    expected[peer] += merge.positions
                    is_input = phase.is_untouched(merge, peer)
                    buffers[peer] = Buffer.STAGE if is_input else Buffer.PARTIAL
        sources = {
            peer: self._receive(peer, sorted(positions), buffers[peer], tag, lag)
            for peer, positions in expected.items()
        }
        return [*steps, Finish(tag, lag + 1)], sources

    def _hand_out(self, phase: Phase, tag: int, lag: int) -> list[Step]:
        given: dict[int, list[int]] = defaultdict(list)
        expected: dict[int, list[int]] = defaultdict(list)
        for merge in phase.merges:
            if merge.keeper != self._rank:
                expected[merge.keeper] += merge.positions
                continue
            for peer in merge.ranks:
                if peer != self._rank:
                    given[peer] += merge.positions
        # An all-gather's first phase hands out INPUT, and copies it to OUTPUT while it is in cache.
        own_copy = [self._keep_own_block(lag)] if tag == 0 else []
        source = _INPUT if tag == 0 else _OUTPUT
        if not phase.merges:
            return [*own_copy]

        steps: list[Step] = []
        if phase.level is not Level.HOST:
            steps += [*self._send(given, source, tag, lag), *own_copy, Finish(tag, lag + 1)]
            first_slot = self.slots[Buffer.STAGE]
            arrived: list[int] = []
            for peer, positions in expected.items():
                self._receive(peer, sorted(positions), Buffer.STAGE, tag, lag)
                arrived += sorted(positions)
            if arrived:
                inbox = _place(Buffer.STAGE, first_slot)
                steps.append(Copy(self._blocks(arrived), _place(Buffer.OUTPUT), inbox, lag + 1))
            return steps

        in_place = self._shared and (tag == 0 or self._collective is Collective.ALL_REDUCE)
        if not in_place:
            fresh = {position for part in given.values() for position in part} - self._published
            self._published |= fresh
            steps += self._copy(sorted(fresh), _Where(Buffer.STAGE, self._own_slots), source, lag)
            source = _Where(Buffer.STAGE, self._own_slots)
        reads: list[Step] = []
        for peer, positions in expected.items():
            there = _Where(source.buffer, source.slots, peer)
            reads += self._copy(sorted(positions), _OUTPUT, there, lag)
        if in_place and tag == 0:
            return [*steps, *own_copy, *reads]
        wait = self._wait({*given, *expected}, tag, lag)
        return [*steps, *own_copy, Signal(tag, lag), wait, *reads]

    def _keep_own_block(self, lag: int) -> Copy:
        return Copy((self._rank,), _place(Buffer.OUTPUT), _place(Buffer.INPUT), lag)

    def _wait(self, partners: set[int], tag: int, lag: int) -> Wait:
        # Waiting for readers as well as writers is what frees the slots two rounds later.
        return Wait(tuple(sorted(partners - {self._rank})), tag, lag=lag)

    def _send(
        self, given: Mapping[int, list[int]], source: _Where | None, tag: int, lag: int
    ) -> list[Step]:
        """Sends each peer its positions of `source`, or of the partial results if that is None."""
        messages = {peer: tuple(sorted(positions)) for peer, positions in given.items()}
        distinct = dict.fromkeys(messages.values())
        steps: list[Step] = []
        outboxes: dict[tuple[int, ...], Place] = {}
        everything = [position for positions in distinct for position in positions]
        if source is not None and everything and len(set(everything)) == len(everything):
            outbox = self._allocate(Buffer.STAGE, everything)
            steps += self._copy(everything, outbox, source, lag)
            outboxes = {positions: outbox.place(positions[0]) for positions in distinct}
        for positions in distinct:
            if positions in outboxes:
                continue
            if source is None and self._homes.keys().isdisjoint(positions):
                outbox = self._make_homes(positions, lag + 1)
            else:
                # Messages that share only some blocks, as on uneven hosts, each need a copy.
                outbox = self._allocate(Buffer.STAGE if source else Buffer.PARTIAL, positions)
                steps += self._copy(
                    positions, outbox, source or self._make_homes(positions, lag), lag
                )
            outboxes[positions] = outbox.place(positions[0])
        for peer, positions in messages.items():
            steps.append(Send(peer, tag, self._blocks(positions), outboxes[positions], lag))
        return steps

    def _receive(self, peer: int, positions: list[int], kind: Buffer, tag: int, lag: int) -> _Where:
        inbox = self._allocate(kind, positions)
        place = inbox.place(positions[0])
        self._receives.append(Receive(peer, tag, self._blocks(positions), place, lag - 1))
        return inbox

    def _make_homes(self, positions: Sequence[int], until: int, in_host: bool = False) -> _Where:
        """Asks the earlier phases for partial results, which are read up to the lag `until`."""
        for position in positions:
            if position not in self._homes:
                slot = position if in_host else self.slots[Buffer.PARTIAL]
                self.slots[Buffer.PARTIAL] += not in_host
                self._homes[position] = slot, until
        return _Where(Buffer.PARTIAL, {p: self._homes[p][0] for p in positions})

    def _claim_homes(self, positions: Iterable[int], lag: int) -> _Where:
        """Where the later phases want the partial results that are written at `lag`."""
        slots = {}
        for position in positions:
            slots[position], until = self._homes.pop(position)
            self.depth = max(self.depth, until - lag + 1)
        return _Where(Buffer.PARTIAL, slots)

    def _allocate(self, buffer: Buffer, positions: Sequence[int]) -> _Where:
        first = self.slots[buffer]
        self.slots[buffer] += len(positions)
        return _Where(buffer, dict(zip(positions, range(first, self.slots[buffer]), strict=True)))

    def _copy(
        self, positions: Sequence[int], target: _Where, source: _Where, lag: int
    ) -> list[Step]:
        runs = self._runs(positions, target, source)
        return [Copy(blocks, places[0], places[1], lag) for blocks, places in runs]

    def _runs(
        self, positions: Sequence[int], *operands: _Where
    ) -> Iterator[tuple[tuple[int, ...], tuple[Place, ...]]]:
        """Cuts `positions` wherever the slots of some operand stop being consecutive."""
        cuts = {0, len(positions)}
        if len(positions) > 1:
            for slots in {id(where.slots): where.slots for where in operands}.values():
                if slots is not None:
                    row = [slots[position] for position in positions]
                    cuts.update(i for i in range(1, len(row)) if row[i] != row[i - 1] + 1)
        for start, stop in pairwise(sorted(cuts)):
            places = tuple([where.place(positions[start]) for where in operands])
            yield self._blocks(positions[start:stop]), places

    def _blocks(self, positions: Iterable[int]) -> tuple[int, ...]:
        return tuple(map(self._order.__getitem__, positions))


def _pipelined(steps: Sequence[Step]) -> list[Step]:
    """Puts off what follows each Signal by one turn, so that ranks meet once a turn.

    Between meetings, all the copies and the Reduce then run side by side, and a core is faster at
    that than at each in turn. Staging the input comes last: the executor starts such a batch with
    its Reduce, and in other orders some alignments of the tensors halve the speed.
    """

    def order(step: Step) -> int:
        if isinstance(step, Copy):
            return (step.source.buffer, step.target.buffer) == (Buffer.INPUT, Buffer.STAGE)
        return -1 if isinstance(step, Wait) else 2 if isinstance(step, Signal) else 0

    lags = accumulate((isinstance(step, Signal) for step in steps[:-1]), initial=0)
    lagging = [replace(step, lag=lag) for step, lag in zip(steps, lags, strict=True)]
    return sorted(lagging, key=order)


def _joined(merges: Sequence[RankMerge]) -> list[RankMerge]:
    """Joins the merges that differ only in their keeper."""
    joined: dict[tuple[int, ...], RankMerge] = {}
    for merge in merges:
        whole = joined.setdefault(merge.ranks, merge._replace(positions=[]))
        whole.positions.extend(merge.positions)
    for merge in joined.values():
        merge.positions.sort()
    return list(joined.values())
