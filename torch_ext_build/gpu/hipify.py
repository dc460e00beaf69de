"""Translates CUDA sources to HIP, outside the source tree."""

import shutil
import tempfile
from pathlib import Path

from torch.utils.hipify import hipify_python


def translate(folder: Path, destination: Path) -> dict[Path, Path]:
    """Writes each file under `folder` to the same place under `destination`, and says where.

    hipify would move cuda/ onto hip/, which has files of its own, and rewrite includes to match.
    In a .cu file it would also turn std::min into ::min, which on the host takes ints. So it is
    shown numbered .cpp copies.
    """
    originals = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    with tempfile.TemporaryDirectory() as scratch:
        copies = [Path(scratch, f"{index}.cpp") for index in range(len(originals))]
        for original, copy in zip(originals, copies, strict=True):
            shutil.copy(original, copy)
        results = hipify_python.hipify(
            project_directory=scratch,
            output_directory=scratch,
            extra_files=[str(copy) for copy in copies],
            hipify_extra_files_only=True,
            is_pytorch_extension=True,
            hip_clang_launch=True,
            show_progress=False,
        )
        texts = [Path(results[str(copy)].hipified_path or copy).read_bytes() for copy in copies]

    translated = {}
    for original, text in zip(originals, texts, strict=True):
        target = destination / original.relative_to(folder)
        if target.suffix == ".cu":
            target = target.with_suffix(".hip")
        translated[original] = target
        # An unchanged file keeps its date, so that ninja has nothing to do.
        if not target.exists() or target.read_bytes() != text:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(text)
    return translated
