"""Times calls that all ranks make together. MPI's ranks use it too, so it needs no torch."""

import statistics
import time
from collections.abc import Callable, Mapping


def time_together(
    calls: Mapping[str, Callable[[], object]],
    longest: Callable[[float], float],
    seconds: float = 0.06,
) -> dict[str, float]:
    """Each call's median time on the slowest rank. They take turns, for about `seconds` each.

    `longest` returns the greatest of the ranks' values, and so is a barrier too.
    """

    def measure(call: Callable[[], object], repeats: int) -> float:
        longest(0)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return longest(time.perf_counter() - start) / repeats

    once = {name: min(measure(call, 1), measure(call, 1)) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(7):
        for name, call in calls.items():
            if turn < 3 or once[name] < seconds:
                times[name].append(measure(call, max(int(seconds / 7 / once[name]), 1)))
    return {name: statistics.median(values) for name, values in times.items()}
