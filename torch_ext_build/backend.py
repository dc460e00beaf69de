"""A PEP 517 backend that builds against the torch that is installed.

pip hides installed packages from a build. A torch fetched for the build alone could differ from
the one that the extension is later loaded into, and the two would not link.
"""

import importlib.machinery
import importlib.util
import json
import os
import subprocess
import sys
from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def _unhidden_path() -> list[str]:
    """sys.path as this interpreter has it outside the build; pip hides it by two variables."""
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    environment = {name: value for name, value in os.environ.items() if name not in hiding}
    code = "import json, sys; print(); print(json.dumps(sys.path))"
    output = subprocess.check_output([sys.executable, "-c", code], env=environment)
    return [folder for folder in json.loads(output.splitlines()[-1]) if folder]


def _expose_installed_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        path = _unhidden_path()
        if importlib.machinery.PathFinder.find_spec("torch", path):
            sys.path += [folder for folder in path if folder not in sys.path]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [] if importlib.util.find_spec("torch") else ["torch>=2.5", "numpy"]


get_requires_for_build_editable = get_requires_for_build_wheel

# A torch_ext that is already installed must not be loaded into the torch that builds the next.
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
_expose_installed_torch()
