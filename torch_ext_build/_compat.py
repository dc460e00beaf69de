"""The build's uses of torch's private names. torch_ext/_compat cannot be imported before a build.

tests/compat/test_build.py fails once a name is gone, or the public API would do.

Needed for: torch 2.5 to 2.16.
"""

import os
from pathlib import Path
from unittest import mock

import torch
from setuptools import Extension
from torch.utils import cpp_extension


def compiled_architectures() -> list[str]:
    """Those of torch's own GPU kernels. Up to 2.12, the public list is empty without a GPU."""
    return torch.cuda.get_arch_list() or (torch._C._cuda_getArchFlags() or "").split()


def cuda_architecture_flags(names: str) -> list[str]:
    """nvcc's flags for a list in torch's syntax, which torch reads only from the environment."""
    with mock.patch.dict(os.environ, TORCH_CUDA_ARCH_LIST=names):
        return cpp_extension._get_cuda_arch_flags()


def cuda_extension(toolkit: Path) -> Extension:
    """Torch's folders and libraries for a toolkit. It takes only the one that it found itself."""
    with mock.patch.object(cpp_extension, "CUDA_HOME", str(toolkit)):
        return cpp_extension.CUDAExtension("torch_ext._C", [])
