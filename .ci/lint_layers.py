"""Fails if a file under csrc/ includes a header that its folder may not use."""

import sys
from collections.abc import Iterator
from pathlib import Path

from torch_ext_build.sources import CSRC, includes, is_torch_header

# A folder may use itself and the rows above. csrc/hip is the other vendors' half of csrc/cuda.
LAYERS = [
    ["math"],
    ["plan"],
    ["cpu", "cuda", "hip"],
    ["ops"],
    ["comm/schedule"],
    ["comm/shm"],
    ["comm/transport"],
    ["comm/faults"],
    ["comm/engine"],
    ["comm/c10d"],
    ["python"],
]
ROWS = {folder: row for row, folders in enumerate(LAYERS) for folder in folders}
PARTNERS = {"cuda", "hip"}

WITHOUT_TORCH = {"math", *(folder for folder in ROWS if folder.startswith("comm/"))} - {"comm/c10d"}


def layer_of(file: Path) -> str | None:
    folders = (name for name in ROWS if file.resolve().is_relative_to(CSRC.resolve() / name))
    return next(folders, None)


def may_use(layer: str, header: Path | str) -> bool:
    if isinstance(header, str):
        return not (layer in WITHOUT_TORCH and is_torch_header(header))
    other = layer_of(header)
    return other is not None and (
        other == layer or ROWS[other] < ROWS[layer] or {other, layer} == PARTNERS
    )


def faults() -> Iterator[str]:
    for file in sorted(filter(Path.is_file, CSRC.rglob("*"))):
        if (layer := layer_of(file)) is None:
            yield f"{file}: its folder has no row in .ci/lint_layers.py"
            continue
        for header in includes(file):
            if not may_use(layer, header):
                yield f"{file}: csrc/{layer} may not include {header}"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
