"""NVIDIA's toolkit."""

import re
import shutil
import subprocess
from pathlib import Path

from torch.utils import cpp_extension

from torch_ext_build import BuildError, _compat, settings
from torch_ext_build.gpu.toolchain import (
    Toolchain,
    ToolkitMissing,
    TorchFlavour,
    device_compiler,
    major,
)

INSTALL_PREFIX = Path("/usr/local")

# Machine code also runs on later minor versions, and PTX on everything newer.
DEFAULT_ARCHITECTURES = (75, 80, 90, 100, 120)
# The kernels use no instruction newer than this architecture's, so its PTX serves all later ones.
PTX_ARCHITECTURE = 80

_WAY_OUT = "Set CUDA_HOME to a matching toolkit"


def _ask(nvcc: Path, *arguments: str) -> str:
    return subprocess.run(
        [nvcc, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


def _find_nvcc(torch_cuda: str) -> Path:
    if home := settings.first_path("CUDA_HOME", "CUDA_PATH"):
        candidates = [home / "bin" / "nvcc"]
    else:
        candidates = [Path(path) for path in [shutil.which("nvcc")] if path]
        candidates += sorted(INSTALL_PREFIX.glob("cuda*/bin/nvcc"))

    mismatches = []
    for nvcc in filter(Path.is_file, candidates):
        release = re.search(r"release (\d+\.\d+)", _ask(nvcc, "--version"))
        if release and major(release[1]) == major(torch_cuda):
            return nvcc
        mismatches.append(f"{nvcc} is CUDA {release[1] if release else 'of unknown version'}")
    where = f"in {home}/bin" if home else f"on the PATH or in {INSTALL_PREFIX}/cuda*"
    cause = " and ".join(mismatches) or f"there is no nvcc {where}"
    raise ToolkitMissing(f"torch was built with CUDA {torch_cuda}, but {cause}. {_WAY_OUT}")


def _root_of(nvcc: Path) -> Path:
    # The nvcc on the PATH may be a script outside its toolkit, so let it say where it lives.
    top = re.search(r"^#\$ TOP=(.+)$", _ask(nvcc, "--dryrun", "-c", "probe.cu"), re.MULTILINE)
    return Path(top[1]).resolve() if top else nvcc.parent.parent


def _default_architectures(nvcc: Path, flavour: TorchFlavour) -> list[str]:
    supported = set(map(int, re.findall(r"compute_(\d+)", _ask(nvcc, "--list-gpu-arch"))))
    visible = {int(name.removeprefix("sm_")) for name in flavour.visible}
    too_old = {number for number in visible if number < min(DEFAULT_ARCHITECTURES)}
    chosen = sorted(supported & {*DEFAULT_ARCHITECTURES, *too_old})
    if not chosen:
        raise BuildError(f"{nvcc} lists no usable architecture; set TORCH_CUDA_ARCH_LIST")
    return [f"{n // 10}.{n % 10}{'+PTX' if n == chosen[-1] else ''}" for n in chosen]


def _targets(nvcc: Path, flavour: TorchFlavour) -> list[str]:
    """As nvcc names them: sm_90 is machine code, and compute_90 is PTX."""
    asked = settings.items("TORCH_CUDA_ARCH_LIST")
    if asked == ["native"] and not flavour.visible:
        raise BuildError("TORCH_CUDA_ARCH_LIST is native, but no GPU is visible")
    names = ";".join(asked or _default_architectures(nvcc, flavour))
    try:
        flags = _compat.cuda_architecture_flags(names)
    except ValueError as error:
        raise BuildError(f"TORCH_CUDA_ARCH_LIST is {names}: {error}") from None
    return [flag.rpartition("code=")[2] for flag in flags]


def _group_by_ptx(targets: list[str]) -> dict[str, list[str]]:
    """Each PTX to compile, and the targets made from it. Most of nvcc's time goes into the PTX."""
    groups: dict[str, list[str]] = {}
    for target in targets:
        kind, _, number = target.partition("_")
        # A target with a suffix, as in sm_90a, is asked for as it is.
        ptx = f"compute_{min(int(number), PTX_ARCHITECTURE) if number.isdigit() else number}"
        groups.setdefault(ptx, []).append(ptx if kind == "compute" else target)
    return {ptx: sorted(set(group)) for ptx, group in groups.items()}


def _host_compiler_flags() -> list[str]:
    words = settings.words("CXX")
    compilers = [word for word in words if Path(word).name not in ("ccache", "sccache")]
    return ["-ccbin", compilers[0]] if compilers else []


def find(flavour: TorchFlavour) -> Toolchain:
    if not flavour.cuda:
        raise BuildError(f"CUDA kernels need a CUDA build of torch, but torch is {flavour}")
    nvcc = _find_nvcc(flavour.cuda)
    root = _root_of(nvcc)
    extension = _compat.cuda_extension(root)
    # Torch's own headers are given only to the sources that include them.
    headers = [path for path in extension.include_dirs if path not in cpp_extension.include_paths()]
    groups = _group_by_ptx(_targets(nvcc, flavour))
    return Toolchain(
        name="cuda",
        root=root,
        architectures=[target for group in groups.values() for target in group],
        compiler=[
            *device_compiler(nvcc),
            *_host_compiler_flags(),
            *cpp_extension.COMMON_NVCC_FLAGS,
            *(f"-gencode=arch={ptx},code=[{','.join(group)}]" for ptx, group in groups.items()),
            # Fused in one inlined copy of an operator and not in another, a multiply and an add
            # would make a scan's bits depend on its layout.
            "--fmad=false",
            "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall",
        ],
        strict_flags=["-Werror=all-warnings", "-Xcompiler=-Werror", "-Xptxas=--warn-on-spills"],
        defines=[],
        include_dirs=[Path(path) for path in headers],
        library_dirs=[Path(path) for path in extension.library_dirs],
        libraries=extension.libraries,
    )
