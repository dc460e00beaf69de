"""The instruction sets that CPU kernels are compiled for."""

import torch

from torch_ext_build.sources import CSRC

KERNELS = CSRC / "cpu" / "kernels"

KERNEL_FLAGS = [
    *("-O3", "-fno-math-errno", "-Wno-psabi"),
    # GCC otherwise keeps any struct of more than a few vectors in memory. Clang ignores these.
    "--param=sra-max-scalarization-size-Ospeed=8192",
    "--param=sra-max-propagations=1024",
    "-Wno-unused-command-line-argument",
]

# With a check at every pointer use, or optimised further, the scan kernels take many minutes to
# compile. AddressSanitizer still sees each access.
SANITIZED_KERNEL_FLAGS = [
    "-Og",
    "-fno-sanitize=null,alignment,object-size,pointer-overflow,vptr",
    "-fno-sanitize-address-use-after-scope",
    "--param=asan-instrumentation-with-call-threshold=0",
]

_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2", "-mlzcnt"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512cd", "-mavx512dq", "-mavx512vl"]

# GCC 12 warns of the undefined operands inside its own AVX-512 intrinsics. The other sets still
# check the same source. The last flag is for clang, which lacks the one before.
_AVX512 += ["-Wno-uninitialized", "-Wno-maybe-uninitialized", "-Wno-unknown-warning-option"]


def instruction_sets(machine: str) -> dict[str, list[str]]:
    """Each set's compiler flags, in link order.

    The linker keeps the first copy of an inline function, so the most portable set comes first.
    """
    if machine == "x86_64":
        return {"baseline": [], "avx2": _AVX2, "avx512": _AVX512}
    return {"baseline": []}


def can_run(name: str) -> bool:
    """Whether the kernels of this instruction set can run here, as torch judges it."""
    capabilities = {"avx2": ("AVX2", "AVX512"), "avx512": ("AVX512",)}
    return name == "baseline" or torch.backends.cpu.get_cpu_capability() in capabilities[name]
