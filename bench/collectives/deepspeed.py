"""DeepSpeed's all-reduce through shared memory, from PyPI, in a folder of its own."""

import os
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from bench.collectives.cases import Case, prepare
from bench.collectives.clock import time_together
from torch_ext.distributed import all_reduce
from torch_ext.distributed.launch import run_ranks

_FOLDER = Path("build/bench/deepspeed").absolute()


def time_with_deepspeed(cases: Sequence[Case]) -> list[dict[str, float]]:
    """Each case's time of "ours" on two ranks, and of "DeepSpeed" if that runs here."""
    library = _build()
    name = f"torch_ext-{os.getpid()}"  # DeepSpeed names its files in /dev/shm after the job.
    environment = {"LOCAL_SIZE": "2", "MASTER_ADDR": name, "MASTER_PORT": "0"}
    try:
        return run_ranks(2, _time, library, cases, environment=environment, timeout=600)[0]
    finally:
        for file in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{name}_*"):
            file.unlink()


def _build() -> object | None:
    """Compiles the op from DeepSpeed's sources with DeepSpeed's flags, without importing it."""
    from torch.utils.cpp_extension import load

    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        print("DeepSpeed is left out: its all-reduce needs AVX-512", flush=True)
        return None
    try:
        if not (_FOLDER / "deepspeed").exists():
            print(f"Installing deepspeed in {_FOLDER}", flush=True)
            install = ["pip", "install", "--no-deps", "--target", str(_FOLDER), "deepspeed"]
            subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
        root = _FOLDER / "deepspeed" / "ops" / "csrc" / "cpu"
        return load(
            "deepspeed_shm_comm",
            [str(root / "comm" / name) for name in ("shm_interface.cpp", "shm.cpp")],
            extra_cflags=["-O2", "-fopenmp"],
            extra_include_paths=[str(root / "includes")],
            build_directory=str(_FOLDER),
        )
    except (subprocess.SubprocessError, OSError, RuntimeError) as error:
        print(f"DeepSpeed is left out: {error}", flush=True)
        return None


def _time(library: object | None, cases: Sequence[Case]) -> list[dict[str, float]]:
    assert dist.group.WORLD
    if library:
        library.initialize(2, dist.get_rank())  # type: ignore[attr-defined]
    times = []
    for case in cases:
        tensors = [prepare(case, dist.group.WORLD).inputs[0] for _ in range(2)]
        calls = {"ours": partial(all_reduce, tensors[0])}
        if library:
            calls["DeepSpeed"] = partial(torch.ops.deepspeed.inference_all_reduce_, tensors[1])
            for call in calls.values():
                call()
            assert torch.equal(*tensors), case
        times.append(time_together(calls))
    return times
