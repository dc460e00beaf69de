"""Random calls of every op through every interface, from one element to ten million."""

import contextlib
import dataclasses
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_ext
from bench import gcd, scan_cases
from bench.harness import Call, Result, Settings, dtype_name, race
from bench.scans import SUM_DTYPES
from torch_ext._extension import _C
from torch_ext._timing import time_interleaved

INTERFACES = ("torch_ext", "torch.ops", "out=", "vmap", "compiled", "override", "backward")
SCAN_DTYPES = {
    "cumsum": SUM_DTYPES,
    "cumprod": SUM_DTYPES[:5],
    "logcumsumexp": scan_cases.FLOATS,
    "cummax": SUM_DTYPES[:6],
    "cummin": SUM_DTYPES[:6],
}
SMALL = 4096


def run(settings: Settings) -> Iterator[Result]:
    most_threads = torch.get_num_threads()
    for interface in INTERFACES:
        group = f"sweep: {interface}"
        if not settings.wants(group) or (settings.quick and interface == "compiled"):
            continue
        rng = settings.random(group)
        for _ in range(8 if settings.quick else 15 if interface == "compiled" else 40):
            torch.set_num_threads(rng.choice([1, most_threads]))
            try:
                yield draw(rng, group, interface)
            finally:
                torch.set_num_threads(most_threads)
    if _C.instruction_set() == "avx512":
        yield from again_with("avx2", settings)


def again_with(capability: str, settings: Settings) -> Iterator[Result]:
    """A process keeps the instruction set that it starts with."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--seed", str(settings.seed), "--only", settings.only, "--output", folder]
        subprocess.run(
            [sys.executable, "-m", "bench", "sweep", *options, *["--quick"] * settings.quick],
            env={**os.environ, "ATEN_CPU_CAPABILITY": capability},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        for fields in json.loads(Path(folder, "results.json").read_bytes())["results"]:
            yield Result(**{**fields, "group": f"{fields['group']}, {capability}"})


def draw(rng: random.Random, group: str, interface: str) -> Result:
    elements = round(SMALL ** rng.random() if rng.random() < 0.2 else SMALL * 2500 ** rng.random())
    names = [*SCAN_DTYPES, "cumsum", *(() if interface == "backward" else ("gcd", "lcm"))]
    name = rng.choice([n for n in names if interface != "out=" or n not in ("cummax", "cummin")])
    if name in SCAN_DTYPES:
        dtype = rng.choice(scan_cases.FLOATS if interface == "backward" else SCAN_DTYPES[name])
        case = scan_cases.draw_case(
            rng, rng.choice([*scan_cases.LAYOUTS, "strided"]), dtype, elements
        )
        tensors, label = [case.x], str(case)
        rest: tuple[int, ...] = (case.dim - case.x.dim(),)
        scan_cases.check(name, getattr(torch_ext, name)(case.x, case.dim), case.x, case.dim)
    else:
        values = rng.choice(gcd.GCD_VALUES if name == "gcd" else gcd.LCM_VALUES)
        layout = rng.choice(["contiguous", *gcd.STRIDED[:5]])
        tensors, rest = gcd.draw_operands(rng, values, layout, elements), ()
        label = f"{dtype_name(values[0])} of {values[1]} and {values[2]} bits, {layout}"
        assert torch.equal(getattr(torch_ext, name)(*tensors), getattr(torch, name)(*tensors).abs())

    size = torch.broadcast_shapes(*(x.shape for x in tensors)).numel()
    label = f"{name} {label}, {size} elements, {torch.get_num_threads()} threads"
    if interface == "override":
        result = race_override(group, label, lambda: getattr(torch, name)(*tensors, *rest))
    else:
        ours = getattr(torch.ops.torch_ext if interface == "torch.ops" else torch_ext, name)
        calls = [through(interface, f, tensors, rest) for f in (ours, getattr(torch, name))]
        peers = {"torch": calls[1]}
        if interface == "torch_ext" and rest:
            peers |= scan_cases.numpy_peer(name, tensors[0], rest[0])
        result = race(group, label, calls[0], peers)
    if size >= SMALL:
        return result
    return dataclasses.replace(result, group=f"sweep: under {SMALL} elements", rival=False)


def through(
    interface: str, function: Callable[..., Any], tensors: list[Tensor], rest: tuple[int, ...]
) -> Call:
    def call(*tensors: Tensor) -> Any:
        return function(*tensors, *rest)

    match interface:
        case "out=":
            return partial(function, *tensors, *rest, out=call(*tensors))
        case "vmap":
            return partial(torch.vmap(call), *(x.unsqueeze(0) for x in tensors))
        case "compiled":
            return scan_cases.compiled(call, *tensors)
        case "backward":
            return scan_cases.backward_of(call, *tensors)
    return partial(function, *tensors, *rest)


def race_override(group: str, label: str, call: Call) -> Result:
    """Entering the override is not part of a call, so the two take longer turns."""
    seconds = []
    for context in (torch_ext.override(), contextlib.nullcontext()):
        with context:
            seconds.append(time_interleaved({"call": call})["call"])
    return Result(group, label, seconds[0], {"torch": seconds[1]})
