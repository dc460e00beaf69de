"""Turns a build's settings into compiler and linker commands."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch_ext_build import cpu, sources
from torch_ext_build.gpu import hipify
from torch_ext_build.gpu.toolchain import Toolchain
from torch_ext_build.ninja import Step, compile_step
from torch_ext_build.sources import CSRC

MODULE = CSRC / "python" / "module.cpp"
GPU_SOURCES = CSRC / "cuda"

_HOST_FLAGS = [
    *("-O2", "-DNDEBUG", "-fPIC", "-Wall", "-fvisibility=hidden", "-fvisibility-inlines-hidden"),
    # Without this, at::parallel_for compiles and runs on one thread.
    "-fopenmp",
    # Contraction would fuse a multiply and an add on some processors only, and change the bits.
    "-ffp-contract=off",
]


def _system_includes(folders: Iterable[Path]) -> list[str]:
    # Naming /usr/include again would break the standard library's #include_next.
    wanted = [folder for folder in dict.fromkeys(folders) if folder != Path("/usr/include")]
    return [word for folder in wanted for word in ("-isystem", str(folder))]


@dataclass(frozen=True)
class Plan:
    folder: Path  # for objects
    families: Sequence[str]
    machine: str
    compiler: Sequence[str]
    standard: str
    include_dirs: Sequence[Path]
    defines: Sequence[str] = ()
    library_dirs: Sequence[Path] = ()
    libraries: Sequence[str] = ()
    gpu: Toolchain | None = None
    strict: bool = False  # GPU kernels: warnings and register spills are errors
    sanitizers: str = ""  # host code: the value of -fsanitize=
    compile_flags: Sequence[str] = ()  # the user's, which come last and so prevail
    link_flags: Sequence[str] = ()

    @property
    def library(self) -> Path:
        return self.folder / "_C.so"

    @property
    def _sanitize(self) -> list[str]:
        flags = [f"-fsanitize={self.sanitizers}", "-fno-sanitize-recover=all", "-O1", "-g1"]
        return flags if self.sanitizers else []

    def _torch_flags(self, source: Path) -> list[str]:
        if sources.uses_torch(source):
            return [*_system_includes(self.include_dirs), *self.defines]
        # The command is then the same for each torch and Python, so ccache compiles it only once.
        return [define for define in self.defines if "_GLIBCXX_USE_CXX11_ABI" in define]

    def _host_step(
        self, source: Path, output: str, flags: Sequence[str], translation: Path | None = None
    ) -> Step:
        command = [*self.compiler, f"-std={self.standard}", *_HOST_FLAGS, *flags, f"-I{CSRC}"]
        command += [*self._torch_flags(source), *self.compile_flags]
        return compile_step(command, translation or source, self.folder / output)

    def host_steps(self) -> Iterator[Step]:
        for source in sources.find(CSRC, ".cpp", self.families):
            if source.is_relative_to(cpu.KERNELS) or source.is_relative_to(GPU_SOURCES):
                continue
            # Only the module is told, so that a change of families recompiles nothing else.
            told = self.families if source == MODULE else ()
            defines = [f"-DTORCH_EXT_WITH_{family.upper()}" for family in told]
            yield self._host_step(source, f"{source}.o", [*defines, *self._sanitize])

    def cpu_kernel_steps(self) -> Iterator[Step]:
        for name, isa_flags in cpu.instruction_sets(self.machine).items():
            flags = [*cpu.KERNEL_FLAGS, *isa_flags, f"-DTORCH_EXT_ISA={name}"]
            if self.sanitizers and cpu.can_run(name):
                flags += [*self._sanitize, *cpu.SANITIZED_KERNEL_FLAGS]
            for source in sources.find(cpu.KERNELS, ".cpp", self.families):
                for suffix, macros in cpu.variants(source).items():
                    yield self._host_step(source, f"{source}{suffix}.{name}.o", [*flags, *macros])

    def gpu_steps(self) -> Iterator[Step]:
        if (gpu := self.gpu) is None:
            return
        flags = [*gpu.defines, *_system_includes(gpu.include_dirs)]
        translated = {}
        if gpu.hipify:
            tree = self.folder / "hipified"
            translated = hipify.translate(GPU_SOURCES, tree / GPU_SOURCES.name)
            flags.append(f"-I{tree}")

        # No NDEBUG here: kernels report bad values through device-side assertions.
        compiler = [*gpu.compiler, f"-std={gpu.standard or self.standard}", "-O3", *flags]
        compiler += [f"-I{CSRC}", *(gpu.strict_flags if self.strict else [])]
        for source in sources.find(GPU_SOURCES, ".cu", self.families):
            command = [*compiler, *self._torch_flags(source)]
            yield compile_step(command, translated.get(source, source), self.folder / f"{source}.o")
        for source in sources.find(GPU_SOURCES, ".cpp", self.families):
            host_flags = [*flags, *self._sanitize]
            yield self._host_step(source, f"{source}.o", host_flags, translated.get(source))

    def steps(self) -> list[Step]:
        # The linker keeps the first copy of an inline function, so wide instructions come last.
        compiles = [*self.host_steps(), *self.gpu_steps(), *self.cpu_kernel_steps()]
        objects = [step.output for step in compiles]
        folders = [*self.library_dirs, *(self.gpu.library_dirs if self.gpu else ())]
        libraries = [*self.libraries, *(self.gpu.libraries if self.gpu else ())]
        link = [*self.compiler, "-shared", "-fopenmp", *map(str, objects), "-o", str(self.library)]
        link += [f"-L{folder}" for folder in dict.fromkeys(folders)]
        link += [f"-l{name}" for name in dict.fromkeys(libraries)]
        link += [*self._sanitize, *self.link_flags]
        # They also take the longest, so they start first.
        return [*reversed(compiles), Step(self.library, objects, link)]
