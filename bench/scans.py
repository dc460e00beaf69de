"""The CPU scans, over dtypes, layouts and sizes."""

import dataclasses
import random
from collections.abc import Iterator
from functools import partial

import torch

import torch_ext
from bench.harness import Call, Group, Result, Settings, race, run_groups
from bench.scan_cases import (
    FLOATS,
    LAYOUTS,
    SUM_DTYPES,
    associative_scan,
    backward_of,
    check,
    compiled,
    draw_case,
    draw_cases,
    numpy_peer,
)
from torch_ext._idioms import loop_over_time

COMPILED_CASE = ("cumsum", torch.float32, "rows")
SOME_LAYOUTS = 3  # Drawn for each size and dtype, where all would take too long.


def run(settings: Settings) -> Iterator[Result]:
    sizes = (2**12, 2**16, 2**20)
    groups: dict[str, Group] = {
        "cumsum": partial(forward, "cumsum", SUM_DTYPES, sizes),
        "cumsum beyond cache": partial(forward, "cumsum", (*FLOATS[:3], torch.int64), (2**25,)),
        "cumsum of 16 elements": small_calls,
        "segments, against no segments": segments,
        "linear_scan": partial(linear_scans, False),
        "linear_scan backward": partial(linear_scans, True),
        "linear_scan, constant gate": constant_gates,
    }
    for name in ("cumprod", "logcumsumexp", "cummax", "cummin"):
        dtypes = FLOATS[:3] if name == "logcumsumexp" else (*FLOATS[:3], torch.int64)
        groups[name] = partial(forward, name, dtypes, sizes)
        groups[f"{name} backward"] = partial(backward, name, sizes)
    return run_groups(settings, groups)


def forward(
    name: str,
    dtypes: tuple[torch.dtype, ...],
    sizes: tuple[int, ...],
    group: str,
    settings: Settings,
    rng: random.Random,
) -> Iterator[Result]:
    ours, theirs = getattr(torch_ext, name), getattr(torch, name)
    layouts = len(LAYOUTS) if group == "cumsum" else SOME_LAYOUTS
    for case in draw_cases(settings, rng, dtypes[:1] if settings.quick else dtypes, sizes, layouts):
        with settings.case(f"{group}: {case}"):
            x, dim = case.x, case.dim
            check(name, ours(x, dim), x, dim)
            peers = {"torch": partial(theirs, x, dim), **numpy_peer(name, x, dim)}
            # Inductor calls torch's own kernel for these on the CPU. One case is enough to show it.
            if (
                not settings.quick
                and x.numel() >= 2**20
                and (group, x.dtype, case.layout) == COMPILED_CASE
            ):
                peers["torch.compile"] = partial(compiled(theirs), x, dim)
            yield race(group, str(case), partial(ours, x, dim), peers, x.clone)


def backward(
    name: str, sizes: tuple[int, ...], group: str, settings: Settings, rng: random.Random
) -> Iterator[Result]:
    for case in draw_cases(
        settings, rng, FLOATS[: 1 if settings.quick else 3], sizes, SOME_LAYOUTS
    ):
        with settings.case(f"{group}: {case}"):
            x = case.x.abs().sqrt() + 0.125 if name == "cumprod" else case.x
            ours, theirs = (
                backward_of(partial(getattr(module, name), dim=case.dim), x)
                for module in (torch_ext, torch)
            )
            if x.dtype == torch.float64:
                torch.testing.assert_close(ours(), theirs())
            yield race(group, str(case), ours, {"torch": theirs})


def small_calls(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    x, out = torch.rand(16), torch.empty(16)
    pairs = {"torch_ext": (torch_ext, torch), "torch.ops": (torch.ops.torch_ext, torch.ops.aten)}
    for case, modules in pairs.items():
        for suffix, options in {"": {}, " with out": {"out": out}}.items():
            calls = [partial(module.cumsum, x, 0, **options) for module in modules]
            result = race(group, case + suffix, calls[0], {"torch": calls[1]})
            yield dataclasses.replace(result, rival=False)


def segments(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    for name in ("cumsum",) if settings.quick else ("cumsum", "logcumsumexp", "cummax"):
        for layout in ("line", "rows"):
            case = draw_case(rng, layout, torch.float32, settings.size(2**21))
            length, scan = (
                case.x.size(case.dim),
                partial(getattr(torch_ext, name), case.x, case.dim),
            )
            for mean in (64, 1000):
                # Cuts crowd towards zero under the power: many tiny segments and a few huge ones.
                for spread, power in {"random": 1, "skewed": 8}.items():
                    cuts = (torch.rand(length // mean).double() ** power * length).long().sort()[0]
                    offsets = torch.cat([torch.tensor([0]), cuts, torch.tensor([length])])
                    label = f"{name} {case}, {spread} lengths of mean {mean}"
                    with settings.case(f"{group}: {label}"):
                        result = race(group, label, partial(scan, offsets=offsets), {"whole": scan})
                        yield dataclasses.replace(result, rival=False)


def linear_scans(
    is_backward: bool, group: str, settings: Settings, rng: random.Random
) -> Iterator[Result]:
    shapes = [
        ("rows", torch.float32, 2**12),
        ("line", torch.float64, 2**14),
        ("columns", torch.float32, 2**16),
        ("rows", torch.bfloat16, 2**20),
        ("middle", torch.float32, 2**20),
    ]
    for layout, dtype, elements in shapes:
        case = draw_case(rng, layout, dtype, settings.size(elements))
        with settings.case(f"{group}: {case}"):
            a, b = torch.rand_like(case.x), case.x
            expected = loop_over_time(a.double(), b.double(), case.dim).to(dtype)
            torch.testing.assert_close(torch_ext.linear_scan(a, b, case.dim), expected)
            functions = {"ours": torch_ext.linear_scan, "loop": loop_over_time}
            # It takes long to compile. For the forward pass, numba in scan_batches.py is the rival.
            if not settings.quick and is_backward and elements == 2**16:
                torch.compiler.reset()
                functions["associative_scan"] = torch.compile(associative_scan, dynamic=False)
            calls: dict[str, Call] = {}
            for name, function in functions.items():
                scan = partial(function, dim=case.dim)
                calls[name] = backward_of(scan, a, b) if is_backward else partial(scan, a, b)
            yield race(group, str(case), calls.pop("ours"), calls)


def constant_gates(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    from scipy.signal import lfilter

    for case in draw_cases(
        settings, rng, (torch.float32, torch.float64), (2**12, 2**20), SOME_LAYOUTS
    ):
        with settings.case(f"{group}: {case}"):
            array = case.x.numpy()
            top, bottom = (torch.tensor(c, dtype=case.x.dtype).numpy() for c in ([1], [1, -0.9]))
            ours = partial(torch_ext.linear_scan, 0.9, case.x, case.dim)
            theirs = partial(lfilter, top, bottom, array, case.dim)
            torch.testing.assert_close(ours(), torch.from_numpy(theirs()), atol=1e-4, rtol=1e-4)
            yield race(group, str(case), ours, {"lfilter": theirs})
