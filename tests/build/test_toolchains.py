"""Which GPU toolchain a build chooses, and the commands that it then runs."""

from pathlib import Path

import pytest

from torch_ext_build import BuildError, gpu
from torch_ext_build.gpu.toolchain import TorchFlavour

CPU_TORCH = TorchFlavour()
CUDA_TORCH = TorchFlavour(cuda="13.0")
ROCM_TORCH = TorchFlavour(hip="6.4.43482", architectures=("gfx90a", "gfx1100"))

KERNEL, BINDING, LINK = "csrc/cuda/gcd.cu.o", "csrc/cuda/gcd.cpp.o", "_C.so"


def values(command, flag):
    """What follows each `flag`, whether attached or as the next word."""
    return [
        word.removeprefix(flag) or command[index + 1]
        for index, word in enumerate(command)
        if word.startswith(flag)
    ]


def test_a_cpu_torch_gets_no_gpu_kernels_beside_any_toolkit(machine):
    machine.nvcc("bin/nvcc")
    machine.program("opt/dtk/bin/hipcc")
    assert gpu.choose("", CPU_TORCH) == (None, "torch is a CPU-only build")
    assert not [name for name in machine.build(CPU_TORCH) if "cuda" in name]


def test_none_overrides_a_matching_toolkit(machine):
    machine.nvcc("bin/nvcc")
    assert KERNEL not in machine.build(CUDA_TORCH, "none")


@pytest.mark.parametrize(
    ("setting", "flavour", "message"),
    [
        ("metal", CPU_TORCH, "TORCH_EXT_GPU is metal; choose auto, cuda, hip, dtk or none"),
        ("cuda", CPU_TORCH, "need a CUDA build of torch, but torch is a CPU-only build"),
        ("cuda", ROCM_TORCH, "need a CUDA build of torch, but torch is a ROCm 6.4"),
        ("hip", CUDA_TORCH, "need a ROCm build of torch, but torch is a CUDA 13.0 build"),
        ("dtk", CPU_TORCH, "need Hygon's build of torch, but torch is a CPU-only build"),
        ("cuda", CUDA_TORCH, "there is no nvcc on the PATH .* Set CUDA_HOME"),
        ("hip", ROCM_TORCH, "there is no hipcc in .*/opt/rocm/bin. Set ROCM_HOME"),
        ("dtk", ROCM_TORCH, "there is no DTK in .*/opt/dtk; set DTK_ROOT"),
    ],
)
def test_asking_for_what_is_not_there_is_an_error(machine, setting, flavour, message):
    with pytest.raises(BuildError, match=message):
        gpu.choose(setting, flavour)


@pytest.mark.parametrize(
    ("setting", "flavour", "message"),
    [("cuda", CUDA_TORCH, "nvcc is CUDA 12.4"), ("hip", ROCM_TORCH, "hipcc is ROCm 5.7")],
)
def test_a_mismatched_toolkit_is_an_error_only_when_asked_for(machine, setting, flavour, message):
    machine.nvcc("bin/nvcc", release="12.4")
    machine.program("opt/rocm/bin/hipcc", "HIP version: 5.7.31921")
    with pytest.raises(BuildError, match=message):
        gpu.choose(setting, flavour)
    toolchain, why = gpu.choose("auto", flavour)
    assert toolchain is None and message in why


def test_cuda_builds_with_no_gpu_visible(machine):
    nvcc = machine.nvcc("usr/local/cuda/bin/nvcc")
    commands = machine.build(CUDA_TORCH)
    assert commands[KERNEL][0] == str(nvcc)
    assert set(values(commands[KERNEL], "-gencode=")) == {
        "arch=compute_75,code=[sm_75]",
        "arch=compute_80,code=[compute_80,sm_100,sm_120,sm_80,sm_90]",
    }
    assert "-DNDEBUG" not in commands[KERNEL]
    assert str(machine.root / "usr/local/cuda/include") in values(commands[BINDING], "-isystem")
    assert {"cudart", "c10_cuda", "torch_cuda"} <= set(values(commands[LINK], "-l"))


def test_default_architectures_follow_an_older_toolkit_and_gpu(machine):
    machine.nvcc("bin/nvcc", release="12.1", architectures=(60, 70, 75, 80, 90))
    toolchain, _ = gpu.choose("auto", TorchFlavour(cuda="12.4", visible=("sm_70",)))
    assert set(toolchain.architectures) == {"sm_70", "sm_75", "sm_80", "sm_90", "compute_80"}


@pytest.mark.parametrize("asked", ["8.6;9.0+PTX", " 8.6  9.0+PTX;", "8.6,Hopper"])
def test_the_architecture_list_is_obeyed(machine, monkeypatch, asked):
    machine.nvcc("bin/nvcc")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", asked)
    toolchain, _ = gpu.choose("cuda", CUDA_TORCH)
    assert set(toolchain.architectures) == {"sm_86", "sm_90", "compute_80"}


@pytest.mark.parametrize("asked", ["sm_90", "native"])
def test_an_unusable_architecture_list_is_an_error(machine, monkeypatch, asked):
    machine.nvcc("bin/nvcc")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", asked)
    with pytest.raises(BuildError, match=f"TORCH_CUDA_ARCH_LIST is {asked}"):
        gpu.choose("auto", CUDA_TORCH)


def test_a_wrapper_on_the_path_leads_to_its_toolkit(machine):
    nvcc = machine.nvcc("toolkit/bin/nvcc")
    machine.program("bin/nvcc").write_text(f"#!/bin/sh\nexec '{nvcc}' \"$@\"\n")
    assert gpu.choose("cuda", CUDA_TORCH)[0].root == machine.root / "toolkit"


