"""Runs the build's GPU steps as if torch were a ROCm build of the given version; see check-hip."""

import dataclasses
import shutil
import sys
from pathlib import Path

import torch
from torch.utils import cpp_extension
from torch.utils.hipify import hipify_python

from torch_ext_build import ninja
from torch_ext_build.command import extension, make_plan
from torch_ext_build.gpu import rocm
from torch_ext_build.gpu.toolchain import TorchFlavour


def imitate_rocm_headers(folder: Path) -> None:
    """A ROCm torch's c10/hip is its c10/cuda, hipified."""
    cuda = folder / "c10" / "cuda"
    shutil.copytree(Path(cpp_extension.include_paths()[0], "c10", "cuda"), cuda, dirs_exist_ok=True)
    root = str(folder.absolute())
    hipify_python.hipify(root, output_directory=root, out_of_place_only=True, show_progress=False)
    shutil.rmtree(cuda)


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
