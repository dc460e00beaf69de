"""The extension and the build_ext command that setup.py hands to setuptools."""

import json
import os
import platform
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch
from setuptools import Extension
from torch.utils import cpp_extension

from torch_ext_build import BuildError, cpu, gpu, metadata, ninja, releases, settings, sources
from torch_ext_build.gpu.toolchain import Toolchain, TorchFlavour
from torch_ext_build.plan import Plan

PACKAGE = Path("torch_ext")
RECORD = "_build.json"
# An editable install would compile in a temporary folder, and the next build would start over.
OBJECTS = Path("build", f"temp.{sysconfig.get_platform()}-{sys.implementation.cache_tag}")


def extension() -> Extension:
    """It holds torch's folders and libraries. The command finds the sources."""
    return cpp_extension.CppExtension("torch_ext._C", [])


def setup_arguments() -> dict[str, Any]:
    release = releases.release(torch.__version__)
    if release < releases.OLDEST_FOR_OPS:
        raise BuildError(f"torch {torch.__version__} is too old: {releases.SUPPORTED}")
    requirement = metadata.torch_requirement(
        torch.__version__, Path(torch.__file__).parents[1], _choose_toolchain()[0] is not None
    )
    return {
        "ext_modules": [extension()],
        "cmdclass": {"build_ext": BuildExtension},
        **metadata.setup_arguments(requirement, release),
    }


def _choose_toolchain() -> tuple[Toolchain | None, str]:
    return gpu.choose(os.environ.get("TORCH_EXT_GPU", ""), TorchFlavour.installed())


def _compiler() -> list[str]:
    return settings.words("CXX") or ["c++"]


def _check_tools() -> None:
    if sys.platform != "linux":
        raise BuildError(f"only Linux is supported, and this is {sys.platform}")
    if not shutil.which(compiler := _compiler()[0]):
        raise BuildError(
            f"building needs a C++ compiler, and {compiler} was not found. Install g++ "
            "(apt-get install g++, dnf install gcc-c++), or set CXX to a compiler"
        )
    ninja.find()
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError(
            f"building needs Python.h, which is not in {sysconfig.get_path('include')}. Install "
            "Python's headers (apt-get install python3-dev, dnf install python3-devel)"
        )


def make_plan(ext: Extension, toolchain: Toolchain | None) -> Plan:
    """The plan that the environment's settings and the installed torch call for."""
    recent_torch = releases.release(torch.__version__) >= releases.OLDEST
    backend_supported = recent_torch and torch.distributed.is_available()
    # Dependency files leave out system headers, so each torch gets objects of its own.
    variant = f"torch-{torch.__version__}"
    if sanitizers := os.environ.get("TORCH_EXT_SANITIZE", ""):
        variant += "-sanitized"
    return Plan(
        folder=OBJECTS / variant,
        families=sources.choose_families(os.environ.get("TORCH_EXT_OPS", ""), backend_supported),
        machine=platform.machine(),
        compiler=_compiler(),
        standard="c++20" if recent_torch else "c++17",
        include_dirs=[Path(path) for path in (*ext.include_dirs, sysconfig.get_path("include"))],
        defines=ext.extra_compile_args,
        library_dirs=[Path(path) for path in ext.library_dirs],
        libraries=ext.libraries,
        gpu=toolchain,
        strict=os.environ.get("TORCH_EXT_STRICT") == "1",
        sanitizers=sanitizers,
        compile_flags=settings.words("CXXFLAGS"),
        link_flags=settings.words("LDFLAGS"),
    )


def compile_library(plan: Plan) -> None:
    try:
        ninja.run(plan.steps(), plan.folder)
    except BuildError as error:
        if releases.release(torch.__version__) <= releases.NEWEST:
            raise
        raise BuildError(
            f"{error.cause}. The likely cause is torch {torch.__version__}: {releases.SUPPORTED}. "
            f"To get one of those, run: pip install '{releases.REQUIREMENT}'"
        ) from None


class BuildExtension(cpp_extension.BuildExtension):
    """torch's command, with flags for each object: torch's own has one set for all sources."""

    def run(self) -> None:
        _check_tools()
        super().run()

    def build_extension(self, ext: Extension) -> None:
        toolchain, why = _choose_toolchain()
        plan = make_plan(ext, toolchain)
        record = {
            "torch_version": str(torch.__version__),
            "fits_torch": metadata.fitting_version(torch.__version__, toolchain is not None),
            "families": plan.families,
            "instruction_sets": list(cpu.instruction_sets(plan.machine)),
            "gpu": toolchain.name if toolchain else "none",
            "gpu_architectures": toolchain.architectures if toolchain else [],
            "gpu_note": why,
        }
        print(f"torch_ext: building {', '.join(plan.families)} against torch {torch.__version__}")
        print(f"torch_ext: GPU toolchain: {record['gpu']} ({why})", flush=True)
        compile_library(plan)

        # The checkout gets a copy too: Python started there imports it, not what pip installed.
        target = Path(self.get_ext_fullpath(ext.name))
        for package in (target.parent, PACKAGE):
            package.mkdir(parents=True, exist_ok=True)
            # Overwriting in place would crash the processes that have the old library loaded.
            (package / target.name).unlink(missing_ok=True)
            shutil.copy(plan.library, package / target.name)
            (package / RECORD).write_text(json.dumps(record, indent=2) + "\n")
