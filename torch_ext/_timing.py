"""Times calls side by side, for `python -m torch_ext` and the benchmarks."""

import statistics
import time
from collections.abc import Callable, Mapping


def time_interleaved(
    calls: Mapping[str, Callable[[], object]],
    seconds: float = 0.05,
    synchronize: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Returns each call's median time. They take turns, for about `seconds` each in all."""

    def measure(call: Callable[[], object], repeats: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize()
        return (time.perf_counter() - start) / repeats

    for call in calls.values():
        call()
    once = {name: measure(call, 1) for name, call in calls.items()}
    rounds = 3 if max(once.values()) > seconds else 7
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(measure(call, max(int(seconds / rounds / once[name]), 1)))
    return {name: statistics.median(values) for name, values in times.items()}
