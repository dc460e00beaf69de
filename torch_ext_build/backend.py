"""A PEP 517 backend: setuptools' own, but it builds against the torch that the user has.

A torch fetched for the build alone could differ from the one that the extension is later loaded
into, and the two would not link.
"""

import base64
import hashlib
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import (
    build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from torch_ext_build import releases, user_torch

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

AUTOLOAD = Path("_torch_ext_autoload.py")


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [] if user_torch.visible_torch() else [releases.REQUIREMENT, "numpy"]


get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    # setuptools would pack what an earlier build left here, even files since deleted.
    for folder in Path("build").glob("lib.*"):
        shutil.rmtree(folder)
    return build_meta.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    name = build_meta.build_editable(wheel_directory, config_settings, metadata_directory)
    # `import torch` fails if it cannot import this module, so it must outlive the source folder.
    _add_to_wheel(Path(wheel_directory, name), AUTOLOAD)
    return name


def _add_to_wheel(wheel: Path, file: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        members = {member: archive.read(member) for member in archive.infolist()}
    content = file.read_bytes()
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(file.name, content)
        for member, data in members.items():
            if member.filename.endswith(".dist-info/RECORD"):
                data = f"{file.name},sha256={digest},{len(content)}\n".encode() + data
            archive.writestr(member, data)


# A torch_ext that is already installed must not be loaded into the torch that builds the next.
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
user_torch.expose(user_torch.Installer.of_this_build())
