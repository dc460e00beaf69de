"""Runs any schedule in the backend's own executor, with the ranks as threads of this process."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch

from torch_ext._extension import _C, require
from torch_ext.distributed.schedule import Choice, Collective, Schedule
from torch_ext.distributed.topology import Topology


def run_on_threads(
    topology: Topology,
    schedules: Sequence[Schedule],
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    counts: Sequence[int],
    timeout: float = 5,
) -> None:
    """Runs one collective, with SUM, on each rank's flat input and output.

    Block b has `counts[b]` elements, and a tensor that holds every block holds them in order. A
    schedule that reaches out of bounds raises ValueError, and one that stalls DistBackendError.
    """
    require("comm", "run_on_threads")
    if {len(schedules), len(inputs), len(outputs), len(counts)} != {topology.size}:
        raise ValueError(f"run_on_threads: needs {topology.size} of everything, one for each rank")
    layouts = {(s.collective, s.stage_slots, s.partial_slots, s.depth, s.shared) for s in schedules}
    if len(layouts) > 1 or len({schedule.chunk_bytes for schedule in schedules}) > 1:
        raise ValueError("run_on_threads: the ranks' schedules may differ only in their steps")
    collective, shared = schedules[0].collective, schedules[0].shared
    group = _C.comm.ThreadGroup(topology.hosts, [[(shared, Choice(0, s))] for s in schedules])
    in_place = collective is Collective.ALL_REDUCE

    def run(rank: int) -> None:
        source, target = inputs[rank], outputs[rank]
        if shared:
            source = group.empty(rank, source.numel(), source).copy_(source)
        elif in_place:
            source = source.clone()
        limit = timedelta(seconds=timeout)
        group.run(rank, collective, source if in_place else target, source, counts, limit)
        if in_place:
            target.copy_(source)

    with ThreadPoolExecutor(topology.size) as pool:
        list(pool.map(run, range(topology.size)))
