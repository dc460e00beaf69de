"""The latency and bandwidth model: what a machine's parts cost, and so what a recipe does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from torch_ext.distributed.algorithms.merge import Algorithm, Merge
from torch_ext.distributed.planner.composition import group_sizes
from torch_ext.distributed.schedule import Collective
from torch_ext.distributed.topology import Level, Topology

GIGABIT = 1e9 / 8 * 1448 / 1514
"""The bytes per second that TCP carries over 1 Gbit/s of Ethernet, in frames of the usual size."""


@dataclass(frozen=True)
class Link:
    """One level's connection, in seconds and in bytes per second."""

    latency: float
    bandwidth: float
    """Of one rank's memory within a host; otherwise of one host's port, in each direction."""
    overhead: float
    """The processor time that one message takes from each of its two ranks."""


@dataclass(frozen=True)
class Machine:
    host: Link = Link(latency=2e-6, bandwidth=10e9, overhead=0.02e-6)
    pod: Link = Link(latency=40e-6, bandwidth=10 * GIGABIT, overhead=10e-6)
    cluster: Link = Link(latency=100e-6, bandwidth=10 * GIGABIT, overhead=10e-6)
    call: float = 4e-6
    """The seconds that torch.distributed spends on a call."""

    def link(self, level: Level) -> Link:
        return (self.host, self.pod, self.cluster)[level]


class _Load(NamedTuple):
    """What a phase asks of its busiest member, in messages and in shares of the whole tensor."""

    messages: int
    moved: float
    kept: float
    moved_if_replicated: float
    merged: float
    """What it keeps if the phase is replicated."""


class Estimate:
    """The time of one collective with `algorithms[level]` at each level, from its phases alone.

    It is the same on every rank, and cheap enough for every group's creation. The simulator times
    the finished schedules, and is the finer tool.
    """

    def __init__(
        self,
        topology: Topology,
        collective: Collective,
        algorithms: Sequence[Algorithm],
        replicated: bool,
        machine: Machine,
    ) -> None:
        phases = [
            (level, load)
            for level in Level
            for load in _loads(algorithms[level], max(group_sizes(topology, level)))
        ]
        if replicated:
            level, last = phases.pop()
            # Narrow floats then cross at full width both ways, in place of 4 + 2 bytes.
            last = last._replace(moved=last.moved_if_replicated * 4 / 3, kept=last.merged)
            phases = [*phases, *phases, (level, last)]
        elif collective is Collective.ALL_REDUCE:
            phases *= 2

        self._latency = self._per_round = self._per_byte = 0.0
        for level, load in phases:
            link = machine.link(level)
            self._per_round += 2 * load.messages * link.overhead
            if level is Level.HOST:
                # Ranks meet in every round, and a keeper also reads and writes its own side.
                self._per_round += link.latency
                self._per_byte += (load.moved + 2 * load.kept) / link.bandwidth
            else:
                # A pod's hosts divide its traffic among their ports.
                ports = min(group_sizes(topology, Level.POD)) if level is Level.CLUSTER else 1
                self._latency += link.latency
                self._per_byte += load.moved / ports / link.bandwidth

    def seconds(self, message_bytes: int, round_bytes: int) -> float:
        rounds = max(1, math.ceil(message_bytes / round_bytes))
        return self._latency + rounds * self._per_round + message_bytes * self._per_byte


@lru_cache(maxsize=64)
def _loads(algorithm: Algorithm, size: int) -> list[_Load]:
    """The first and the last member stand for all, as the last is where an odd count shows."""
    if size == 1:
        return []
    first, last = ([_load(phase, size, m) for phase in algorithm(size, m)] for m in (0, size - 1))
    return [_Load._make(map(max, *pair)) for pair in zip(first, last, strict=True)]


def _load(merges: Sequence[Merge], size: int, member: int) -> _Load:
    def arrivals(merges: Sequence[Merge]) -> int:
        return sum(len(merge.parts) * (len(merge.members) - 1) for merge in merges)

    kept = [merge for merge in merges if merge.keeper == member]
    given = [merge for merge in merges if merge.keeper != member]
    senders = {sender for merge in kept for sender in merge.members} - {member}
    return _Load(
        messages=max(len(senders), len({merge.keeper for merge in given})),
        moved=max(arrivals(kept), sum(len(merge.parts) for merge in given)) / size,
        kept=sum(len(merge.parts) for merge in kept) / size,
        moved_if_replicated=arrivals(merges) / size,
        merged=sum(len(merge.parts) for merge in merges) / size,
    )
