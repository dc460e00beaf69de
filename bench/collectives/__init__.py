"""Collectives on one host, beside Gloo and MPI. Sizes are those of a rank's larger tensor."""

from collections.abc import Iterator, Sequence

import torch

from bench.collectives.mpi import time_with_mpi
from bench.collectives.ranks import Case, register_no_op, time_cases, time_training
from bench.harness import Result, Settings, dtype_name
from torch_ext._extension import build_info
from torch_ext.distributed.launch import run_ranks

KIB, MIB = 1 << 10, 1 << 20
COLLECTIVES = ("reduce-scatter", "all-gather", "all-reduce")


def run(settings: Settings) -> Iterator[Result]:
    if "comm" not in build_info.families:
        print("collectives: this build leaves out the comm family")
        return
    for collective in COLLECTIVES:
        yield from _two_ranks(settings, collective)
    yield from _call_overhead(settings)
    yield from _many_ranks(settings)
    yield from _training(settings)


def _case(collective: str, size: int, ranks: int, dtype: torch.dtype = torch.float32) -> Case:
    return collective, size // dtype.itemsize // ranks * ranks, dtype


def _describe(case: Case) -> str:
    size = case[1] * case[2].itemsize
    amount = f"{size / MIB:.3g} MiB" if size >= MIB else f"{size / KIB:.3g} KiB"
    return f"{amount} {dtype_name(case[2])}"


def _time(ranks: int, cases: Sequence[Case], names: Sequence[str]) -> list[dict[str, float]]:
    return run_ranks(ranks, time_cases, cases, names, timeout=600)[0]


def _two_ranks(settings: Settings, collective: str) -> Iterator[Result]:
    gloo, mpi, shared = (
        f"{collective}, 2 ranks, beside {peer}" for peer in ("Gloo", "MPI", "MPI, shared tensors")
    )
    if not any(map(settings.wants, (gloo, mpi, shared))):
        return
    rng = settings.random(collective)
    odd = [int(2 ** rng.uniform(low, high)) for low, high in ((11, 19), (20, 23), (23, 26))]
    sizes = [KIB, MIB, 16 * MIB] if settings.quick else [KIB, 32 * KIB, MIB, 4 * MIB, 16 * MIB]
    sizes = sorted(sizes if settings.quick else [*sizes, 128 * MIB, *odd])
    cases = [_case(collective, size, 2) for size in sizes]
    large = [case for case, size in zip(cases, sizes, strict=True) if size >= MIB]
    cases.append(_case(collective, odd[1], 2, torch.bfloat16))

    times = dict(zip(cases, _time(2, cases, ["ours", "shared", "Gloo"]), strict=True))
    for case, each in times.items() if settings.wants(gloo) else ():
        yield Result(gloo, _describe(case), each["ours"], {"Gloo": each["Gloo"]}, each["copy"])
    if settings.quick or not (settings.wants(mpi) or settings.wants(shared)):
        return
    libraries = time_with_mpi(2, [case[:2] for case in large])
    for group, name in ((mpi, "ours"), (shared, "shared")):
        for index, case in enumerate(large if libraries and settings.wants(group) else ()):
            peers = {library: seconds[index] for library, seconds in libraries.items()}
            yield Result(group, _describe(case), times[case][name], peers, times[case]["copy"])


def _call_overhead(settings: Settings) -> Iterator[Result]:
    group = "1 KiB, 2 ranks, beside a backend that does nothing"
    if settings.quick or not settings.wants(group):
        return
    register_no_op()
    cases = [_case(collective, KIB, 2) for collective in COLLECTIVES]
    for case, times in zip(cases, _time(2, cases, ["ours", "no-op"]), strict=True):
        note = f"{(times['ours'] - times['no-op']) * 1e6:+.2f} us"
        yield Result(group, case[0], times["ours"], {"no-op": times["no-op"]}, None, note, False)


def _many_ranks(settings: Settings) -> Iterator[Result]:
    group = "collectives, 4 and 8 ranks, beside Gloo"
    if not settings.wants(group):
        return
    odd = int(2 ** settings.random(group).uniform(14, 22))
    sizes = [KIB, MIB] if settings.quick else sorted([KIB, MIB, 16 * MIB, odd])
    for ranks in (4, 8):
        cases = [_case(collective, size, ranks) for collective in COLLECTIVES for size in sizes]
        for case, times in zip(cases, _time(ranks, cases, ["ours", "Gloo"]), strict=True):
            name = f"{case[0]}, {ranks} ranks, {_describe(case)}"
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
