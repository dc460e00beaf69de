"""What the build needs to know of torch's GPU support, and of a GPU compiler."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from torch_ext_build import BuildError, _compat, settings


class ToolkitMissing(BuildError):
    """No toolkit matches torch. That is an error only if TORCH_EXT_GPU asked for one."""


@dataclass(frozen=True)
class TorchFlavour:
    cuda: str | None = None  # the version that torch was built with
    hip: str | None = None
    architectures: tuple[str, ...] = ()  # torch's own kernels: sm_90, gfx90a, ...
    visible: tuple[str, ...] = ()  # the GPUs in this machine, in the same spelling

    @classmethod
    def installed(cls) -> "TorchFlavour":
        if not (torch.version.cuda or torch.version.hip):
            return cls()
        devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        visible = {
            d.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{d.major}{d.minor}"
            for d in devices
        }
        compiled = _compat.compiled_architectures()
        return cls(torch.version.cuda, torch.version.hip, tuple(compiled), tuple(sorted(visible)))

    def __str__(self) -> str:
        if self.hip:
            return f"a ROCm {self.hip} build"
        return f"a CUDA {self.cuda} build" if self.cuda else "a CPU-only build"


@dataclass(frozen=True)
class Toolchain:
    name: str  # cuda, hip or dtk
    root: Path
    architectures: Sequence[str]
    compiler: Sequence[str]  # for kernels, with its flags
    strict_flags: Sequence[str]  # make that compiler's warnings errors
    defines: Sequence[str]  # for kernels and for their host bindings
    include_dirs: Sequence[Path]
    library_dirs: Sequence[Path]
    libraries: Sequence[str]
    hipify: bool = False
    standard: str | None = None  # of the kernels, where the compiler cannot follow torch's


def device_compiler(found: Path) -> list[str]:
    """The compiler to run. As in torch, PYTORCH_NVCC replaces it, say to put ccache in front."""
    return settings.words("PYTORCH_NVCC") or [str(found)]


def major(version: str) -> str:
    return version.partition(".")[0]
