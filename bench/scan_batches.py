"""The CPU scans on what real batches hold: decaying gates, padding, resets and ragged lengths.

The peers are numba, and fbgemm-gpu-cpu in the release made for the installed torch.
"""

import dataclasses
import math
import os
import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torch_ext
from bench.harness import Call, Group, Result, Settings, dtype_name, race, run_groups
from bench.scan_cases import Case, check, draw_case
from torch_ext._idioms import loop_over_time

Values = Callable[[Tensor], Tensor]  # From normal random numbers.


def sprinkled(value: float, share: float, base: Values = torch.clone) -> Values:
    return lambda x: base(x).masked_fill_(torch.rand_like(x) < share, value)


GATES: dict[str, Values] = {
    "uniform gates": torch.rand_like,
    "gates of exp(-30 * rand)": lambda x: torch.exp(-30 * torch.rand_like(x)),
    "gates of 0.99 or 0": sprinkled(0, 0.02, partial(torch.full_like, fill_value=0.99)),
    "a stray NaN": sprinkled(math.nan, 1e-4, torch.rand_like),
}
AWKWARD: list[tuple[str, torch.dtype, str, Values]] = [
    *(("linear_scan", torch.float32, *gates) for gates in list(GATES.items())[1:]),
    ("cumprod", torch.float32, "probabilities near 1e-4", lambda x: 2e-4 * torch.rand_like(x)),
    ("cumprod", torch.float32, "zeros", sprinkled(0, 0.02)),
    ("cumprod", torch.float32, "a stray NaN", sprinkled(math.nan, 1e-3)),
    ("cumsum", torch.float64, "a stray inf", sprinkled(math.inf, 1e-3)),
    ("logcumsumexp", torch.float32, "-inf padding", sprinkled(-math.inf, 0.5)),
    ("logcumsumexp", torch.float32, "only -inf", sprinkled(-math.inf, 1)),
    ("cummax", torch.float32, "a stray NaN", sprinkled(math.nan, 1e-3)),
]
SCANS = ("cumsum", "linear_scan", "cumprod", "logcumsumexp", "cummax")


def run(settings: Settings) -> Iterator[Result]:
    groups: dict[str, Group] = {
        "awkward values": partial(awkward_values, True),
        "awkward values, against ordinary ones": partial(awkward_values, False),
        "resets along columns, against none": partial(resets, ("columns", "middle")),
        "resets along rows, against none": partial(resets, ("rows", "line")),
        "lengths_to_offsets, int32": partial(lengths_to_offsets, torch.int32),
        "lengths_to_offsets, int64": partial(lengths_to_offsets, torch.int64),
    }
    if not settings.quick:
        groups["linear_scan, against numba"] = against_numba
    return run_groups(settings, groups)


def scan_of(name: str, x: Tensor, case: Case) -> Callable[..., Any]:
    """Our scan of x. For linear_scan, x is the gate."""
    operands = (x, case.x) if name == "linear_scan" else (x,)
    return partial(getattr(torch_ext, name), *operands, case.dim)


@cache
def numba_loops() -> dict[str, Callable[..., Any]]:
    """The recurrence along the middle axis of three, as a user would write it."""
    os.environ.setdefault("NUMBA_THREADING_LAYER", "omp")
    import numba

    def rows(a: Any, b: Any) -> Any:
        out = np.empty_like(b)
        for i in numba.prange(b.shape[0]):
            h = np.float32(0)
            for t in range(b.shape[1]):
                h = out[i, t] = a[i, t] * h + b[i, t]
        return out

    def columns(a: Any, b: Any) -> Any:
        out = np.empty_like(b)
        for i in numba.prange(b.shape[0]):
            h = np.zeros(b.shape[2], b.dtype)
            for t in range(b.shape[1]):
                for j in range(b.shape[2]):
                    h[j] = out[i, t, j] = a[i, t, j] * h[j] + b[i, t, j]
        return out

    numba.set_num_threads(torch.get_num_threads())
    return {
        f"{loop.__name__} {kind}": numba.njit(loop, parallel=kind == "prange")
        for loop in (rows, columns)
        for kind in ("serial", "prange")
    }