def test_the_matching_toolkit_is_chosen_unless_cuda_home_names_one(machine, monkeypatch):
    machine.nvcc("bin/nvcc", release="12.4")
    machine.nvcc("usr/local/cuda-13.1/bin/nvcc", release="13.1")
    assert gpu.choose("cuda", CUDA_TORCH)[0].root.name == "cuda-13.1"
    monkeypatch.setenv("CUDA_HOME", str(machine.root))
    with pytest.raises(BuildError, match="nvcc is CUDA 12.4"):
        gpu.choose("cuda", CUDA_TORCH)


def test_strict_builds_make_warnings_and_spills_errors(machine, monkeypatch):
    machine.nvcc("bin/nvcc")
    strict = {"-Werror=all-warnings", "-Xptxas=--warn-on-spills"}
    assert not strict & set(machine.build(CUDA_TORCH)[KERNEL])
    monkeypatch.setenv("TORCH_EXT_STRICT", "1")
    assert strict <= set(machine.build(CUDA_TORCH)[KERNEL])


def test_rocm_compiles_a_translation_and_leaves_the_sources_alone(machine):
    hipcc = machine.program("opt/rocm/bin/hipcc", "HIP version: 6.4.43484")
    sources = {path: path.read_text() for path in Path("csrc").rglob("*.*")}
    commands = machine.build(ROCM_TORCH)

    kernel = commands[KERNEL]
    assert kernel[0] == str(hipcc) and "-DUSE_ROCM=1" in kernel
    assert values(kernel, "--offload-arch=") == ["gfx90a", "gfx1100"]
    translated = Path(values(kernel, "-c")[0]).read_text()
    assert "hipStream_t" in translated and '#include "cuda/vendor.h"' in translated
    assert "std::min" in Path(values(commands["csrc/cuda/scan.cu.o"], "-c")[0]).read_text()
    assert "hip_runtime.h" in Path(values(kernel, "-I")[0], "cuda/vendor.h").read_text()
    assert "c10/hip/HIPStream.h" in Path(values(commands[BINDING], "-c")[0]).read_text()
    assert {"amdhip64", "c10_hip", "torch_hip"} <= set(values(commands[LINK], "-l"))
    assert {path: path.read_text() for path in Path("csrc").rglob("*.*")} == sources


def test_rocm_architectures_come_from_the_setting_then_the_gpu(machine, monkeypatch):
    machine.program("opt/rocm/bin/hipcc")
    flavour = TorchFlavour(hip="6.4", architectures=("gfx90a",), visible=("gfx1100",))
    assert list(gpu.choose("hip", flavour)[0].architectures) == ["gfx1100"]
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx906;gfx942")
    assert list(gpu.choose("hip", flavour)[0].architectures) == ["gfx906", "gfx942"]


@pytest.mark.parametrize("variable", ["DTK_ROOT", "DTKROOT", None])
def test_dtk_under_a_rocm_style_torch_takes_the_hip_route(machine, monkeypatch, variable):
    root = "dtk-25.04" if variable else "opt/dtk"
    hipcc = machine.program(f"{root}/bin/hipcc", "HIP version: 5.7.24")
    machine.program("opt/rocm/bin/hipcc")
    if variable:
        monkeypatch.setenv(variable, str(machine.root / root))
    commands = machine.build(ROCM_TORCH)

    assert machine.plan.gpu.name == "dtk"
    assert commands[KERNEL][0] == str(hipcc) and "-DTORCH_EXT_DTK" in commands[KERNEL]
    assert values(commands[KERNEL], "--offload-arch=") == ["gfx906"]
    assert values(commands[KERNEL], "-c")[0].endswith("gcd.hip")
    assert str(machine.root / root / "lib") in values(commands[LINK], "-L")


@pytest.mark.parametrize(
    ("nvcc_folder", "cuda_folder"),
    [
        ("opt/dtk/cuda/bin", "cuda"),
        ("opt/dtk/cuda/cuda-12/bin", "cuda/cuda-12"),
        ("bin", "cuda"),
    ],
)
def test_dtk_under_a_cuda_style_torch_uses_its_nvcc(machine, monkeypatch, nvcc_folder, cuda_folder):
    machine.nvcc("bin/nvcc")
    nvcc = machine.nvcc(f"{nvcc_folder}/nvcc")
    clang = machine.program("opt/dtk/llvm/bin/clang++")
    monkeypatch.setenv("HYGON_ARCH", "gfx928")
    commands = machine.build(TorchFlavour(cuda="11.8"))

    root, kernel, link = machine.root / "opt/dtk", commands[KERNEL], commands[LINK]
    assert kernel[:3] == [str(nvcc), "-ccbin", str(clang)]
    assert "csrc/cuda/gcd.cu" in kernel
    assert values(kernel, "-arch=") == ["gfx928"] and values(kernel, "-std=") == ["c++17"]
    assert {"-fPIC", "-Wno-error=return-type", "-Wno-error=unused-private-field"} <= set(
        values(kernel, "-Xcompiler=")
    )
    assert not [word for word in kernel if word.startswith(("-rdc", "-dc", "--reloc", "-gencode"))]
    for command in (kernel, commands[BINDING]):
        includes = set(map(Path, values(command, "-isystem")))
        assert {root / "include", root / cuda_folder / "include"} <= includes
    assert {root / "lib", root / cuda_folder / "lib64"} <= set(map(Path, values(link, "-L")))
    assert "cudart" in values(link, "-l")
    assert not {"cudadevrt", "cudnn"} & set(values(link, "-l"))


def test_a_dtk_without_its_compiler_is_an_error(machine):
    machine.program("opt/dtk/llvm/bin/clang++")
    with pytest.raises(BuildError, match="there is no nvcc in .*/opt/dtk/cuda/bin or on the PATH"):
        gpu.choose("auto", CUDA_TORCH)
