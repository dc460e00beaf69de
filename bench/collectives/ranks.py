"""What torch's ranks run: our backend, in turns with Gloo and with one that does nothing."""

import importlib
import runpy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import torch_ext.distributed
from bench.collectives.clock import time_together

Case = tuple[str, int, torch.dtype]
"""A collective, and the elements and dtype of its larger tensor."""


def _longest(seconds: float) -> float:
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


def register_no_op() -> None:
    """Compiles the backend that does nothing. Torch's own fake one makes copies and futures."""
    from torch.utils.cpp_extension import load

    if "no_op" not in dist.Backend.backend_list:
        folder = Path("build/bench/no_op")
        folder.mkdir(parents=True, exist_ok=True)
        source = str(Path(__file__).with_name("no_op.cpp"))
        module: Any = load("no_op", [source], ["-O2"], build_directory=str(folder))
        dist.Backend.register_backend(
            "no_op", lambda _, rank, size, __: module.create(rank, size), devices=["cpu"]
        )


def _groups(names: Sequence[str]) -> dict[str, dist.ProcessGroup]:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    backends = {"Gloo": "gloo", "no-op": "no_op", "fake": "fake"}
    return {name: dist.new_group(backend=backends.get(name, "torch_ext")) for name in names}


def _checked_call(case: Case, name: str, group: dist.ProcessGroup) -> Callable[[], object]:
    collective, count, dtype = case
    size = group.size()
    allocate = (
        partial(torch_ext.distributed.empty, group=group) if name == "shared" else torch.empty
    )
    whole = allocate(count, dtype=dtype).fill_(1)
    part = allocate(count // size, dtype=dtype).zero_()
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    call, result, expected = {
        "reduce-scatter": (partial(reduce_scatter, part, whole), part, size),
        "all-gather": (partial(all_gather, whole, part), whole, 0),
        "all-reduce": (partial(dist.all_reduce, whole), whole, size),
    }[collective]
    call(group=group)
    assert name == "no-op" or (result == expected).all(), (case, name)
    return partial(call, group=group)


def time_cases(cases: Sequence[Case], names: Sequence[str]) -> list[dict[str, float]]:
    """Also times a copy of the larger tensor, made by all ranks at once."""
    groups = _groups(names)
    times = []
    for case in cases:
        calls = {name: _checked_call(case, name, group) for name, group in groups.items()}
        source = torch.ones(case[1], dtype=case[2])
        calls["copy"] = partial(torch.empty_like(source).copy_, source)
        times.append(time_together(calls, _longest))
    return times


def time_training(arguments: Sequence[str], seconds: float) -> dict[str, float]:
    """A step of the FSDP2 example."""
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_fsdp2.py"))
    options = example["make_parser"]().parse_args(arguments)
    steps = {
        name: example["Trainer"](dist.DeviceMesh.from_group(group, "cpu"), options).step
        for name, group in _groups(["ours", "Gloo", "fake"]).items()
    }
    # With two ranks there is one way to add, so the backends agree exactly.
    assert [steps["ours"]() for _ in range(2)] == [steps["Gloo"]() for _ in range(2)]
    return time_together(steps, _longest, seconds)
