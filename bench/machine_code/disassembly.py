"""Reads kernels out of object files, with the vendors' disassemblers."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

# The units that instructions compete for. The first pattern that an opcode matches decides.
UNITS = {
    "float64": r"D(ADD|MUL|FMA|SETP|MNMX)|(F2F|F2I|I2F|FRND)\..*64|MUFU\..*64|v_.*_f64",
    "special": r"MUFU|F2F\.|F2I\b|I2F\b|POPC|FLO|v_(exp|log|rcp)_",
    "float32": r"F(ADD|MUL|FMA)|H(ADD|MUL|FMA)2|v_(pk_)?(add|sub|subrev|mul|fma|fmac)_f32",
    "shared": r"LDS\b|STS\b|ds_",
    "local": r"LDL|STL|scratch_|buffer_",
    "global": r"LDG|STG|global_|flat_",
    "control": r"U|B[A-Z]|CALL|RET|EXIT|NOP|LDC|S2U?R|R2UR|DEPBAR|WARPSYNC|YIELD|NANOSLEEP|s_",
    "multiply": r"IMAD|v_m(ul|ad)_",
    "logic": r"",  # Integer sums, bits, comparisons and selections.
}


@functools.cache
def unit_of(opcode: str) -> str:
    return next(unit for unit, pattern in UNITS.items() if re.match(pattern, opcode))


@dataclass(frozen=True)
class Instruction:
    address: int
    opcode: str
    target: int | None  # Of a branch.
    falls_through: bool

    @property
    def unit(self) -> str:
        return unit_of(self.opcode)

    @property
    def shared_access(self) -> tuple[str, int] | None:
        """Whether it reads or writes shared memory, and how many bytes."""
        if self.unit != "shared":
            return None
        bits = re.search(r"[._][UuSiBb]?(8|16|32|64|128)(_|$)", self.opcode)
        kind = "read" if re.match("LDS|ds_read", self.opcode) else "write"
        return kind, int(bits[1]) // 8 if bits else 4


@dataclass(frozen=True)
class Kernel:
    name: str
    architecture: str
    registers: int
    stack_bytes: int
    code: list[Instruction]


def _output(*command: str | Path, stdin: str = "") -> str:
    # cuobjdump runs nvdisasm, which lies beside it.
    path = os.pathsep.join([str(Path(command[0]).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path}
    return subprocess.check_output(command, text=True, input=stdin, env=environment)


def _find(program: str, *folders: Path) -> Path:
    found = shutil.which(program, path=os.pathsep.join(map(str, folders))) or shutil.which(program)
    if found is None:
        raise SystemExit(f"{program} is neither on the PATH nor in {', '.join(map(str, folders))}")
    return Path(found)


@functools.cache
def _demangled(name: str) -> str:
    return re.sub(r"torch_ext::(gpu::)?|\(anonymous namespace\)::", "", _output("c++filt", name))


def nvidia_kernels(path: Path, toolkit: Path) -> list[Kernel]:
    triton = importlib.util.find_spec("triton")
    wheels = [Path(triton.origin).parent / "backends/nvidia/bin"] if triton else []
    cuobjdump = _find("cuobjdump", toolkit / "bin", *wheels)
    resources = {}
    for part in _output(cuobjdump, "-res-usage", path).split("arch = ")[1:]:
        for name, *figures in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", part):
            resources[part.split()[0], name] = map(int, figures)

    kernels = []
    for part in _output(cuobjdump, "-sass", path).split("code for ")[1:]:
        architecture = part.split()[0]
        for text in part.split("Function : ")[1:]:
            code = []
            for address, guard, opcode, rest in re.findall(
                r"/\*([0-9a-f]{4,})\*/ +(@\S+ )?([\w.]+)([^;]*);", text
            ):
                # Before sm_90, a loop with a long way back ends in a guarded CALL over a BRA.
                is_branch = opcode.startswith("BRA") or (opcode.startswith("CALL.REL") and guard)
                opcode = "BRA" if is_branch else opcode
                ends = (is_branch or opcode.startswith(("EXIT", "RET"))) and not guard
                target = int(re.findall(r"0x\w+", rest)[-1], 16) if is_branch else None
                if guard != "@!PT ":  # Never true: padding that the assembler adds.
                    code.append(
                        Instruction(int(address, 16), opcode, target, "," in rest or not ends)
                    )
            name = text.split()[0]
            kernels.append(
                Kernel(_demangled(name), architecture, *resources[architecture, name], code)
            )
    return kernels


def amd_kernels(path: Path, toolkit: Path, architecture: str) -> list[Kernel]:
    objcopy, bundler, objdump, readelf = (
        _find(program, toolkit / "llvm/bin", toolkit / "clang/bin")
        for program in ("llvm-objcopy", "clang-offload-bundler", "llvm-objdump", "llvm-readelf")
    )
    with tempfile.TemporaryDirectory() as folder:
        bundle, binary = Path(folder, "bundle"), Path(folder, "binary")
        _output(objcopy, f"--dump-section=.hip_fatbin={bundle}", path, Path(folder, "copy"))
        target = f"--targets=hipv4-amdgcn-amd-amdhsa--{architecture}"
        _output(
            bundler, "--unbundle", "--type=o", target, f"--input={bundle}", f"--output={binary}"
        )
        notes, listing = _output(readelf, "--notes", binary), _output(objdump, "-d", binary)

    kernels = []
    pattern = r"\.private_segment_fixed_size: +(\d+).*?\.symbol: +(\S+)\.kd.*?\.vgpr_count: +(\d+)"
    for stack_bytes, name, registers in re.findall(pattern, notes, re.DOTALL):
        text = listing.partition(f"<{name}>:")[2].partition("\n\n")[0]
        lines = re.findall(r"^\s+(\w+).*// ([0-9A-F]+):.*?(?:\+(0x\w+)>)?$", text, re.MULTILINE)
        start = int(lines[0][1], 16)
        code = [
            Instruction(
                int(address, 16) - start,
                opcode,
                int(target, 16) if target else None,
                opcode not in ("s_branch", "s_endpgm"),
            )
            for opcode, address, target in lines
        ]
        kernels.append(
            Kernel(_demangled(name), architecture, int(registers), int(stack_bytes), code)
        )
    return kernels