def numba_peers(a: Tensor, case: Case) -> dict[str, Call]:
    shape = (math.prod(a.shape[: case.dim]), a.size(case.dim), math.prod(a.shape[case.dim + 1 :]))
    loop, view = ("rows", shape[:2]) if shape[2] == 1 else ("columns", shape)
    arrays = [x.view(view).numpy() for x in (a, case.x)]
    return {
        f"numba {kind}": partial(numba_loops()[f"{loop} {kind}"], *arrays)
        for kind in ("serial", "prange")
    }


def against_numba(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    for layout in ("rows", "short rows", "columns", "middle"):
        for label, gates in GATES.items():
            for elements in (2**16, 2**21):
                case = draw_case(rng, layout, torch.float32, settings.size(elements))
                with settings.case(f"{group}: {case}, {label}"):
                    a = gates(case.x)
                    ours, peers = scan_of("linear_scan", a, case), numba_peers(a, case)
                    expected = torch.as_tensor(peers["numba serial"]()).view_as(a)
                    torch.testing.assert_close(ours(), expected, atol=1e-3, rtol=0, equal_nan=True)
                    yield race(group, f"{case}, {label}", ours, peers)


def awkward_values(
    against_torch: bool, group: str, settings: Settings, rng: random.Random
) -> Iterator[Result]:
    for name, dtype, label, values in AWKWARD:
        for layout in ("rows",) if settings.quick else ("line", "rows", "columns"):
            if against_torch and name == "linear_scan":
                continue  # Torch has none.
            case = draw_case(rng, layout, dtype, settings.size(2**18))
            with settings.case(f"{group}: {name} {case}, {label}"):
                x = values(case.x)
                ours = scan_of(name, x, case)
                if name != "linear_scan":
                    check(name, ours(), x, case.dim)
                elif layout != "line":
                    expected = loop_over_time(x.double(), case.x.double(), case.dim).to(dtype)
                    torch.testing.assert_close(ours(), expected, equal_nan=True)
                peers: dict[str, Call]
                if against_torch:
                    peers = {"torch": partial(getattr(torch, name), x, case.dim)}
                else:
                    ordinary = torch.rand_like(x) if name == "linear_scan" else case.x
                    peers = {"ordinary": scan_of(name, ordinary, case)}
                result = race(group, f"{name} {case}, {label}", ours, peers)
                yield dataclasses.replace(result, rival=against_torch)


def resets(
    layouts: tuple[str, ...], group: str, settings: Settings, rng: random.Random
) -> Iterator[Result]:
    for name in SCANS[:2] if settings.quick else SCANS:
        for layout in layouts:
            for mean in (64, 1000):
                case = draw_case(rng, layout, torch.float32, settings.size(2**21))
                label = f"{name} {case}, mean length {mean}"
                with settings.case(f"{group}: {label}"):
                    x = torch.rand_like(case.x) if name == "linear_scan" else case.x
                    plain, reset = scan_of(name, x, case), torch.rand_like(x) < 1 / mean
                    result = race(group, label, partial(plain, reset=reset), {"plain": plain})
                    yield dataclasses.replace(result, rival=False)


def offsets_peer(settings: Settings) -> tuple[str, Callable[[Tensor], Tensor]]:
    """fbgemm, or without it the usual idiom."""
    if not settings.quick:
        try:
            import fbgemm_gpu  # noqa: F401

            return "fbgemm", torch.ops.fbgemm.asynchronous_complete_cumsum
        except (ImportError, OSError) as error:
            print(f"Comparing lengths_to_offsets with torch, for want of fbgemm: {error}")
    return "torch", lambda x: torch.nn.functional.pad(x.cumsum(0, dtype=x.dtype), (1, 0))


def lengths_to_offsets(
    dtype: torch.dtype, group: str, settings: Settings, rng: random.Random
) -> Iterator[Result]:
    peer, theirs = offsets_peer(settings)
    for power in range(12, 23, 2):
        count = settings.size(round(2 ** (power + rng.random())))
        label = f"{count} lengths of {dtype_name(dtype)}"
        with settings.case(f"{group}: {label}"):
            lengths = torch.randint(0, 100, (count,), dtype=dtype)
            ours = partial(torch_ext.lengths_to_offsets, lengths)
            assert torch.equal(ours(), theirs(lengths))
            yield race(group, label, ours, {peer: partial(theirs, lengths)})
