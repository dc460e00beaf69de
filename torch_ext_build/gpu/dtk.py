"""Hygon's toolkit, which imitates both ROCm and CUDA; torch's flavour says which to use."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

from torch.utils import cpp_extension

from torch_ext_build import BuildError, settings
from torch_ext_build.gpu import rocm
from torch_ext_build.gpu.toolchain import Toolchain, TorchFlavour, device_compiler

DEFAULT_ROOT = Path("/opt/dtk")
DEFAULT_ARCHITECTURE = "gfx906"

_DEFINE = "-DTORCH_EXT_DTK"

# DTK's own headers raise these.
_TOLERATED = ["-Wno-error=return-type", "-Wno-error=unused-private-field"]


def _asked_root() -> Path | None:
    return settings.first_path("DTK_ROOT", "DTKROOT")


def is_present() -> bool:
    return _asked_root() is not None or DEFAULT_ROOT.is_dir()


def _find_tool(name: str, folders: Sequence[Path]) -> Path:
    """DTK's own copy of a program, else the one on the PATH."""
    for candidate in [*(str(folder / name) for folder in folders), name]:
        if found := shutil.which(candidate):
            return Path(found)
    raise BuildError(f"there is no {name} in {folders[0]} or on the PATH; check DTK_ROOT")


def _hip_route(root: Path, architectures: Sequence[str]) -> Toolchain:
    hipcc = _find_tool("hipcc", [root / "bin", root / "hip" / "bin"])
    hip = rocm.hip_toolchain(root, hipcc, architectures)
    return dataclasses.replace(
        hip,
        name="dtk",
        compiler=[*hip.compiler, *_TOLERATED],
        defines=[*hip.defines, _DEFINE],
        include_dirs=[*hip.include_dirs, root / "hip" / "include"],
        library_dirs=[*hip.library_dirs, root / "hip" / "lib"],
    )


def _cuda_folder(root: Path) -> Path:
    """Newer releases keep the CUDA side one folder down, in cuda/cuda-<version>."""
    folders = [root / "cuda", *sorted(root.glob("cuda/cuda-*"), reverse=True)]
    return next((folder for folder in folders if (folder / "bin" / "nvcc").is_file()), folders[0])


def _cuda_route(root: Path, architectures: Sequence[str]) -> Toolchain:
    cuda = _cuda_folder(root)
    clang = _find_tool("clang++", [root / "llvm" / "bin", root / "bin"])
    return Toolchain(
        name="dtk",
        root=root,
        architectures=architectures,
        compiler=[
            *device_compiler(_find_tool("nvcc", [cuda / "bin"])),
            *("-ccbin", str(clang)),
            *cpp_extension.COMMON_NVCC_FLAGS,
            *(f"-arch={name}" for name in architectures),
            *(f"-Xcompiler={flag}" for flag in ["-fPIC", "-fvisibility=hidden", *_TOLERATED]),
        ],
        strict_flags=["-Xcompiler=-Werror"],
        defines=[_DEFINE],
        include_dirs=[root / "include", cuda / "include"],
        library_dirs=[root / "lib", cuda / "lib64"],
        libraries=["cudart", "c10_cuda", "torch_cuda"],
        standard="c++17",
    )


def find(flavour: TorchFlavour) -> Toolchain:
    if not (flavour.hip or flavour.cuda):
        raise BuildError(f"DTK kernels need Hygon's build of torch, but torch is {flavour}")
    root = _asked_root() or DEFAULT_ROOT
    if not root.is_dir():
        raise BuildError(f"there is no DTK in {root}; set DTK_ROOT to its folder")
    architectures = settings.items("HYGON_ARCH") or [DEFAULT_ARCHITECTURE]
    return (_hip_route if flavour.hip else _cuda_route)(root, architectures)
