"""Times verified schedules, step by step, on a model of the machine.

Each rank has a core of its own and runs its steps in the executor's order. Each host has one
full-duplex port, which carries one message at a time in each direction; the switches behind it are
never the limit.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch_ext.distributed.planner.cost import Machine
from torch_ext.distributed.schedule import Copy, Finish, Receive, Reduce, Send, Signal, Wait
from torch_ext.distributed.simulator.traffic import Message
from torch_ext.distributed.topology import Level, Topology
from torch_ext.distributed.verifier import Program

# A pipeline settles within a few rounds, so longer runs are extrapolated.
_MOST_ROUNDS = 32
_MOST_STEPS = 40_000


class Span(NamedTuple):
    """A step on its rank's core or, with `on_port`, a Send's bytes leaving its host."""

    rank: int
    index_in_steps: int
    round: int
    start: float
    end: float
    on_port: bool


@dataclass(frozen=True)
class Prediction:
    seconds: float
    rounds: int
    simulated_rounds: int


def predict(
    topology: Topology,
    programs: Sequence[Program],
    message: Message,
    machine: Machine,
    record: Callable[[Span], None] | None = None,
) -> Prediction:
    """The time from the call until the last rank returns. `record` sees each simulated step."""
    widths = (message.element_bytes, message.partial_bytes)
    chunk = programs[0].schedule.chunk_length(message.count, *widths)
    full, rest = divmod(message.count, chunk)
    rounds = full + (rest > 0)
    steps = sum(len(program.steps) for program in programs)
    most = max(2, min(_MOST_ROUNDS, _MOST_STEPS // steps))
    if rounds <= most:
        lengths = [chunk] * full + [rest] * (rest > 0)
        seconds = _Run(topology, programs, message, machine, lengths, record).seconds()
        return Prediction(seconds, rounds, rounds)
    short = _Run(topology, programs, message, machine, [chunk] * (most // 2), None).seconds()
    run = _Run(topology, programs, message, machine, [chunk] * most, record)
    long = run.seconds()
    # Early rounds fill each other's gaps, so a few of them can seem cheaper than many are.
    period = max((long - short) / (most - most // 2), run.busiest() / most)
    return Prediction(long + (message.count / chunk - most) * period, rounds, most)


def agreement_seconds(topology: Topology, machine: Machine) -> float:
    """The exchange of headers that starts every collective."""
    seconds = machine.call + machine.host.latency * (topology.size > 1)
    if len(topology.hosts) > 1:
        link = machine.link(Level.CLUSTER if len(topology.pods) > 1 else Level.POD)
        exchanges = math.ceil(math.log2(len(topology.hosts)))
        seconds += exchanges * 2 * (link.latency + link.overhead) + machine.host.latency
    return seconds


_Event = tuple[int, int, int]
"""A step in one round: (rank, index, round)."""

_Transfer = tuple[_Event, _Event, float, float]
"""A Send, its Receive, its seconds on a port, and its latency."""


class _Run:
    """Ranks run ahead until they block. Only the ports need events in the order of time."""

    def __init__(
        self,
        topology: Topology,
        programs: Sequence[Program],
        message: Message,
        machine: Machine,
        lengths: Sequence[int],
        record: Callable[[Span], None] | None,
    ) -> None:
        self._programs = programs
        self._hosts = list(map(topology.host_index, range(topology.size)))
        self._pods = list(map(topology.pod_index, range(topology.size)))
        self._links = (machine.pod, machine.cluster)
        self._message, self._machine = message, machine
        self._lengths, self._record = lengths, record
        self._clocks = [agreement_seconds(topology, machine)] * topology.size
        self._free_to_send = [0.0] * len(topology.hosts)
        self._free_to_receive = [0.0] * len(topology.hosts)
        self._core_seconds = [0.0] * topology.size
        self._port_seconds = [0.0] * len(topology.hosts)
        self._half_started: dict[_Event, float] = {}
        self._at_ports: list[tuple[float, bool, _Transfer]] = []
        """A heap: when each reaches a port, and whether that is its receiver's."""
        self._ended: dict[_Event, float] = {}
        self._sleepers: dict[_Event, list[int]] = {}
        self._runnable = list(range(topology.size))

    def seconds(self) -> float:
        ranks = [self._run_rank(program) for program in self._programs]
        while self._runnable or self._at_ports:
            if not self._runnable:
                self._pass_port(*heapq.heappop(self._at_ports))
                continue
            rank = self._runnable.pop()
            if (awaited := next(ranks[rank], None)) is not None:
                self._sleepers.setdefault(awaited, []).append(rank)
        return max(self._clocks)

    def busiest(self) -> float:
        """The seconds for which the most used core or port has worked."""
        return max(self._core_seconds + self._port_seconds)

    def _run_rank(self, program: Program) -> Iterator[_Event]:
        """Yields each event that the rank must sleep on."""
        rank, rounds, now = program.rank, len(self._lengths), self._clocks[program.rank]
        for turn in range(rounds + max(step.lag for step in program.steps)):
            for index, step in enumerate(program.steps):
                round_ = turn - step.lag
                if not 0 <= round_ < rounds:
                    continue
                start = now
                if isinstance(step, (Send, Receive)):
                    now = self._start_transfer(program, index, round_, now)
                elif isinstance(step, (Copy, Reduce)):
                    now += self._work_seconds(rank, step, round_)
                elif isinstance(step, Signal):
                    self._end((rank, index, round_), now + self._machine.host.latency)
                else:
                    take = self._ended.pop if isinstance(step, Finish) else self._ended.__getitem__
                    for event in self._awaited(program, index, round_):
                        if event not in self._ended:
                            yield event
                        now = max(now, take(event))
                if not isinstance(step, (Wait, Finish)):
                    self._core_seconds[rank] += now - start
                if self._record is not None:
                    self._record(Span(rank, index, round_, start, now, on_port=False))
        self._clocks[rank] = now

    def _awaited(self, program: Program, index: int, round_: int) -> list[_Event]:
        step = program.steps[index]
        if not isinstance(step, Wait):
            return [(program.rank, transfer, round_) for transfer in program.transfers[index]]
        return [(peer, self._programs[peer].signals[step.tag], round_) for peer in step.peers]

    def _work_seconds(self, rank: int, step: Copy | Reduce, round_: int) -> float:
        sources = (step.source,) if isinstance(step, Copy) else step.sources
        memory = self._machine.host
        read = self._lengths[round_] * sum(self._message.width(place.buffer) for place in sources)
        return self._message.filled_blocks(rank, step) * (
            read / memory.bandwidth + len(sources) * memory.overhead
        )

    def _start_transfer(self, program: Program, index: int, round_: int, now: float) -> float:
        step = program.transfer(index)
        mine = (program.rank, index, round_)
        if not (blocks := self._message.filled_blocks(program.rank, step)):
            self._end(mine, now)
            return now
        link = self._links[self._pods[program.rank] != self._pods[step.peer]]
        now += link.overhead
        theirs = (step.peer, program.partner[index], round_)
        # Bytes leave only once word of the Receive has reached the sender.
        ready = now + link.latency * isinstance(step, Receive)
        if theirs not in self._half_started:
            self._half_started[mine] = ready
            return now
        if isinstance(step, Send):
            send, receive, buffer = mine, theirs, step.source.buffer
        else:
            send, receive, buffer = theirs, mine, step.target.buffer
        size = blocks * self._lengths[round_] * self._message.width(buffer)
        ready = max(ready, self._half_started.pop(theirs))
        transfer = (send, receive, size / link.bandwidth, link.latency)
        heapq.heappush(self._at_ports, (ready, False, transfer))
        return now

    def _pass_port(self, ready: float, has_left: bool, transfer: _Transfer) -> None:
        send, receive, duration, latency = transfer
        if has_left:
            host = self._hosts[receive[0]]
            self._free_to_receive[host] = max(ready, self._free_to_receive[host]) + duration
            self._end(receive, self._free_to_receive[host] + latency)
            return
        host = self._hosts[send[0]]
        start = max(ready, self._free_to_send[host])
        self._free_to_send[host] = start + duration
        self._port_seconds[host] += duration
        self._end(send, start + duration)
        heapq.heappush(self._at_ports, (start, True, transfer))
        if self._record is not None:
            self._record(Span(*send, start, start + duration, on_port=True))

    def _end(self, event: _Event, time: float) -> None:
        self._ended[event] = time
        self._runnable += self._sleepers.pop(event, ())
