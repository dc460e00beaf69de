"""AMD's toolkit."""

import importlib.util
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from torch.utils import cpp_extension

from torch_ext_build import BuildError, settings
from torch_ext_build.gpu.toolchain import (
    Toolchain,
    ToolkitMissing,
    TorchFlavour,
    device_compiler,
    major,
)

DEFAULT_ROOT = Path("/opt/rocm")

_WAY_OUT = "Set ROCM_HOME to a matching toolkit"


def hip_toolchain(root: Path, hipcc: Path, architectures: Sequence[str]) -> Toolchain:
    """The HIP route, which Hygon's toolkit also takes under a ROCm-style torch."""
    return Toolchain(
        name="hip",
        root=root,
        architectures=architectures,
        compiler=[
            *device_compiler(hipcc),
            *cpp_extension.COMMON_HIPCC_FLAGS,
            *(f"--offload-arch={name}" for name in architectures),
            "-ffp-contract=off",  # as for nvcc
            *("-fno-gpu-rdc", "-fPIC", "-fvisibility=hidden", "-Wall"),
        ],
        strict_flags=["-Werror"],
        defines=cpp_extension.COMMON_HIP_FLAGS,
        include_dirs=[root / "include"],
        library_dirs=[root / "lib"],
        libraries=["amdhip64", "c10_hip", "torch_hip"],
        hipify=True,
    )


def _find_root() -> Path:
    if root := settings.first_path("ROCM_HOME", "ROCM_PATH"):
        return root
    if (wheel := importlib.util.find_spec("_rocm_sdk_core")) and wheel.origin:
        return Path(wheel.origin).parent
    if hipcc := shutil.which("hipcc"):
        return Path(hipcc).resolve().parent.parent
    return DEFAULT_ROOT


def find(flavour: TorchFlavour) -> Toolchain:
    if not flavour.hip:
        raise BuildError(f"HIP kernels need a ROCm build of torch, but torch is {flavour}")
    root = _find_root()
    hipcc = root / "bin" / "hipcc"
    built_with = f"torch was built with ROCm {flavour.hip}"
    if not hipcc.is_file():
        raise ToolkitMissing(f"{built_with}, but there is no hipcc in {hipcc.parent}. {_WAY_OUT}")
    banner = subprocess.run([hipcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"HIP version: (\d+\.\d+)", banner)
    if release and major(release[1]) != major(flavour.hip):
        raise ToolkitMissing(f"{built_with}, but {hipcc} is ROCm {release[1]}. {_WAY_OUT}")

    asked = settings.items("PYTORCH_ROCM_ARCH")
    if not (architectures := asked or flavour.visible or flavour.architectures):
        raise BuildError("no GPU is visible and torch names none; set PYTORCH_ROCM_ARCH")
    return hip_toolchain(root, hipcc, architectures)
