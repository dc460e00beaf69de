"""Which files under csrc/ a build compiles."""

import re
from collections.abc import Collection
from pathlib import Path

from torch_ext_build import BuildError, settings

CSRC = Path("csrc")

# A source belongs to a family when its name, or a folder's above it, starts with a prefix.
FAMILY_PREFIXES = {
    "gcd": ("gcd",),
    "scan": ("scan",),
    "selective_scan": ("selective_scan",),
    "comm": ("comm", "reduce"),
}


def choose_families(setting: str, backend_supported: bool) -> tuple[str, ...]:
    """The families that a value of TORCH_EXT_OPS asks for; by default, all that torch allows."""
    asked = set(settings.split_list(setting.lower()))
    if not asked or asked == {"all"}:
        return tuple(name for name in FAMILY_PREFIXES if name != "comm" or backend_supported)
    if unknown := sorted(asked - FAMILY_PREFIXES.keys()):
        raise BuildError(
            f"TORCH_EXT_OPS names {', '.join(unknown)}; choose among {', '.join(FAMILY_PREFIXES)}"
        )
    if "comm" in asked and not backend_supported:
        raise BuildError(
            "the comm family needs torch 2.11 or newer, built with torch.distributed; "
            "upgrade torch, or set TORCH_EXT_OPS=gcd,scan,selective_scan"
        )
    return tuple(name for name in FAMILY_PREFIXES if name in asked)


def family_of(source: Path) -> str | None:
    """The family of a source, or None for one that every build needs."""
    for part in source.parts:
        for family, prefixes in FAMILY_PREFIXES.items():
            if part.startswith(prefixes):
                return family
    return None


def find(folder: Path, suffix: str, families: Collection[str]) -> list[Path]:
    """The sources under `folder` that these families need."""
    return [
        source
        for source in sorted(folder.rglob(f"*{suffix}"))
        if family_of(source.relative_to(folder.parent)) in (None, *families)
    ]


def includes(file: Path) -> list[Path | str]:
    """What a file includes, under any condition: the project's headers as paths, others by name."""
    names = re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', file.read_text("utf-8"), re.MULTILINE)
    return [
        next(filter(Path.is_file, [file.parent / name, CSRC / name]), None) or name
        for name in names
    ]


def is_torch_header(name: str) -> bool:
    """Python's, and the libraries' that ship in torch's include folder, count too."""
    return name.startswith(("ATen/", "c10/", "fmt/", "gloo/", "pybind11/", "torch/", "Python.h"))


def uses_torch(source: Path) -> bool:
    """Whether it includes a header of torch's, directly or through the project's."""
    seen, pending = {source}, [source]
    while pending:
        for header in includes(pending.pop()):
            if isinstance(header, str):
                if is_torch_header(header):
                    return True
            elif (header := header.resolve()) not in seen:
                seen.add(header)
                pending.append(header)
    return False
