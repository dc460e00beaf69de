"""Collectives between two hosts of two ranks over 1 Gbit/s, beside Gloo and the simulator."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist

from bench import two_hosts
from bench.harness import Result, Settings
from torch_ext.distributed.cost import GIGABIT, Machine
from torch_ext.distributed.planner import build, recipe_for
from torch_ext.distributed.schedule import Collective
from torch_ext.distributed.simulator import predict
from torch_ext.distributed.topology import Level, Topology
from torch_ext.distributed.traffic import Message, lower_bound
from torch_ext.distributed.verifier import verify

TOPOLOGY = Topology.even(1, 2, two_hosts.RANKS_PER_HOST)
BATCH_SECONDS = 0.05

# Torch 2.13 renamed these two.
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Case(NamedTuple):
    collective: Collective
    count: int
    """Elements of float32 in each rank's block."""

    @property
    def size(self) -> int:
        return 4 * self.count * TOPOLOGY.size

    @property
    def group(self) -> str:
        name = self.collective.name.lower().replace("_", "-")
        if self.collective is Collective.REDUCE_SCATTER:
            name += ", 1 MiB and up" if self.size >= 1 << 20 else ", under 1 MiB"
        return f"two hosts at 1 Gbit/s: {name}"


class Measurement(NamedTuple):
    ours: float
    gloo: float
    link_bytes: float
    payload_bytes: float


def run(settings: Settings) -> Iterator[Result]:
    rng = settings.random("hosts")
    sizes = [1 << 10, 1 << 20]
    if not settings.quick:
        sizes += [16 << 10, 128 << 10, 16 << 20]
        sizes += [rng.randrange(200 << 10, 1 << 20), rng.randrange(1 << 20, 8 << 20)]
    cases = [Case(c, size // 4 // TOPOLOGY.size) for c in Collective for size in sorted(sizes)]
    cases = [case for case in cases if settings.wants(case.group)]
    if not cases:
        return
    if reason := two_hosts.why_unavailable():
        print(f"hosts: skipped: {reason}")
        return

    measurements = two_hosts.run_on_two_hosts(_measure_all, cases, timeout=600)[0]
    for case, measured in zip(cases, measurements, strict=True):
        message = Message(case.count, 4, 4)
        bound = lower_bound(TOPOLOGY, case.collective, message)[Level.POD]
        predicted = _predict(case, message)
        note = (
            f"link bytes {measured.link_bytes / bound:.3f}x the lower bound "
            f"({measured.payload_bytes / bound:.3f}x without frame headers), "
            f"simulator {predicted * 1e6:.0f} us ({predicted / measured.ours - 1:+.0%})"
        )
        name = f"float32, {case.size / 1024:.0f} KiB"
        yield Result(case.group, name, measured.ours, {"Gloo": measured.gloo}, note=note)


def _predict(case: Case, message: Message) -> float:
    """What `python -m torch_ext simulate --bandwidth 1` prints."""
    machine = Machine()
    machine = replace(machine, pod=replace(machine.pod, bandwidth=two_hosts.GIGABITS * GIGABIT))
    programs = verify(TOPOLOGY, build(TOPOLOGY, recipe_for(TOPOLOGY, case.collective, case.size)))
    return predict(TOPOLOGY, programs, message, machine).seconds


def _measure_all(cases: list[Case]) -> list[Measurement]:
    gloo = dist.new_group(backend="gloo")
    return [_measure(case, gloo) for case in cases]


def _measure(case: Case, gloo: dist.ProcessGroup) -> Measurement:
    calls = [_prepare(case, group) for group in (None, gloo)]
    assert torch.equal(*(call() for call in calls)), case
    repeats = [max(1, round(BATCH_SECONDS / _time(call, 2))) for call in calls]
    batches = [list(map(_time, calls, repeats)) for _ in range(5)]
    ours, theirs = map(statistics.median, zip(*batches, strict=True))

    before = _link_bytes()
    _time(calls[0], repeats[0])
    return Measurement(ours, theirs, *((_link_bytes() - before) / repeats[0]).tolist())


def _prepare(case: Case, group: dist.ProcessGroup | None) -> Callable[[], torch.Tensor]:
    # Small whole numbers sum exactly in any order, so the two backends must agree.
    generator = torch.Generator().manual_seed(dist.get_rank())
    whole = torch.randint(-9, 10, (case.count * TOPOLOGY.size,), generator=generator).float()
    block = whole[: case.count].clone()

    def call() -> torch.Tensor:
        if case.collective is Collective.REDUCE_SCATTER:
            reduce_scatter(block, whole, group=group)
            return block
        if case.collective is Collective.ALL_GATHER:
            all_gather(whole, block, group=group)
        else:
            dist.all_reduce(whole, group=group)
        return whole

    return call


def _time(call: Callable[[], object], repeats: int) -> float:
    """The slowest rank's seconds per call."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def _link_bytes() -> torch.Tensor:
    """In both directions together."""
    speaks_for_host = dist.get_rank() % two_hosts.RANKS_PER_HOST == 0
    total = torch.tensor(two_hosts.bytes_sent() if speaks_for_host else (0, 0))
    dist.all_reduce(total)
    return total
