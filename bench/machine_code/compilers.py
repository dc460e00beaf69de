"""Compiles GPU sources with the commands of the real build."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from unittest import mock

from torch_ext_build import ninja
from torch_ext_build.command import extension, make_plan
from torch_ext_build.gpu import cuda, rocm
from torch_ext_build.gpu.toolchain import Toolchain, TorchFlavour

FOLDER = Path("build", "machine-code")


def nvidia_toolchain(architectures: Sequence[str]) -> Toolchain:
    numbers = [name.removeprefix("sm_") for name in architectures]
    listed = ";".join(f"{number[:-1]}.{number[-1]}" for number in numbers)
    with mock.patch.dict(os.environ, TORCH_CUDA_ARCH_LIST=listed):
        return cuda.find(TorchFlavour.installed())


def amd_toolchain(architectures: Sequence[str]) -> Toolchain:
    root = Path(os.environ.get("ROCM_HOME", rocm.DEFAULT_ROOT))
    return rocm.hip_toolchain(root, root / "bin" / "hipcc", architectures)


def compile_objects(
    toolchains: Sequence[Toolchain], sources: Collection[str]
) -> dict[tuple[str, str], Path]:
    """The object file for each toolchain's name and each source under csrc/cuda."""
    steps = {}
    for toolchain in toolchains:
        plan = make_plan(extension(), toolchain)
        plan = dataclasses.replace(plan, folder=FOLDER / toolchain.name, strict=True)
        by_output = {step.output: step for step in plan.gpu_steps()}
        for source in sources:
            steps[toolchain.name, source] = by_output[plan.folder / f"csrc/cuda/{source}.o"]
    ninja.run(list(steps.values()), FOLDER)
    return {key: step.output for key, step in steps.items()}
