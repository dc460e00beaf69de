"""Unchanged torch code on our kernels: compiled, under the override, and on a sharded DTensor."""

import dataclasses
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import torch_ext
from bench.harness import Call, Group, Result, Settings, race, run_groups
from torch_ext._extension import build_info
from torch_ext._timing import time_interleaved
from torch_ext.distributed.launch import run_ranks
from torch_ext.graph.table import OPS

_RANKS = 2


def run(settings: Settings) -> Iterator[Result]:
    if missing := {"gcd", "scan"} - set(build_info.families):
        print(f"graphs: this build leaves out {' and '.join(sorted(missing))}")
        return
    groups: dict[str, Group] = {
        "sharded cumsum": _sharded,
        "override, 16 elements": _small_overrides,
    }
    if not settings.quick:
        groups["compiled flip-cumsum-flip"] = _compiled_flips
        groups["compiled, other rewrites"] = _compiled_others
        groups["compiled, 16 elements"] = _compiled_small
    yield from run_groups(settings, groups)


def _race_inductor(
    group: str, settings: Settings, name: str, model: Callable[..., Tensor], *inputs: Tensor
) -> Iterator[Result]:
    def call_of(backend: str) -> Call:
        function = torch.compile(model, backend=backend, dynamic=False, fullgraph=True)
        if not inputs[0].requires_grad:
            return lambda: function(*inputs)
        return lambda: torch.autograd.grad(function(*inputs), inputs, inputs[0].detach())

    case = f"{name}, {list(inputs[0].shape)}"
    with settings.case(f"{group}: {case}"):
        torch.compiler.reset()
        ours, theirs = call_of("torch_ext"), call_of("inductor")
        torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=1e-3)
        yield race(group, case, ours, {"Inductor": theirs})


def _compiled_flips(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    odd = (rng.randrange(100, 900), rng.randrange(100, 900))
    for shape, dim in [((1 << 20,), 0), ((1024, 1024), 1), (odd, 0), (odd, 1), ((4096, 4096), 1)]:
        x = torch.rand([settings.size(n) for n in shape])
        yield from _race_inductor(
            group, settings, f"dim {dim}", lambda x, d=dim: x.flip(d).cumsum(d).flip(d), x
        )


def _compiled_others(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    shape = [settings.size(rng.randrange(200, 900)) for _ in range(2)]
    x, n = torch.rand(shape) * 0.02 + 0.99, torch.randint(1 << 20, shape)
    trained = x.clone().requires_grad_()
    cases: list[tuple[str, Callable[..., Tensor], Tensor]] = [
        ("exclusive", lambda x: F.pad(x.cumsum(1), (1, 0))[:, :-1] * x, x),
        ("exclusive, returned as a slice", lambda x: F.pad(x.cumsum(1), (1, 0))[:, :-1], x),
        ("cast from bfloat16", lambda x: x.float().cumsum(1), x.bfloat16()),
        ("positions of a mask", lambda n: (n > 9).int().cumsum(1) * (n > 9), n),
        ("count of a mask", lambda n: (n > 9).cumsum(1), n),
        ("exclusive, int64", lambda n: F.pad(n.cumsum(1)[:, :-1], (1, 0)), n),
        ("cummax", lambda x: x.cummax(1).values, x),
        ("gcd", lambda n: torch.gcd(n, n + 360), n),
        ("cumsum, backward too", lambda x: x.cumsum(1), trained),
        ("cumprod, backward too", lambda x: x.cumprod(1), trained),
        ("logcumsumexp, backward too", lambda x: x.logcumsumexp(1), trained),
    ]
    for case in cases:
        yield from _race_inductor(group, settings, *case)


def _compiled_small(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    """What it costs that the backend swaps at every size."""
    for op in OPS:
        if op.in_torch and op.name != "lcm":
            x = torch.randint(100, (16,)) if op.is_elementwise else torch.rand(16)

            def model(x: Tensor, name: str = op.name) -> Tensor:
                return getattr(x, name)(x if name == "gcd" else 0)

            for result in _race_inductor(group, settings, op.name, model, x):
                yield dataclasses.replace(result, rival=False)


def _small_overrides(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    """In a child: once an override has been on, every later call of torch's passes a switch."""
    [(theirs, ours)] = run_ranks(1, _time_small_calls, backend=None)
    for name, seconds in ours.items():
        yield Result(group, name, seconds, {"torch": theirs[name]}, rival=False)


def _time_small_calls() -> tuple[dict[str, float], dict[str, float]]:
    x, n, out = torch.rand(16), torch.randint(1, 100, (16,)), torch.empty(16)
    calls = {
        "cumsum": lambda: torch.cumsum(x, 0),
        "cumsum with out": lambda: torch.cumsum(x, 0, out=out),
        "cummax": lambda: torch.cummax(x, 0),
        "gcd": lambda: torch.gcd(n, n),
    }
    before = time_interleaved(calls)
    with torch_ext.override():
        return before, time_interleaved(calls)


def _sharded(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    times = run_ranks(_RANKS, partial(_time_shards, settings.size(4096)), backend="gloo")
    for case in times[0]:
        ours, theirs = (max(rank[case][i] for rank in times) for i in range(2))
        yield Result(group, case, ours, {"DTensor": theirs})


def _time_shards(side: int) -> dict[str, list[float]]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, times = init_device_mesh("cpu", (_RANKS,)), {}
    for shape, dim in [((side * side,), 0), ((side, side), 0), ((side, side), 1)]:
        x = distribute_tensor(torch.rand(shape), mesh, [Shard(dim)])
        torch.testing.assert_close(
            torch_ext.cumsum(x, dim).full_tensor(), x.cumsum(dim).full_tensor()
        )
        samples: dict[Callable[..., Tensor], list[float]] = {torch_ext.cumsum: [], torch.cumsum: []}
        for _ in range(5):
            for cumsum, seconds in samples.items():
                dist.barrier()
                start = time.perf_counter()
                cumsum(x, dim)
                seconds.append(time.perf_counter() - start)
        case = f"float32 {list(shape)} along {dim}, {_RANKS} ranks over Gloo"
        times[case] = [statistics.median(seconds) for seconds in samples.values()]
    return times
