"""The part of the package's metadata that depends on the torch that it is built against."""

import importlib.metadata
import re
from pathlib import Path
from typing import Any

from torch_ext_build import releases


def fitting_version(version: str, has_gpu_kernels: bool) -> str:
    """The version of torch that a build runs with. One without a "+label" admits any label.

    The CPU, CUDA and ROCm builds of a release have the same C++ interface, apart from the GPU's.
    On a pre-release the label names a commit, so it stays.
    """
    public = version.partition("+")[0]
    return public if re.fullmatch(r"[\d.]+", public) and not has_gpu_kernels else version


def torch_requirement(version: str, folder: Path, has_gpu_kernels: bool) -> str:
    """The same for an installer, given `torch.__version__` and the folder that holds torch."""
    # PyPI's torch 2.16.0 calls itself 2.16.0+cu130 once imported.
    installed = importlib.metadata.distributions(name="torch", path=[str(folder)])
    version = fitting_version(next((d.version for d in installed), version), has_gpu_kernels)
    # With ==, 2.16.0+cpu would count as that 2.16.0.
    return f"torch{'===' if has_gpu_kernels and '+' not in version else '=='}{version}"


def setup_arguments(requirement: str, release: releases.Release) -> dict[str, Any]:
    entry_points = {"torch_dynamo_backends": ["torch_ext = torch_ext.graph.compile:backend"]}
    if release >= (2, 16):  # Torch looks here when a job names a backend that it does not know.
        entry_points["torch.distributed.backends"] = ["torch_ext = _torch_ext_autoload:register"]
    else:  # Torch calls these in every `import torch`.
        entry_points["torch.backends"] = ["torch_ext = _torch_ext_autoload:try_to_register"]
    return {"install_requires": [requirement, "numpy"], "entry_points": entry_points}
