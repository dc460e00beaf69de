"""Builds the GPU kernels for the host, and runs them in place of the CPU's.

As a pytest plugin, it keeps the tests that take a `device`, whose "cpu" is then an emulated GPU.
AddressSanitizer must be loaded before Python, so test_emulated.py starts that run.
"""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import zlib
from pathlib import Path

import pytest
import torch

from torch_ext._extension import _C
from torch_ext_build import ninja

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
LIBRARY = ROOT / "build" / "emulator" / "emulator.so"
COMPILER = shlex.split(os.environ.get("TORCH_EXT_EMULATOR_CXX", shutil.which("g++") or "c++"))

# The stacks are fibers', which AddressSanitizer cannot follow; all that kernels index is heap.
SANITIZERS = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all", "--param=asan-stack=0"]

# In the order of the C++ enums. The small ones are the emulator's own: few runs to a tile.
ORDERS = ["seeded", "ascending", "descending"]
ARCHITECTURES = ["turing", "ampere", "hopper", "cdna", "rdna", "hygon"]
ARCHITECTURES += [f"{2 << i} runs" for i in range(6)]


@functools.cache
def sanitizers():
    """Their flags; none with clang, or where GCC's runtimes are packages that are not installed."""
    probe = [*COMPILER, *SANITIZERS, "-Werror", "-shared", "-xc++", os.devnull, "-o", os.devnull]
    return [] if subprocess.run(probe, capture_output=True).returncode else SANITIZERS


def build():
    flags = ["-std=c++17", "-O1", "-g1", "-fPIC", "-Wall", "-Werror", *sanitizers()]
    flags += ["-fno-strict-aliasing", "-ffp-contract=off", "-fno-semantic-interposition"]
    # The emulator's cuda/vendor.h comes first.
    flags += [f"-I{HERE / 'emulator'}", f"-I{ROOT / 'csrc'}"]
    flags += ["-isystem", str(Path(torch.__file__).with_name("include")), "-x", "c++"]
    sources = sorted([*ROOT.glob("csrc/cuda/**/*.cu"), *HERE.glob("emulator/*.cpp")])
    steps = [
        ninja.compile_step([*COMPILER, *flags], source, LIBRARY.with_name(f"{source.name}.o"))
        for source in sources
    ]
    objects = [step.output for step in steps]
    link = [*COMPILER, "-shared", *sanitizers(), *map(str, objects)]
    ninja.run([*steps, ninja.Step(LIBRARY, objects, [*link, "-o", str(LIBRARY)])], LIBRARY.parent)


def sanitized_environment():
    # Without the C++ library, the sanitizer cannot intercept exceptions.
    libraries = [
        subprocess.check_output([*COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
        if sanitizers()
    ]
    return {
        **os.environ,
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "PYTHONPATH": os.pathsep.join([str(HERE), str(ROOT)]),
        "OMP_NUM_THREADS": "1",
        "TORCH_EXT_TESTS_EMULATE_GPU": "1",
    }


class Settings(ctypes.Structure):
    _fields_ = (
        ("seed", ctypes.c_int64),
        ("order", ctypes.c_int),
        ("architecture", ctypes.c_int),
        ("only_blocks", ctypes.c_int),
        ("removed_barrier", ctypes.c_char_p),
        ("offsets", ctypes.c_void_p),
    )


@functools.cache
def library():
    # Made global, so that the emulator finds the extension's table of kernels.
    ctypes.CDLL(_C.__file__, ctypes.RTLD_GLOBAL)
    emulator = ctypes.CDLL(str(LIBRARY))
    emulator.barriers_reached.restype = ctypes.c_char_p
    emulator.launch_count.restype = ctypes.c_int64
    return emulator


def emulate(
    seed=0,
    *,
    order=None,
    architecture=None,
    only_blocks=0,
    removed_barrier="",
    offsets=None,
):
    """What is not given is drawn for each launch, so equal bits show that none of it matters."""
    settings = Settings(
        seed,
        ORDERS.index(order) if order else -1,
        ARCHITECTURES.index(architecture) if architecture else -1,
        only_blocks,
        removed_barrier.encode(),
        None if offsets is None else offsets.data_ptr(),
    )
    library().emulate(ctypes.byref(settings))


def barriers_reached():
    return set(library().barriers_reached().decode().split())


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        is_light = not any(map(item.get_closest_marker, ["slow", "once", "cpu_only"]))
        return item.path.name.startswith("emulated_") or (
            parameters.get("device") == "cpu" and is_light
        )

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True)
def _emulated(request):
    emulate(zlib.crc32(request.node.nodeid.encode()))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{library().launch_count()} emulated launches")
