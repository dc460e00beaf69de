"""Which objects a build compiles, in what order it links them, and when it compiles again."""

import os
from pathlib import Path

import pytest
import torch
from setuptools import Distribution

from torch_ext_build import BuildError, command, ninja, sources
from torch_ext_build.gpu.toolchain import TorchFlavour

CPU_TORCH = TorchFlavour()


def test_a_family_brings_its_sources_and_the_shared_ones(machine, monkeypatch):
    machine.nvcc("bin/nvcc")
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setenv("TORCH_EXT_OPS", "scan")
    commands = machine.build(TorchFlavour(cuda="13.0"))
    assert set(commands) == {
        "csrc/python/module.cpp.o",
        "csrc/ops/scan_autograd.cpp.o",
        "csrc/cpu/kernels/scan/sum.cpp.baseline.o",
        "csrc/cuda/scan.cu.o",
        "_C.so",
    }
    told = [word for words in commands.values() for word in words if "TORCH_EXT_WITH" in word]
    assert told == ["-DTORCH_EXT_WITH_SCAN"]


@pytest.mark.parametrize("setting", ["gcd,scan", "scan gcd", " GCD; scan, "])
def test_families_are_read_as_people_type_them(setting):
    assert sources.choose_families(setting, backend_supported=True) == ("gcd", "scan")


def test_an_unknown_family_is_an_error():
    with pytest.raises(
        BuildError, match="names cumsum; choose among gcd, scan, selective_scan, comm"
    ):
        sources.choose_families("gcd,cumsum", backend_supported=True)


def test_an_old_torch_gets_the_ops_alone():
    assert sources.choose_families("", backend_supported=False) == ("gcd", "scan", "selective_scan")
    with pytest.raises(BuildError, match="the comm family needs torch 2.11"):
        sources.choose_families("comm", backend_supported=False)


def test_wide_instructions_stay_in_their_objects_and_are_linked_last(machine, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    commands = machine.build(CPU_TORCH)
    folder = f"{machine.plan.folder}/"
    linked = [word.removeprefix(folder) for word in commands["_C.so"] if word.endswith(".o")]
    widths = [("-mavx2" in commands[name]) + ("-mavx512f" in commands[name]) for name in linked]
    assert widths == sorted(widths)
    assert widths == [{".avx2": 1, ".avx512": 2}.get(Path(n).suffixes[-2], 0) for n in linked]
    assert set(widths) == {0, 1, 2}


def test_sanitizers_reach_all_but_the_kernels_that_cannot_run(machine, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX2")
    monkeypatch.setenv("TORCH_EXT_SANITIZE", "address")
    commands = machine.build(CPU_TORCH)
    plain = {name for name, words in commands.items() if "-fsanitize=address" not in words}
    assert plain and plain == {name for name in commands if name.endswith(".avx512.o")}


def test_only_what_changed_is_compiled_again(machine):
    machine.program("opt/rocm/bin/hipcc")
    rocm_torch = TorchFlavour(hip="6.4", architectures=("gfx90a",))
    machine.build(rocm_torch)
    assert not machine.build(rocm_torch)
    Path("csrc/cuda/scan.cu").write_text("int changed;\n")
    assert set(machine.build(rocm_torch)) == {"csrc/cuda/scan.cu.o", "_C.so"}


def test_a_changed_header_recompiles_its_users(tmp_path):
    compiler = os.environ.get("CXX", "c++").split()
    header, source, output = tmp_path / "a $b.h", tmp_path / "a.cpp", tmp_path / "a.o"
    header.write_text("int value = 1;\n")
    source.write_text(f'#include "{header.name}"\n')
    steps = [ninja.compile_step(compiler, source, output)]
    ninja.run(steps, tmp_path)
    built = output.stat().st_mtime_ns
    ninja.run(steps, tmp_path)
    assert output.stat().st_mtime_ns == built

    header.write_text("#error changed\n")
    os.utime(header, ns=(built + 10**9,) * 2)
    with pytest.raises(BuildError, match="the build failed"):
        ninja.run(steps, tmp_path)


def test_an_environment_that_is_not_activated_still_supplies_ninja(machine, monkeypatch):
    python = machine.program("venv/bin/python")
    (machine.root / "bin" / "ninja").rename(python.with_name("ninja"))
    monkeypatch.setattr("sys.executable", str(python))
    assert "_C.so" in machine.build(CPU_TORCH)


@pytest.mark.parametrize(
    ("missing", "message"),
    [("c++", "needs a C.. compiler, and c.. was not found. Install g"), ("ninja", "install ninja")],
)
def test_a_missing_tool_is_named(machine, monkeypatch, missing, message):
    monkeypatch.setattr("sys.executable", str(machine.root / "bin" / "python"))
    (machine.root / "bin" / missing).unlink()
    with pytest.raises(BuildError, match=message):
        command.BuildExtension(Distribution({"ext_modules": [command.extension()]})).run()


def test_only_sources_that_include_torch_are_told_where_it_is(machine):
    """Any other object then serves every torch release."""
    machine.nvcc("bin/nvcc")
    Path("csrc/ops/call.h").write_text('#include "../ops/call.h"\n# include <ATen/ATen.h>\n')
    Path("csrc/ops/gcd.cpp").write_text('#include <vector>\n#include "ops/call.h"\n')
    commands = machine.build(TorchFlavour(cuda="13.0"))
    headers = str(Path(torch.__file__).with_name("include"))
    told = {name for name, words in commands.items() if headers in words}
    assert told == {"csrc/ops/gcd.cpp.o", "csrc/cuda/gcd.cpp.o"}


@pytest.mark.parametrize(("version", "is_named"), [("2.16.1", False), ("2.17.0a0+abc", True)])
def test_a_failure_on_a_later_torch_names_the_supported_ones(
    machine, monkeypatch, version, is_named
):
    monkeypatch.setattr(torch, "__version__", version)
    machine.program("bin/c++").write_text("#!/bin/sh\nexit 1\n")
    with pytest.raises(BuildError, match="the build failed") as failure:
        command.compile_library(command.make_plan(command.extension(), None))
    assert ("supports torch 2.11 to 2.16" in str(failure.value)) == is_named


def test_too_old_a_torch_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.4.1")
    with pytest.raises(BuildError, match="2.4.1 is too old: .* ops alone from 2.5"):
        command.setup_arguments()
