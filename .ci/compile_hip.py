"""Runs the build's GPU steps as if torch were a ROCm build of the given version; see check-hip."""

import dataclasses
import sys
from pathlib import Path

import torch
from torch.utils import cpp_extension

from torch_ext_build import ninja
from torch_ext_build.command import extension, make_plan
from torch_ext_build.gpu import hipify, rocm
from torch_ext_build.gpu.toolchain import TorchFlavour


def imitate_rocm_headers(folder: Path) -> None:
    """A ROCm torch's c10/hip is its c10/cuda, hipified and renamed."""
    c10 = Path(cpp_extension.include_paths()[0], "c10")
    for header in hipify.translate(c10 / "cuda", folder / "c10" / "hip").values():
        alias = header.with_name(header.name.replace("CUDA", "HIP").replace("cuda", "hip"))
        if not alias.exists():
            alias.symlink_to(header.name)


def main(hip_version: str) -> None:
    headers = Path("build", f"rocm-headers-{torch.__version__}")
    imitate_rocm_headers(headers)
    toolchain = rocm.find(TorchFlavour(hip=hip_version))
    toolchain = dataclasses.replace(toolchain, include_dirs=[headers, *toolchain.include_dirs])
    plan = make_plan(extension(), toolchain)
    steps = list(plan.gpu_steps())
    ninja.run(steps, plan.folder)
    print(f"Compiled {len(steps)} GPU sources for {', '.join(toolchain.architectures)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
