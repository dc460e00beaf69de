"""Times calls that all ranks make together."""

import statistics
import time
from collections.abc import Mapping

import torch
import torch.distributed as dist

from bench.harness import Call


def time_together(calls: Mapping[str, Call], seconds: float = 0.06) -> dict[str, float]:
    """Each call's median time on the slowest rank. They take turns, for about `seconds` each."""
    once = {name: min(time_repeats(call, 1) for _ in range(2)) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(7):
        for name, call in calls.items():
            if turn < 3 or once[name] < seconds:
                times[name].append(time_repeats(call, max(int(seconds / 7 / once[name]), 1)))
    return {name: statistics.median(values) for name, values in times.items()}


def time_repeats(call: Call, repeats: int) -> float:
    """The slowest rank's seconds per call."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()
