"""A real two-process reduce-scatter, checked and timed beside Gloo, for `python -m torch_ext`."""

import statistics
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

from torch_ext._compat.collectives import reduce_scatter_single
from torch_ext.distributed.launch import run_ranks

_RANKS = 2
# The bytes of each rank's input, and how many of our calls make one timing.
_CASES = ((1 << 10, 200), (1 << 20, 20), (16 << 20, 2))


@dataclass(frozen=True)
class Timing:
    input_bytes: int
    correct: bool
    seconds: float
    gloo_seconds: float


def check_reduce_scatter() -> list[Timing]:
    """Sums float32 over two forked ranks, at three sizes. It takes about a second."""
    # A topology declared for a real job does not describe this one.
    results = run_ranks(_RANKS, _measure, timeout=20, environment={"TORCH_EXT_TOPOLOGY": ""})
    return [
        Timing(
            first.input_bytes,
            first.correct and second.correct,
            max(first.seconds, second.seconds),
            max(first.gloo_seconds, second.gloo_seconds),
        )
        for first, second in zip(*results, strict=True)
    ]


def _measure() -> list[Timing]:
    gloo = dist.new_group(backend="gloo")
    rank = dist.get_rank()
    timings = []
    for input_bytes, calls in _CASES:
        generator = torch.Generator().manual_seed(input_bytes)
        inputs = torch.rand(_RANKS, input_bytes // 4, generator=generator)
        own = inputs[rank]
        expected = inputs.double().sum(0).float().chunk(_RANKS)[rank]
        output = torch.zeros_like(expected)
        reduce_scatter_single(output, own)
        correct = torch.equal(output, expected)

        samples: tuple[list[float], list[float]] = ([], [])
        for _ in range(5):
            for group, repeats, seconds in zip((None, gloo), (calls, 2), samples, strict=True):
                dist.barrier()
                start = time.perf_counter()
                for _ in range(repeats):
                    reduce_scatter_single(output, own, group=group)
                seconds.append((time.perf_counter() - start) / repeats)
        timings.append(Timing(input_bytes, correct, *map(statistics.median, samples)))
    return timings
