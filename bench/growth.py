"""Checks that each op's time and peak memory grow in proportion to its input."""

import ctypes
import random
import re
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch_ext
from bench.harness import Call, Result, Settings
from bench.jobs import PUBLIC_OPS, SCAN_DTYPES, draw_job
from bench.scan_cases import backward_of

# Per element, the larger input may take this many times what the smaller does. Caches and page
# faults move a time by less; quadratic growth would show as _GROWTH.
_GROWTH, _MOST_TIME, _MOST_MEMORY = 8, 4, 1.25


def run(settings: Settings) -> Iterator[Result]:
    group = "growth, against linear"
    if not settings.wants(group):
        return
    rng, elements = settings.random(group), 2**20 if settings.quick else 2**22
    for name in PUBLIC_OPS:
        for backward in (False, True) if name in SCAN_DTYPES else (False,):
            seed = rng.getrandbits(32)
            _, small_seconds, small_bytes = _measure(seed, name, backward, elements)
            label, seconds, peak = _measure(seed, name, backward, _GROWTH * elements)
            note = f"peak memory {small_bytes:.1f}, then {peak:.1f} bytes an element"
            if peak > _MOST_MEMORY * small_bytes + 1 or seconds > _MOST_TIME * small_seconds:
                note += "; NOT LINEAR"
            size = _GROWTH * elements
            peers = {f"{_GROWTH} smaller calls": small_seconds * size}
            yield Result(group, label, seconds * size, peers, note=note, rival=False)


def _measure(seed: int, name: str, backward: bool, elements: int) -> tuple[str, float, float]:
    """The label, then seconds and bytes per element. One seed gives one kind of job at any size."""
    job = draw_job(random.Random(seed), name, elements, floating=backward)
    function = job.call_in(torch_ext)
    call = backward_of(function, *job.tensors) if backward else partial(function, *job.tensors)
    peak, seconds = peak_bytes(call), min(timeit.repeat(call, number=1, repeat=2))
    return f"{name}{' backward' * backward} {job.label}", seconds / job.size, peak / job.size


def peak_bytes(call: Call) -> int:
    """Resident memory, so that it counts what does not come from torch's allocator too."""

    def highest() -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the highest to the present.
    before = highest()
    call()
    return highest() - before
