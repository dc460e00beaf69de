"""What `python -m torch_ext` runs: each op against a reference, and timed beside torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torch_ext
from torch_ext._extension import build_info
from torch_ext._idioms import loop_over_time, padded_cumsum, values_of
from torch_ext._machine import describe_machine
from torch_ext._timing import time_interleaved

_SIDE = 1024


@dataclass(frozen=True)
class _Trial:
    name: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    expected: Tensor  # From NumPy, or from torch in float64.


def _gcd_trials(device: str) -> Iterator[_Trial]:
    for name, dtype, top in [
        ("gcd", torch.int32, 2**31),
        ("gcd", torch.int64, 10**6),
        ("lcm", torch.int64, 10**6),
    ]:
        pair = torch.randint(1, top, (2, _SIDE**2), dtype=dtype)
        a, b = pair.to(device)
        yield _Trial(
            f"{name}, {str(dtype).removeprefix('torch.')} below {top:.0e}",
            partial(getattr(torch_ext, name), a, b),
            partial(getattr(torch, name), a, b),
            torch.from_numpy(getattr(np, name)(*pair.numpy())),
        )


def _scan_trials(device: str) -> Iterator[_Trial]:
    def trial(name: str, ours: Callable[..., Any], theirs: Callable[..., Any], x: Tensor) -> _Trial:
        expected = values_of(theirs(x.double() if x.is_floating_point() else x))
        x = x.to(device)
        return _Trial(name, partial(ours, x), partial(theirs, x), expected.to(x.dtype))

    square = 1 + torch.randn(_SIDE, _SIDE) / 100
    cases = [
        ("cumsum", "one line", square.flatten(), 0),
        ("cumsum", "rows", square, 1),
        ("cumsum", "bfloat16 rows", square.bfloat16(), 1),
        *((name, "columns", square, 0) for name in ("cumsum", "cumprod", "cummax", "cummin")),
        ("logcumsumexp", "rows", square, 1),
    ]
    for name, layout, x, dim in cases:
        ours, theirs = (partial(getattr(module, name), dim=dim) for module in (torch_ext, torch))
        yield trial(f"{name}, {layout}", ours, theirs, x)
    yield trial(
        "cumsum, reverse rows",
        lambda x: torch_ext.cumsum(x, 1, reverse=True),
        lambda x: x.flip(1).cumsum(1).flip(1),
        square,
    )
    yield trial(
        "linear_scan, columns",
        lambda x: torch_ext.linear_scan(x, x, 0),
        lambda x: loop_over_time(x, x, 0),
        torch.rand(_SIDE, _SIDE),
    )
    yield trial(
        "lengths_to_offsets",
        torch_ext.lengths_to_offsets,
        padded_cumsum,
        torch.randint(0, 100, (_SIDE**2,), dtype=torch.int32),
    )


def _report(name: str, correct: bool, seconds: float, peer: str, peer_seconds: float) -> bool:
    verdict = "ok" if correct else "WRONG"
    speedup = peer_seconds / seconds
    print(f"  {name:34}{verdict:6}{seconds * 1e6:10.1f} us {speedup:8.1f}x {peer}", flush=True)
    return correct


def _check_ops(device: str) -> Iterator[bool]:
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    for family, trials in {"gcd": _gcd_trials, "scan": _scan_trials}.items():
        for trial in trials(device) if family in build_info.families else ():
            got = values_of(trial.ours()).cpu()
            tolerance = torch.finfo(got.dtype).eps if got.is_floating_point() else None
            if tolerance is None:
                correct = torch.equal(got, trial.expected)
            else:
                correct = torch.allclose(got, trial.expected, rtol=tolerance, atol=0)
            times = time_interleaved({"ours": trial.ours, "torch": trial.theirs}, 0.1, synchronize)
            yield _report(trial.name, correct, times["ours"], "torch", times["torch"])


def _check_reduce_scatter() -> Iterator[bool]:
    from torch_ext.distributed.self_check import check_reduce_scatter

    for timing in check_reduce_scatter():
        name = f"reduce-scatter, {timing.input_bytes >> 10} KiB"
        yield _report(name, timing.correct, timing.seconds, "Gloo", timing.gloo_seconds)


def run() -> int:
    """Returns the exit status: 1 if any result was wrong."""
    gpu = " ".join([build_info.gpu, *build_info.gpu_architectures])
    print(f"torch_ext, built against torch {build_info.torch_version}")
    print(f"  families     {', '.join(build_info.families)}")
    print(f"  CPU kernels  {', '.join(build_info.instruction_sets)}")
    print(f"  GPU kernels  {gpu}" + (f" ({build_info.gpu_note})" if build_info.gpu_note else ""))
    print(f"  running on   {describe_machine()}")

    checks: list[bool] = []
    # The ranks are forked, so they go first: OpenMP's threads and CUDA do not survive a fork.
    if "comm" in build_info.families:
        print("\nTwo processes, float32")
        checks += _check_reduce_scatter()
    if {"gcd", "scan"} & set(build_info.families):
        torch.manual_seed(0)
        print("\nCPU, 2^20 elements, float32 unless said")
        checks += _check_ops("cpu")
        if build_info.gpu != "none" and torch.cuda.is_available():
            print(f"\n{torch.cuda.get_device_name()}, the same inputs")
            checks += _check_ops("cuda")
    print(f"\n{sum(checks)} of {len(checks)} results match their reference.")
    return 0 if all(checks) else 1
