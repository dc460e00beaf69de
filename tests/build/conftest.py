"""A small project and mock toolkits, whose programs record how the real build calls them."""

from pathlib import Path

import pytest

from torch_ext_build import command, gpu, ninja
from torch_ext_build.gpu import cuda, dtk, rocm

SOURCES = {
    "python/module.cpp": "",
    "ops/gcd.cpp": "",
    "ops/scan_autograd.cpp": "",
    "comm/backend.cpp": "",
    "cpu/kernels/gcd.cpp": "",
    "cpu/kernels/reduce.cpp": "",
    "cpu/kernels/scan/sum.cpp": "",
    "cuda/gcd.cpp": "#include <c10/cuda/CUDAStream.h>\n",
    "cuda/gcd.cu": '#include "cuda/vendor.h"\nvoid f(cudaStream_t s) { k<<<1, 1, 0, s>>>(); }\n',
    "cuda/scan.cu": "long smaller = std::min(a, b);\n",
    "cuda/vendor.h": "#include <cuda_runtime.h>\n",
    "hip/vendor.h": "// written for HIP\n",
}

SETTINGS = """
CUDA_HOME CUDA_PATH CXXFLAGS DTKROOT DTK_ROOT HYGON_ARCH LDFLAGS PYTORCH_NVCC PYTORCH_ROCM_ARCH
ROCM_HOME ROCM_PATH TORCH_CUDA_ARCH_LIST TORCH_EXT_OPS TORCH_EXT_SANITIZE TORCH_EXT_STRICT
"""

PROGRAM = """#!/bin/sh
case $1 in
  --version) echo '{banner}'; exit ;;
  --dryrun) echo '#$ TOP={folder}/..' >&2; exit ;;
  --list-gpu-arch) echo '{architectures}'; exit ;;
esac
(IFS='|'; echo "$0|$*") >> '{log}'
for argument; do
  [ "$previous" = -o ] && : > "$argument"
  previous=$argument
done
"""


class MockMachine:
    def __init__(self, root):
        self.root = root
        self.log = root / "commands"

    def program(self, path, banner="", architectures=""):
        program = self.root / path
        program.parent.mkdir(parents=True, exist_ok=True)
        fields = {"banner": banner, "architectures": architectures, "folder": program.parent}
        program.write_text(PROGRAM.format(log=self.log, **fields))
        program.chmod(0o755)
        return program

    def nvcc(self, path, release="13.0", architectures=(75, 80, 86, 90, 100, 120)):
        listed = " ".join(f"compute_{number}" for number in architectures)
        return self.program(path, f"Cuda compilation tools, release {release}, V0", listed)

    def build(self, flavour, setting="auto"):
        """The commands that one build ran, by the name of the file that each one wrote."""
        self.log.write_text("")
        self.plan = command.make_plan(command.extension(), gpu.choose(setting, flavour)[0])
        ninja.run(self.plan.steps(), self.plan.folder)
        commands = [line.split("|") for line in self.log.read_text().splitlines()]
        return {
            str(Path(words[words.index("-o") + 1]).relative_to(self.plan.folder)): words
            for words in commands
        }


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with a mock c++, the real ninja and no GPU toolkit."""
    machine = MockMachine(tmp_path / "with space")
    project = machine.root / "project"
    for name, text in SOURCES.items():
        source = project / "csrc" / name
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text(text)
    monkeypatch.chdir(project)

    programs = machine.program("bin/c++").parent
    (programs / "ninja").symlink_to(ninja.find())
    monkeypatch.setenv("PATH", str(programs))
    for name in ["CXX", *SETTINGS.split()]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cuda, "INSTALL_PREFIX", machine.root / "usr/local")
    monkeypatch.setattr(rocm, "DEFAULT_ROOT", machine.root / "opt/rocm")
    monkeypatch.setattr(dtk, "DEFAULT_ROOT", machine.root / "opt/dtk")
    return machine
