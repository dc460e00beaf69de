"""Collectives between two hosts of two ranks over 1 Gbit/s, beside Gloo and the simulator."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist

from bench import two_hosts
from bench.collectives.cases import MIB, Case, Prepared, assert_agree, prepare
from bench.collectives.clock import time_repeats, time_together
from bench.harness import Result, Settings
from torch_ext.distributed.planner import build, recipe_for
from torch_ext.distributed.planner.cost import GIGABIT, Machine
from torch_ext.distributed.schedule import Collective
from torch_ext.distributed.simulator.timing import predict
from torch_ext.distributed.simulator.traffic import Message, lower_bound
from torch_ext.distributed.topology import Level, Topology
from torch_ext.distributed.verifier import verify

TOPOLOGY = Topology.even(1, 2, two_hosts.RANKS_PER_HOST)
BATCH_SECONDS = 0.05
COLLECTIVES = {
    "reduce-scatter": Collective.REDUCE_SCATTER,
    "all-gather": Collective.ALL_GATHER,
    "all-reduce": Collective.ALL_REDUCE,
}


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
    sizes = sorted({settings.size(size) for size in sizes})
    sizes = [size - size % (4 * TOPOLOGY.size) for size in sizes]
    cases = [Case(collective, size) for collective in COLLECTIVES for size in sizes]
    cases = [case for case in cases if settings.wants(_group(case))]
    if not cases:
        return
    if reason := two_hosts.why_unavailable():
        print(f"hosts: skipped: {reason}")
        return

    measurements = two_hosts.run_on_two_hosts(_measure_all, cases, timeout=600)[0]
    for case, measured in zip(cases, measurements, strict=True):
        message = Message(case.size // 4 // TOPOLOGY.size, 4, 4)
        bound = lower_bound(TOPOLOGY, COLLECTIVES[case.collective], message)[Level.POD]
        predicted = _predict(case, message)
        note = (
            f"link bytes {measured.link_bytes / bound:.3f}x the lower bound "
            f"({measured.payload_bytes / bound:.3f}x without frame headers), "
            f"simulator {predicted * 1e6:.0f} us ({predicted / measured.ours - 1:+.0%})"
        )
        yield Result(_group(case), str(case), measured.ours, {"Gloo": measured.gloo}, note=note)


def _predict(case: Case, message: Message) -> float:
    """What `python -m torch_ext simulate --bandwidth 1` prints."""
    machine = Machine()
    machine = replace(machine, pod=replace(machine.pod, bandwidth=two_hosts.GIGABITS * GIGABIT))
    recipe = recipe_for(TOPOLOGY, COLLECTIVES[case.collective], case.size)
    programs = verify(TOPOLOGY, build(TOPOLOGY, recipe))
    return predict(TOPOLOGY, programs, message, machine).seconds


def _group(case: Case) -> str:
    sizes = ", 1 MiB and up" if case.size >= MIB else ", under 1 MiB"
    return (
        f"two hosts at 1 Gbit/s: {case.collective}{sizes * (case.collective == 'reduce-scatter')}"
    )


def _measure_all(cases: list[Case]) -> list[Measurement]:
    groups = [dist.new_group(backend=backend) for backend in ("torch_ext", "gloo")]
    return [_measure(case, *(prepare(case, group) for group in groups)) for case in cases]


def _measure(case: Case, ours: Prepared, gloo: Prepared) -> Measurement:
    assert_agree(case, ours, gloo)
    times = time_together({"ours": ours.call, "Gloo": gloo.call}, 5 * BATCH_SECONDS)
    repeats = math.ceil(BATCH_SECONDS / times["ours"])
    before = _link_bytes()
    time_repeats(ours.call, repeats)
    return Measurement(*times.values(), *((_link_bytes() - before) / repeats).tolist())


def _link_bytes() -> torch.Tensor:
    """In both directions together."""
    speaks_for_host = dist.get_rank() % two_hosts.RANKS_PER_HOST == 0
    total = torch.tensor(two_hosts.bytes_sent() if speaks_for_host else (0, 0))
    dist.all_reduce(total)
    return total
