"""Loads the compiled extension, and tells what it was built with."""

import importlib
import json
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch

_REBUILD = (
    "In torch_ext's source folder, run: "
    "pip install --force-reinstall --no-deps --no-cache-dir . "
    "(or `make build`, to work in that folder)"
)


@dataclass(frozen=True)
class BuildInfo:
    torch_version: str
    families: tuple[str, ...]  # among gcd, scan, selective_scan and comm
    instruction_sets: tuple[str, ...]  # among baseline, avx2 and avx512
    gpu: str  # none, cuda, hip or dtk
    gpu_architectures: tuple[str, ...]
    gpu_note: str = ""  # which toolkit, or why there is none
    fits_torch: str = ""  # torch_version, but without its "+label" if any label will do


def _read_build_info() -> BuildInfo:
    record = Path(__file__).with_name("_build.json")
    if not record.exists():
        raise ImportError(
            f"torch_ext: the extension in {record.parent} is not built. If torch_ext is "
            f"installed, this source folder hides it: run Python from another folder. {_REBUILD}"
        )
    fields = json.loads(record.read_bytes())
    fields.update({name: tuple(value) for name, value in fields.items() if type(value) is list})
    try:
        return BuildInfo(**fields)
    except TypeError:
        raise ImportError(
            f"torch_ext: the extension was built from other sources than these. {_REBUILD}"
        ) from None


def _load(build: BuildInfo) -> ModuleType:
    # torch's C++ interface has no stable ABI. A mismatch may load and then crash, so check first.
    running = str(torch.__version__)
    if running != build.torch_version and running.partition("+")[0] != build.fits_torch:
        raise ImportError(
            f"torch_ext was built against torch {build.torch_version}, but torch {running} is "
            f"installed, so it must be rebuilt. {_REBUILD}"
        )
    try:
        return importlib.import_module("torch_ext._C")
    except ImportError as error:
        raise ImportError(
            f"torch_ext: the extension does not load ({error}), so it must be rebuilt. {_REBUILD}"
        ) from error


build_info = _read_build_info()
_C = _load(build_info)


def left_out(family: str, name: str) -> RuntimeError:
    """The error for a call of `name`, whose family this build lacks."""
    wanted = ",".join((*build_info.families, family))
    needs = " and torch 2.11 or newer" if family == "comm" else ""
    return RuntimeError(
        f"{name}: this build of torch_ext leaves out the {family} family; "
        f"rebuild it with TORCH_EXT_OPS={wanted}{needs}"
    )


def require(family: str, name: str) -> None:
    """Raises, on behalf of `name`, unless `family` was built."""
    if family not in build_info.families:
        raise left_out(family, name)
