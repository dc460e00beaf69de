"""Random calls of every op through every interface, from one element to ten million."""

import contextlib
import dataclasses
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_ext
from bench.harness import Call, Result, Settings, race
from bench.jobs import PUBLIC_OPS, SCAN_DTYPES, Function, Job, draw_job
from bench.scan_cases import backward_of, compiled, numpy_peer, widened
from torch_ext._extension import _C
from torch_ext._idioms import values_of
from torch_ext._timing import time_interleaved

# How many calls each interface gets. "compiled" is torch_ext's functions under Inductor, and
# "backend" is torch's under backend="torch_ext". The override comes last: once it has been on,
# torch's own calls pass a switch.
CALLS = {
    "torch_ext": 45,
    "torch.ops": 36,
    "out=": 25,
    "vmap": 36,
    "compiled": 9,
    "backend": 6,
    "override": 28,
}
COMPILING = ("compiled", "backend")
SMALL = 4096


def run(settings: Settings) -> Iterator[Result]:
    most_threads = torch.get_num_threads()
    try:
        for interface in CALLS:
            for backward in (False, True):
                group = f"sweep: {interface}{', backward' * backward}"
                if settings.wants(group) and not (settings.quick and interface in COMPILING):
                    rng = settings.random(group)
                    for name in _draw_names(rng, interface, backward, settings.quick):
                        torch.set_num_threads(rng.choice([1, most_threads]))
                        job = _draw(rng, interface, backward, name, settings.tiny)
                        with settings.case(f"{group}: {_label(job)}"):
                            yield _measure(group, interface, backward, job)
    finally:
        torch.set_num_threads(most_threads)
    if _C.instruction_set() == "avx512" and not settings.tiny:
        yield from again_with("avx2", settings)


def again_with(capability: str, settings: Settings) -> Iterator[Result]:
    """A process keeps the instruction set that it starts with."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--seed", str(settings.seed), "--only", settings.only, "--output", folder]
        options += ["--threads", str(torch.get_num_threads()), *["--quick"] * settings.quick]
        subprocess.run(
            [sys.executable, "-m", "bench", "sweep", *options],
            env={**os.environ, "ATEN_CPU_CAPABILITY": capability},
            stdout=sys.stderr,  # Its progress.
        )
        record = json.loads(Path(folder, "results.json").read_bytes())
        settings.failures.extend(f"{capability}, {failure}" for failure in record["failures"])
        for fields in record["results"]:
            yield Result(**{**fields, "group": f"{fields['group']}, {capability}"})


def _draw_names(rng: random.Random, interface: str, backward: bool, quick: bool) -> list[str]:
    """The ops that have this interface take turns."""
    names = [
        name
        for name, op in PUBLIC_OPS.items()
        if (name in SCAN_DTYPES or not backward)
        and (interface != "out=" or (hasattr(op.ours.overloadpacket, "out") and not backward))
        and (interface != "override" or op.in_torch)
        and (interface != "backend" or (op.in_torch and op.name != "lcm"))
    ]
    count = len(names) if quick else CALLS[interface] // (3 if backward else 1)
    return (rng.sample(names, len(names)) * count)[:count]


def _draw(rng: random.Random, interface: str, backward: bool, name: str, tiny: bool) -> Job:
    is_small = tiny or (interface not in COMPILING and rng.random() < 0.15)
    elements = round(SMALL ** rng.random() if is_small else SMALL * 2500 ** rng.random())
    # Inductor takes many seconds over the idioms for flags; bench/graphs.py times those.
    return draw_job(rng, name, elements, backward, plain=interface in (*COMPILING, "override"))


def _label(job: Job) -> str:
    return f"{job.name} {job.label}, {job.size} elements, {torch.get_num_threads()} threads"


def _measure(group: str, interface: str, backward: bool, job: Job) -> Result:
    bind = partial(_bind, interface, backward, job)
    peers = {peer: bind(idiom) for peer, idiom in _peers(interface, job).items()}
    if interface == "torch_ext" and job.axis and not (job.flags or backward):
        peers |= numpy_peer(job.name, job.tensors[0], *job.axis)
    expected = _reference(job, backward)
    # Entering the override is not part of a call, so under it the two take longer turns.
    with torch_ext.override() if interface == "override" else contextlib.nullcontext():
        ours = bind(_ours(interface, job))
        _compare(job.name, ours(), expected, backward)
        result = race(group, _label(job), ours, {} if interface == "override" else peers)
    if interface == "override":
        result = dataclasses.replace(result, peers=time_interleaved(peers))
    if job.size >= SMALL:
        return result
    return dataclasses.replace(result, group=f"sweep: under {SMALL} elements", rival=False)


def _ours(interface: str, job: Job) -> Function:
    match interface:
        case "override":
            return job.idioms["torch"]
        case "backend":
            return compiled(job.idioms["torch"], "torch_ext")
        case "compiled":
            return compiled(job.call_in(torch_ext))
    namespace = torch.ops.torch_ext if interface == "torch.ops" else torch_ext
    return job.call_in(namespace, out=interface == "out=")


def _peers(interface: str, job: Job) -> dict[str, Function]:
    if interface == "out=" and not job.flags and hasattr(torch, job.name):
        return {"torch": job.call_in(torch, out=True)}
    # Compiling linear_scan's peers takes longer than this whole suite; bench/scans.py does it.
    if interface in COMPILING and "torch" in job.idioms:
        return {"torch": compiled(job.idioms["torch"])}
    return dict(job.idioms)


def _bind(interface: str, backward: bool, job: Job, function: Function) -> Call:
    tensors = job.tensors
    if interface == "vmap":
        function, tensors = torch.vmap(function), [x.unsqueeze(0) for x in tensors]
    return backward_of(function, *tensors) if backward else partial(function, *tensors)


def _reference(job: Job, backward: bool) -> tuple[Tensor, ...]:
    """The idiom's values or gradients, in double precision."""
    idiom, tensors = next(iter(job.idioms.values())), map(widened, job.tensors)
    if backward:
        return backward_of(idiom, *tensors)()
    values = values_of(idiom(*tensors))
    return (values.abs() if PUBLIC_OPS[job.name].is_elementwise else values,)


def _compare(name: str, result: Any, expected: tuple[Tensor, ...], backward: bool) -> None:
    for got, wanted in zip(result if backward else [values_of(result)], expected, strict=True):
        got = got.reshape(wanted.shape)
        if name == "cumprod" and not backward and wanted.is_floating_point():
            # Our product comes back from beyond the range of doubles, and the reference does not.
            in_range = wanted.isfinite() & (wanted.abs() > 1e-300)
            got, wanted = got[in_range], wanted[in_range]
        wanted = wanted.to(got.dtype)
        if not backward:
            torch.testing.assert_close(got, wanted, equal_nan=True)
            continue
        # Torch's gradients are NaN at -inf, and ours are computed from rounded results.
        known = wanted.isfinite()
        got, wanted = got.where(known, 0).double(), wanted.where(known, 0).double()
        tolerance = 4 * torch.finfo(result[0].dtype).eps ** 0.5
        assert (got - wanted).abs().max() <= tolerance * wanted.abs().max(), "gradients differ"
