"""Collectives on one host, beside Gloo and MPI. Sizes are those of a rank's larger tensor."""

from collections.abc import Iterator

import torch

from bench.collectives import sweep
from bench.collectives.cases import EXCHANGES, KIB, MIB, Case
from bench.collectives.deepspeed import time_with_deepspeed
from bench.collectives.mpi import time_with_mpi
from bench.collectives.ranks import register_no_op, time_many_groups, time_on_ranks, time_training
from bench.harness import Result, Settings
from torch_ext._extension import build_info
from torch_ext.distributed.launch import run_ranks

COLLECTIVES = ("reduce-scatter", "all-gather", "all-reduce")


def run(settings: Settings) -> Iterator[Result]:
    if "comm" not in build_info.families:
        print("collectives: this build leaves out the comm family")
        return
    for part in (
        _beside_gloo,
        _beside_mpi,
        _beside_deepspeed,
        _call_overhead,
        _many_ranks,
        _many_groups,
        _training,
        sweep.run,
    ):
        with settings.case(f"the rest of {part.__module__}.{part.__name__}"):
            yield from part(settings)


def _cases(settings: Settings) -> Iterator[Case]:
    for collective in (*COLLECTIVES, *EXCHANGES):
        rng = settings.random(collective)
        odd = [int(2 ** rng.uniform(low, high)) for low, high in ((11, 19), (20, 23), (23, 26))]
        sizes = [KIB, MIB, 16 * MIB]
        if not settings.quick and collective in EXCHANGES:
            sizes += [64 * KIB, *odd[:2]]
        elif not settings.quick:
            sizes += [32 * KIB, 4 * MIB, 128 * MIB, *odd]
        yield from (Case(collective, size) for size in sorted(set(map(settings.size, sizes))))
        if collective in COLLECTIVES:
            yield Case(collective, settings.size(odd[1]), torch.bfloat16)


def _beside_gloo(settings: Settings) -> Iterator[Result]:
    groups = {case: f"{case.collective}, 2 ranks, beside Gloo" for case in _cases(settings)}
    cases = [case for case in groups if settings.wants(groups[case])]
    for case, times in zip(cases, time_on_ranks(2, cases, ["ours", "Gloo"]), strict=True):
        yield Result(groups[case], str(case), times["ours"], {"Gloo": times["Gloo"]}, times["copy"])


def _beside_mpi(settings: Settings) -> Iterator[Result]:
    rows = [
        (group, case, name)
        for name, suffix in (("ours", ""), ("shared", ", shared tensors"))
        for case in _cases(settings)
        if case.size >= (MIB if case.collective in COLLECTIVES else 64 * KIB)
        if case.dtype is torch.float32 and (name == "ours" or case.collective in COLLECTIVES)
        if settings.wants(group := f"{case.collective}, 2 ranks, beside MPI{suffix}")
    ]
    cases = list(dict.fromkeys(case for _, case, _ in rows))
    libraries = time_with_mpi(2, cases) if cases and not settings.quick else {}
    for group, case, name in rows if libraries else ():
        # Each library ran beside a timing of ours of its own. The closest race counts.
        races = {library: times[cases.index(case)] for library, times in libraries.items()}
        best = min(races, key=lambda library: races[library]["MPI"] / races[library][name])
        yield Result(group, str(case), races[best][name], {best: races[best]["MPI"]})


def _beside_deepspeed(settings: Settings) -> Iterator[Result]:
    group = "torch_ext.distributed.all_reduce, 2 ranks, beside DeepSpeed"
    if settings.quick or not settings.wants(group):
        return
    odd = int(2 ** settings.random(group).uniform(12, 24)) // 64 * 64
    sizes = sorted([2 * KIB, 16 * KIB, 128 * KIB, MIB, 8 * MIB, 64 * MIB, odd])
    dtypes = (torch.float32, torch.bfloat16)
    cases = [Case("all-reduce", settings.size(size), dtype) for dtype in dtypes for size in sizes]
    for case, times in zip(cases, time_with_deepspeed(cases), strict=True):
        ours = times.pop("ours")
        if times:
            yield Result(group, str(case), ours, times)
        else:
            print(f"torch_ext.distributed.all_reduce of {case}: {ours * 1e6:.2f} us")


def _many_groups(settings: Settings) -> Iterator[Result]:
    group = "creating and destroying groups, 2 ranks, beside Gloo"
    if settings.wants(group):
        count = 10 if settings.quick or settings.tiny else 200
        times = run_ranks(2, time_many_groups, count, timeout=600)[0]
        yield Result(group, f"{count} groups", times["ours"], {"Gloo": times["Gloo"]})


def _call_overhead(settings: Settings) -> Iterator[Result]:
    group = "1 KiB, 2 ranks, beside a backend that does nothing"
    if settings.quick or not settings.wants(group):
        return
    register_no_op()
    cases = [Case(collective, KIB) for collective in COLLECTIVES]
    for case, times in zip(cases, time_on_ranks(2, cases, ["ours", "no-op"]), strict=True):
        note = f"{(times['ours'] - times['no-op']) * 1e6:+.2f} us"
        peers = {"no-op": times["no-op"]}
        yield Result(group, case.collective, times["ours"], peers, note=note, rival=False)


def _many_ranks(settings: Settings) -> Iterator[Result]:
    group = "collectives, 4 and 8 ranks, beside Gloo"
    if not settings.wants(group):
        return
    odd = int(2 ** settings.random(group).uniform(14, 22))
    sizes = [KIB, MIB] if settings.quick else sorted([KIB, MIB, 16 * MIB, odd])
    for ranks in (4, 8):
        cases = [Case(collective, size) for collective in COLLECTIVES for size in sizes]
        for case, times in zip(cases, time_on_ranks(ranks, cases, ["ours", "Gloo"]), strict=True):
            name = f"{case.collective}, {ranks} ranks, {case}"
            yield Result(group, name, times["ours"], {"Gloo": times["Gloo"]}, times["copy"])


def _training(settings: Settings) -> Iterator[Result]:
    group = "FSDP2 example, a step on 2 ranks"
    if not settings.wants(group):
        return
    for batch in (1,) if settings.quick else (1, 8):
        seconds = 0.5 if settings.quick else 2
        times = run_ranks(2, time_training, ["--batch", str(batch)], seconds, timeout=600)[0]
        # Communication is whatever torch's fake backend, which only copies locally, saves.
        ours, gloo = (max(0, 1 - times["fake"] / times[name]) for name in ("ours", "Gloo"))
        note = f"communication is {ours:.0%} of it, and {gloo:.0%} with Gloo"
        yield Result(group, f"batch {batch}", times["ours"], {"Gloo": times["Gloo"]}, note=note)
