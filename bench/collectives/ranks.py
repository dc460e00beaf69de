"""What torch's ranks run: our backend, in turns with Gloo and with one that does nothing."""

import importlib
import runpy
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from bench.collectives.cases import Case, assert_agree, prepare
from bench.collectives.clock import time_repeats, time_together
from torch_ext.distributed.launch import run_ranks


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


def time_on_ranks(
    ranks: int, cases: Sequence[Case], names: Sequence[str]
) -> list[dict[str, float]]:
    """Also times a copy of the larger tensor, made by all ranks at once."""

    def main() -> list[dict[str, float]]:
        groups = _groups(names)
        return [_time_case(case, groups) for case in cases]

    return run_ranks(ranks, main, timeout=600)[0] if cases else []


def _time_case(case: Case, groups: Mapping[str, dist.ProcessGroup]) -> dict[str, float]:
    prepared = {name: prepare(case, group) for name, group in groups.items()}
    if "Gloo" in prepared:
        assert_agree(case, prepared["ours"], prepared["Gloo"])
    calls = {name: each.call for name, each in prepared.items()}
    source = torch.ones(case.size, dtype=torch.uint8)
    return time_together({**calls, "copy": partial(torch.empty_like(source).copy_, source)})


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
    return time_together(steps, seconds)


def time_many_groups(count: int) -> dict[str, float]:
    """Creates `count` groups, and then destroys them. Once each: Gloo takes seconds."""

    def create_and_destroy(backend: str, count: int) -> None:
        for group in [dist.new_group(backend=backend) for _ in range(count)]:
            dist.destroy_process_group(group)

    times = {}
    for name, backend in (("ours", "torch_ext"), ("Gloo", "gloo")):
        create_and_destroy(backend, 2)
        times[name] = time_repeats(partial(create_and_destroy, backend, count), 1)
    return times
