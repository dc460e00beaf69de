"""Pairs the steps of different ranks: Waits with Signals, and Sends with Receives and Finishes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

from torch_ext.distributed.schedule import (
    SIGNAL_TAGS,
    STAGING_BYTES,
    TRANSFER_TAGS,
    Buffer,
    Collective,
    Copy,
    Finish,
    Receive,
    Reduce,
    Schedule,
    Send,
    Signal,
    Wait,
    routes,
)
from torch_ext.distributed.topology import Topology

MAX_LAG = 256
"""The limit on lags and on depth. The proof's time grows with it."""

_WIDEST_ELEMENT = 16
_COMMON_FIELDS = ("collective", "stage_slots", "partial_slots", "depth", "chunk_bytes", "shared")

BlockName = int | tuple[int, int]
"""A block's number or, in an all-to-all, its sender and its receiver."""


class ScheduleFault(Exception):
    """What is wrong, on which rank, and at which index of its steps if one is to blame."""

    def __init__(self, where: str, cause: str, rank: int, step: int | None) -> None:
        super().__init__(f"{where}: {cause}")
        self.cause, self.rank, self.step = cause, rank, step


class Program:
    """One rank's schedule, paired with the others'.

    A `time` is a point in this rank's run: turn * len(steps) + the index of the step.
    """

    def __init__(self, rank: int, schedule: Schedule) -> None:
        self.rank = rank
        self.schedule = schedule
        self.steps = schedule.steps
        self.times = [step.lag * len(self.steps) + index for index, step in enumerate(self.steps)]
        """When each step runs in round 0."""
        self.signals: dict[int, int] = {}
        """The Signal for each tag."""
        self.partner = [-1] * len(self.steps)
        """For a Send or Receive, the matching step of its peer."""
        self.finish = [-1] * len(self.steps)
        """For a Send or Receive, the Finish that ends it."""
        self.transfers: dict[int, list[int]] = {}
        """For a Finish, the Sends and Receives that it ends."""

    def time(self, index: int, round_: int = 0) -> int:
        return self.times[index] + round_ * len(self.steps)

    def transfer(self, index: int) -> Send | Receive:
        return cast("Send | Receive", self.steps[index])

    def contents(self, step: Copy | Reduce | Send | Receive) -> Sequence[BlockName]:
        """The step's blocks, by names that mean the same on every rank."""
        if self.schedule.collective is Collective.ALL_TO_ALL:
            return routes(self.rank, step)
        return step.blocks

    def needs(self, time: int, programs: Sequence[Program]) -> Iterator[tuple[int, int]]:
        """The (rank, time) of each step that must have run before this one can end."""
        turn, index = divmod(time, len(self.steps))
        step = self.steps[index]
        round_ = turn - step.lag
        if isinstance(step, Wait):
            for peer in step.peers:
                other = programs[peer]
                yield peer, other.time(other.signals[step.tag], round_)
        elif isinstance(step, Finish):
            for started in self.transfers[index]:
                peer = self.transfer(started).peer
                yield peer, programs[peer].time(self.partner[started], round_)

    def name(self, time: int) -> str:
        """Names a step, given its index or any of its times."""
        index = time % len(self.steps)
        return f"rank {self.rank}, step {index} ({type(self.steps[index]).__name__})"

    def fault(self, time: int | None, cause: str) -> ScheduleFault:
        if time is None:
            return ScheduleFault(f"rank {self.rank}", cause, self.rank, None)
        return ScheduleFault(self.name(time), cause, self.rank, time % len(self.steps))


def wire(topology: Topology, schedules: Sequence[Schedule]) -> list[Program]:
    if len(schedules) != topology.size:
        raise ValueError(f"{len(schedules)} schedules for a topology of {topology.size} ranks")
    programs = [Program(rank, schedule) for rank, schedule in enumerate(schedules)]
    # Transfers that still lack their other side, by (is a Send, sender, receiver, tag).
    unpaired: dict[tuple[bool, int, int, int], int] = {}
    for program in programs:
        _check_fields(program, schedules[0])
        _pair_within_rank(program)
        _pair_transfers(program, programs, topology, unpaired)
    for (is_send, sender, receiver, tag), index in unpaired.items():
        if is_send:
            raise programs[sender].fault(index, f"rank {receiver} has no Receive with tag {tag}")
        raise programs[receiver].fault(index, f"rank {sender} has no Send with tag {tag}")
    for program in programs:
        _check_waits(program, programs, topology)
    return programs


