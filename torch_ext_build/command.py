"""The extension and the build_ext command that setup.py hands to setuptools."""

import json
import os
import platform
import shlex
import shutil
import sysconfig
from pathlib import Path

import torch
from setuptools import Extension
from torch.utils import cpp_extension

from torch_ext_build import cpu, ninja, sources
from torch_ext_build.sources import CSRC

MODULE = CSRC / "ops" / "module.cpp"


def extension() -> Extension:
    return cpp_extension.CppExtension("torch_ext._C", [])


class BuildExtension(cpp_extension.BuildExtension):
    """torch's command, with flags for each object: torch's own has one set for all sources."""

    def build_extension(self, ext: Extension) -> None:
        families = sources.choose_families(os.environ.get("TORCH_EXT_OPS", ""), True)
        folder = Path(self.build_temp) / f"torch-{torch.__version__}"
        cxx = shlex.split(cpp_extension.get_cxx_compiler())
        flags = [*cxx, "-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fopenmp", "-Wall"]
        flags += ["-fvisibility=hidden", "-fvisibility-inlines-hidden", f"-I{CSRC}"]
        for include in [*ext.include_dirs, sysconfig.get_path("include")]:
            flags += ["-isystem", include]
        flags += ext.extra_compile_args

        steps = []
        for source in sources.find(CSRC, ".cpp", families):
            if source.is_relative_to(cpu.KERNELS) or source.parts[1] in ("cuda", "hip"):
                continue
            defines = [f"-DTORCH_EXT_WITH_{name.upper()}" for name in families if source == MODULE]
            steps.append(ninja.compile_step(flags + defines, source, folder / f"{source}.o"))
        instruction_sets = cpu.instruction_sets(platform.machine())
        for name, isa_flags in instruction_sets.items():
            compiler = [*flags, *cpu.KERNEL_FLAGS, *isa_flags, f"-DTORCH_EXT_ISA={name}"]
            for source in sources.find(cpu.KERNELS, ".cpp", families):
                steps.append(ninja.compile_step(compiler, source, folder / f"{source}.{name}.o"))

        library = folder / "_C.so"
        objects = [step.output for step in steps]
        link = [*cxx, "-shared", "-fopenmp", *map(str, objects), "-o", str(library)]
        link += [f"-L{path}" for path in ext.library_dirs] + [f"-l{name}" for name in ext.libraries]
        ninja.run([*steps, ninja.Step(library, objects, link)], folder)

        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, target)
        self.record = {
            "torch_version": str(torch.__version__),
            "families": families,
            "instruction_sets": list(instruction_sets),
            "gpu": "none",
            "gpu_architectures": [],
        }
        self._write_record(target.parent)

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        self._write_record(Path("torch_ext"))

    def _write_record(self, package: Path) -> None:
        (package / "_build.json").write_text(json.dumps(self.record, indent=2) + "\n")
