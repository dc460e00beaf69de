"""The instruction sets that CPU kernels are compiled for."""

import re
from pathlib import Path

import torch

from torch_ext_build import BuildError
from torch_ext_build.sources import CSRC

KERNELS = CSRC / "cpu" / "kernels"
SCANNER = KERNELS / "scan" / "loops" / "scanner.cpp"
SCAN_TABLE = CSRC / "math" / "scan" / "kind.h"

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


def variants(source: Path) -> dict[str, list[str]]:
    """The objects that a kernel source is compiled into: the suffix and the macros of each."""
    if source != SCANNER:
        return {"": []}
    headers = {
        name: header.relative_to(CSRC)
        for header in SCAN_TABLE.parent.glob("*.h")
        for name in re.findall(r"^struct (\w+)", header.read_text(encoding="utf-8"), re.MULTILINE)
    }
    rows = SCAN_TABLE.read_text(encoding="utf-8").partition("#define")[2].partition("\n\n")[0]
    objects = {}
    for name, value in re.findall(r"(\w+)<([\w<>]+)>", rows):
        if name not in headers:
            raise BuildError(f"{SCAN_TABLE} lists {name}, which no header beside it defines")
        objects[f".{name}.{value.partition('<')[0]}"] = [
            f"-DTORCH_EXT_OPERATOR={name}<{value}>",
            f'-DTORCH_EXT_OPERATOR_HEADER="{headers[name]}"',
        ]
    return objects


def can_run(name: str) -> bool:
    """Whether the kernels of this instruction set can run here, as torch judges it."""
    capabilities = {"avx2": ("AVX2", "AVX512"), "avx512": ("AVX512",)}
    return name == "baseline" or torch.backends.cpu.get_cpu_capability() in capabilities[name]