def _check_fields(program: Program, first: Schedule) -> None:
    schedule = program.schedule
    for field in _COMMON_FIELDS:
        mine, theirs = getattr(schedule, field), getattr(first, field)
        if mine != theirs:
            raise program.fault(None, f"has {field}={mine!r}, but rank 0 has {theirs!r}")
    if schedule.shared and schedule.collective is Collective.ALL_TO_ALL:
        raise program.fault(None, "is shared, which an all-to-all cannot be")
    if not 1 <= schedule.depth <= MAX_LAG:
        raise program.fault(None, f"has depth {schedule.depth}, outside 1 to {MAX_LAG}")
    if min(schedule.stage_slots, schedule.partial_slots) < 0 or schedule.chunk_bytes < 1:
        raise program.fault(None, "has a negative count of slots, or empty chunks")
    slots = schedule.depth * (schedule.stage_slots + schedule.partial_slots)
    if slots * _WIDEST_ELEMENT > STAGING_BYTES:
        raise program.fault(None, f"has {slots} slots, which do not fit in staging memory")


def _pair_within_rank(program: Program) -> None:
    started: dict[int, list[int]] = defaultdict(list)
    for index in sorted(range(len(program.steps)), key=program.times.__getitem__):
        step = program.steps[index]
        if not 0 <= step.lag <= MAX_LAG:
            raise program.fault(index, f"has lag {step.lag}, outside 0 to {MAX_LAG}")
        if isinstance(step, (Send, Receive, Finish)):
            if not 0 <= step.tag < TRANSFER_TAGS:
                raise program.fault(index, f"has tag {step.tag}, outside 0 to {TRANSFER_TAGS - 1}")
            if not isinstance(step, Finish):
                started[step.tag].append(index)
                continue
            program.transfers[index] = started.pop(step.tag, [])
            for transfer in program.transfers[index]:
                program.finish[transfer] = index
        elif isinstance(step, (Signal, Wait)):
            if not 0 <= step.tag < SIGNAL_TAGS:
                raise program.fault(index, f"has tag {step.tag}, outside 0 to {SIGNAL_TAGS - 1}")
            if isinstance(step, Signal) and program.signals.setdefault(step.tag, index) != index:
                raise program.fault(index, f"is the second Signal with tag {step.tag}")
    for tag, indices in started.items():
        raise program.fault(indices[0], f"no Finish with tag {tag} follows it")


def _pair_transfers(
    program: Program,
    programs: Sequence[Program],
    topology: Topology,
    unpaired: dict[tuple[bool, int, int, int], int],
) -> None:
    rank = program.rank
    host = set(topology.host_of(rank))
    seen = set()
    for index, step in enumerate(program.steps):
        if not isinstance(step, (Send, Receive)):
            continue
        peer, is_send = step.peer, isinstance(step, Send)
        if peer in host or not 0 <= peer < len(programs):
            raise program.fault(index, f"rank {peer} is not a rank on another host")
        route = (rank, peer, step.tag) if is_send else (peer, rank, step.tag)
        if route in seen:
            raise program.fault(index, f"is the second with rank {peer} and tag {step.tag}")
        seen.add(route)
        partner = unpaired.pop((not is_send, *route), None)
        if partner is None:
            unpaired[(is_send, *route)] = index
            continue
        program.partner[index], programs[peer].partner[partner] = partner, index
        mine, theirs = _payload(program, index), _payload(programs[peer], partner)
        if mine != theirs:
            raise program.fault(
                index,
                f"has blocks {mine[0]} in {mine[1].name}, but {programs[peer].name(partner)} "
                f"has blocks {theirs[0]} in {theirs[1].name}",
            )


def _payload(program: Program, index: int) -> tuple[list[BlockName], Buffer]:
    step = program.transfer(index)
    place = step.source if isinstance(step, Send) else step.target
    return list(program.contents(step)), place.buffer


def _check_waits(program: Program, programs: Sequence[Program], topology: Topology) -> None:
    host = set(topology.host_of(program.rank))
    for index, step in enumerate(program.steps):
        if not isinstance(step, Wait):
            continue
        for peer in step.peers:
            if peer not in host:
                raise program.fault(index, f"rank {peer} is not on this host")
            if step.tag not in programs[peer].signals:
                raise program.fault(
                    index, f"deadlock: rank {peer} has no Signal with tag {step.tag}"
                )
