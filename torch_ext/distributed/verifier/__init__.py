"""Proves a collective's schedules right, for every message size and every timing of the ranks.

1. wiring.py pairs each Wait with its Signals, and each Send with its Receive.
2. ordering.py shows that no number of rounds can deadlock, and which steps must precede which.
3. replay.py runs one round on symbols. Every access must be in bounds and ordered after the
   accesses that it conflicts with, so no other timing gives other values. Each result must be the
   promised tree (tree.py).
4. Rounds share only staging memory, so it remains to show that each slot's last use in one round
   precedes its first write `depth` rounds later.
"""

from collections.abc import Callable, Sequence

from torch_ext.distributed.schedule import Schedule
from torch_ext.distributed.topology import Topology
from torch_ext.distributed.verifier.ordering import Precedence, check_no_deadlock, one_round
from torch_ext.distributed.verifier.replay import Replay
from torch_ext.distributed.verifier.wiring import Program, ScheduleFault, wire

__all__ = ["Program", "ScheduleFault", "verify"]


def verify(
    topology: Topology,
    schedules: Sequence[Schedule],
    progress: Callable[[float], None] = lambda fraction: None,
) -> list[Program]:
    """Raises ScheduleFault unless `schedules[rank]` are right together, and returns them paired."""
    programs = wire(topology, schedules)
    progress(0.15)
    check_no_deadlock(programs)
    replay = Replay(topology, programs, Precedence(topology, programs, rounds=1))
    total = sum(len(program.steps) for program in programs)
    for done, (rank, time) in enumerate(one_round(programs)):
        replay.run(rank, time)
        if done % 256 == 0:
            progress(0.2 + 0.7 * done / total)
    replay.check_outputs()
    replay.check_reuse(Precedence(topology, programs, rounds=schedules[0].depth + 1))
    return programs
