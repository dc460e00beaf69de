"""The order in which ranks can run their steps: that one exists, and what holds in every one."""

import bisect
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from torch_ext.distributed.schedule import Finish, Signal, Wait
from torch_ext.distributed.topology import Topology
from torch_ext.distributed.verifier.wiring import Program, ScheduleFault

_NEVER = sys.maxsize


def check_no_deadlock(programs: Sequence[Program]) -> None:
    """Runs one turn of an endless pipeline whose earlier turns are all done.

    That covers any number of rounds. The steps of a deadlock form a cycle, which is still one when
    shifted by whole turns, and so could be shifted to start in this turn and block it.
    """
    blocking = [_indices(program, (Wait, Finish)) for program in programs]
    first = max((p.steps[index].lag for p in programs for index in blocking[p.rank]), default=0)

    def endless(length: int, indices: list[int]) -> Iterator[int]:
        turns = itertools.count(first) if indices else ()
        return (turn * length + index for turn in turns for index in indices)

    lengths = [len(program.steps) for program in programs]
    goals = [(first + 1) * length - 1 for length in lengths]
    for _ in _interleave(programs, map(endless, lengths, blocking), goals):
        pass


def one_round(programs: Sequence[Program]) -> Iterator[tuple[int, int]]:
    """The (rank, time) of every step of a lone round, in an order in which they can run."""
    timelines = (sorted(program.times) for program in programs)
    return _interleave(programs, timelines, [_NEVER - 1] * len(programs))


class Precedence:
    """Which steps on a host are certain to precede which, in a run of `rounds` rounds.

    A longer run has the same steps and more, so whatever is ordered here is ordered in any window
    of it. Only signals count: the network skips empty chunks, and so orders nothing.
    """

    def __init__(self, topology: Topology, programs: Sequence[Program], rounds: int) -> None:
        self._column = {rank: i for host in topology.hosts for i, rank in enumerate(host)}
        # Vector clocks. _clocks[rank][i] holds from the i-th of its _waits to the next.
        self._waits: list[list[int]] = [[] for _ in programs]
        self._clocks = [[np.full(len(topology.host_of(p.rank)), -1, np.int32)] for p in programs]
        signals = {}
        timelines = (
            sorted(p.time(i, r) for i in _indices(p, (Signal, Wait)) for r in range(rounds))
            for p in programs
        )
        for rank, time in _interleave(programs, timelines, [_NEVER - 1] * len(programs)):
            program, clocks = programs[rank], self._clocks[rank]
            if isinstance(program.steps[time % len(program.steps)], Signal):
                signals[rank, time] = clocks[-1].copy()
                signals[rank, time][self._column[rank]] = time
            else:
                seen = [signals[need] for need in program.needs(time, programs)]
                clocks.append(np.maximum.reduce([clocks[-1], *seen]))
                self._waits[rank].append(time)

    def holds(self, earlier_rank: int, earlier_time: int, rank: int, time: int) -> bool:
        if earlier_rank == rank:
            return earlier_time <= time
        clock = self._clocks[rank][bisect.bisect(self._waits[rank], time)]
        return earlier_time <= clock.item(self._column[earlier_rank])


def _indices(program: Program, kinds: tuple[type, ...]) -> list[int]:
    return [index for index, step in enumerate(program.steps) if isinstance(step, kinds)]


def _interleave(
    programs: Sequence[Program], timelines: Iterable[Iterable[int]], goals: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """Runs each rank's timeline up to its goal, and the others' as far as that takes.

    A step that is left out of a timeline counts as run once the rank is past it.
    """
    remaining = [iter(timeline) for timeline in timelines]
    upcoming = [next(timeline, _NEVER) for timeline in remaining]
    blocked: dict[int, Iterator[tuple[int, int]]] = {}
    for first in enumerate(goals):
        chain = [first]
        while chain:
            rank, goal = chain[-1]
            time = upcoming[rank]
            if time > goal:
                chain.pop()
                continue
            needs = blocked.pop(rank, None) or programs[rank].needs(time, programs)
            for peer, needed in needs:
                if upcoming[peer] <= needed:
                    blocked[rank] = needs
                    chain.append((peer, needed))
                    if peer in blocked:
                        raise _deadlock(programs, chain, upcoming)
                    break
            else:
                yield rank, time
                upcoming[rank] = next(remaining[rank], _NEVER)


def _deadlock(
    programs: Sequence[Program], chain: list[tuple[int, int]], upcoming: Sequence[int]
) -> ScheduleFault:
    rank = chain[-1][0]
    cycle = chain[[member for member, _ in chain].index(rank) + 1 :]
    links = [
        f"waits for {programs[peer].name(needed)}, which comes after "
        f"step {upcoming[peer] % len(programs[peer].steps)} there"
        for peer, needed in cycle
    ]
    if len(links) > 4:
        links[2:-1] = [f"waits through {len(links) - 3} more ranks for one whose step"]
    return programs[rank].fault(upcoming[rank], "deadlock: it " + ", which ".join(links))
