"""`python -m torch_ext simulate`: proves a topology's schedules and predicts their time."""

from __future__ import annotations

import argparse
import contextlib
import gc
import math
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TextIO

from torch_ext.distributed.algorithms import ALGORITHMS
from torch_ext.distributed.planner import Recipe, build, recipe_for
from torch_ext.distributed.planner.cost import GIGABIT, Machine
from torch_ext.distributed.rank_table import read_topology
from torch_ext.distributed.schedule import Collective
from torch_ext.distributed.simulator.timeline import timeline
from torch_ext.distributed.simulator.timing import predict
from torch_ext.distributed.simulator.traffic import Message, lower_bound, traffic
from torch_ext.distributed.topology import Level, Topology
from torch_ext.distributed.verifier import ScheduleFault, verify

PROVED, FAULTY, BAD_INPUT = range(3)

_ELEMENT_BYTES = {
    "bool": 1,
    **{f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float8_{kind}": 1 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    **{"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex64": 8, "complex128": 16},
}
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64", "long": "int64"}
_OPS = ("sum", "avg", "premul_sum", "product", "min", "max", "band", "bor", "bxor")
_COLLECTIVES = {collective.name.lower(): collective for collective in Collective}
_COLLECTIVES |= dict.fromkeys(("gather", "scatter"), Collective.ALL_TO_ALL)
_MAX_COUNT = 1 << 48
_LINK_NAMES = ("within hosts", "between hosts", "between pods")


def main(argv: Sequence[str]) -> int:
    try:
        options = _parser().parse_args(argv)
    except SystemExit as stop:
        return BAD_INPUT if stop.code else 0
    # The proof builds millions of objects without a cycle, which the collector would only rescan.
    collects = gc.isenabled()
    gc.disable()
    try:
        return _simulate(options)
    except (ValueError, OSError) as error:
        print(f"simulate: {error}", file=sys.stderr)
        return BAD_INPUT
    finally:
        if collects:
            gc.enable()


def _parser() -> argparse.ArgumentParser:
    def name(text: str) -> str:
        return text.strip().lower().replace("-", "_")

    def dtype(text: str) -> str:
        plain = name(text).removeprefix("torch.")
        return _DTYPE_ALIASES.get(plain, plain)

    parser = argparse.ArgumentParser(
        prog="python -m torch_ext simulate",
        description="Prove the schedules of a topology, and predict their bytes and time.",
        epilog="Exit status: 0 proved, 1 faulty schedule, 2 bad input.",
    )
    add = parser.add_argument
    add("--topology", required=True, help="PODSxHOSTSxRANKS, or the path of a rank table")
    add("--count", required=True, type=int, help="elements per rank, in one block of the tensor")
    add("--dtype", default="float32", type=dtype, choices=_ELEMENT_BYTES, metavar="DTYPE")
    add("--op", default="sum", type=name, choices=_OPS)
    add("--collective", default="reduce_scatter", type=name, choices=_COLLECTIVES)
    add("--algorithm", metavar="NAME", help=f"only {' or '.join(ALGORITHMS)}, or HOST,POD,CLUSTER")
    add("--trace", metavar="FILE", help="write the chosen algorithm's timeline, for Perfetto")
    twice = "between hosts and, if given twice, between pods"
    add("--bandwidth", nargs="+", type=float, metavar="GBITS", help=f"of a host's port, {twice}")
    add("--latency", nargs="+", type=float, metavar="MICROSECONDS", help=f"one way, {twice}")
    return parser


def _simulate(options: argparse.Namespace) -> int:
    topology = read_topology(options.topology)
    collective, message = _COLLECTIVES[options.collective], _message(options)
    machine = _machine(options.bandwidth, options.latency)
    size = topology.size * message.count * message.element_bytes
    chosen = recipe_for(topology, collective, size, options.algorithm)
    others = (
        [] if options.algorithm else [recipe_for(topology, collective, size, a) for a in ALGORITHMS]
    )
    recipes = {recipe.name(topology): recipe for recipe in (*others, chosen)}

    rows = [["algorithm", "steps", "rounds", *_LINK_NAMES, "predicted"]]
    bounds = lower_bound(topology, collective, message)
    with open(options.trace, "w") if options.trace else contextlib.nullcontext() as trace:
        for name, recipe in recipes.items():
            try:
                row = _row(topology, recipe, message, machine, trace if recipe is chosen else None)
            except ScheduleFault as fault:
                print(f"FAULTY: {name}: {fault}")
                return FAULTY
            rows.append([name + " *" * (recipe is chosen), *row])
    rows.append(["lower bound", "", "", *(_format_bytes(bound) for bound in bounds), ""])

    op = f" {options.op}" if collective.reduces else ""
    print(f"{options.collective}{op} of {message.count} {options.dtype} per rank", end="; ")
    print(f"ranks: {topology.size}, hosts: {len(topology.hosts)}, pods: {len(topology.pods)}\n")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        print("  ".join([first.ljust(widths[0]), *cells]).rstrip())
    print("\n* is what the backend runs" + (" when forced." if options.algorithm else "."))
    for level, present in ((Level.POD, topology.hosts), (Level.CLUSTER, topology.pods)):
        if len(present) > 1:
            link = machine.link(level)
            speed = f"{link.bandwidth / GIGABIT:g} Gbit/s and {link.latency * 1e6:g} us"
            print(f"Simulated with {speed} {_LINK_NAMES[level]}.")
    result = "every result in the fixed order" if collective.reduces else "every block in its place"
    print(f"Proved: no deadlock, no race, no bad access, and {result}.")
    return PROVED


def _message(options: argparse.Namespace) -> Message:
    dtype, op = options.dtype, options.op
    if not 0 <= options.count <= _MAX_COUNT:
        raise ValueError(f"--count must be from 0 to 2^48, not {options.count}")
    is_float, is_complex = "float" in dtype, "complex" in dtype
    undefined = {"band", "bor", "bxor"} if is_float or is_complex else {"premul_sum"}
    undefined |= {"avg"} if dtype == "bool" else set()
    undefined |= {"product", "min", "max"} if is_complex else set()
    if op in undefined:
        raise ValueError(f"--op {op} is not defined for {dtype}")
    size = _ELEMENT_BYTES[dtype]
    root = {"scatter": {"sender": 0}, "gather": {"receiver": 0}}.get(options.collective, {})
    return Message(options.count, size, max(size, 4) if is_float else size, **root)


def _machine(gigabits: list[float] | None, microseconds: list[float] | None) -> Machine:
    machine = Machine()
    for field, values, unit in (("bandwidth", gigabits, GIGABIT), ("latency", microseconds, 1e-6)):
        if values is None:
            continue
        if len(values) > 2 or not all(1e-6 <= value <= 1e9 for value in values):
            raise ValueError(f"--{field} takes one or two numbers from 1e-6 to 1e9")
        pod = replace(machine.pod, **{field: values[0] * unit})
        cluster = replace(machine.cluster, **{field: values[-1] * unit})
        machine = replace(machine, pod=pod, cluster=cluster)
    return machine


def _row(
    topology: Topology, recipe: Recipe, message: Message, machine: Machine, trace: TextIO | None
) -> list[str]:
    progress = _Progress(recipe.name(topology))

    def ranks() -> Iterator[int]:
        for rank in range(topology.size):
            progress.show("building", rank / topology.size)
            yield rank

    schedules = build(topology, recipe, ranks())
    programs = verify(topology, schedules, lambda fraction: progress.show("proving", fraction))
    progress.show("timing", None)
    with timeline(trace, topology, programs) if trace else contextlib.nullcontext() as record:
        prediction = predict(topology, programs, message, machine, record)
    if trace and prediction.simulated_rounds < prediction.rounds:
        shown = f"{prediction.simulated_rounds} of {prediction.rounds} rounds"
        print(f"The timeline shows {shown}; the rest repeat them.", file=sys.stderr)

    bounds = lower_bound(topology, recipe.collective, message)
    moved = [
        f"{_format_bytes(size)} ({size / bound:.2f}x)" if bound else _format_bytes(size)
        for size, bound in zip(traffic(topology, schedules, message), bounds, strict=True)
    ]
    steps = max(len(schedule.steps) for schedule in schedules)
    return [str(steps), str(prediction.rounds), *moved, _format_seconds(prediction.seconds)]


class _Progress:
    """Says what is going on about once a second, and so nothing at all in a quick run."""

    def __init__(self, algorithm: str) -> None:
        self._algorithm = algorithm
        self._shown = time.monotonic()

    def show(self, activity: str, fraction: float | None) -> None:
        if time.monotonic() - self._shown >= 1:
            self._shown = time.monotonic()
            share = "" if fraction is None else f" {fraction:.0%}"
            print(f"{self._algorithm}: {activity}{share}", file=sys.stderr, flush=True)


def _format_bytes(size: int) -> str:
    power = min(6, int(math.log2(size)) // 10) if size else 0
    return f"{size / 1024**power:.1f} {' KMGTPE'[power]}iB" if power else f"{size} B"


def _format_seconds(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.2f} {unit}"
