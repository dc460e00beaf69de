"""torch_ext_build/_compat.py: its private names exist, and the public ones still do not do."""

import inspect

import pytest
import torch
from torch.utils import cpp_extension

from torch_ext._compat.version import TORCH
from torch_ext_build import _compat


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_up_to_2_12_torch_lists_its_architectures_in_public_only_with_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert _compat.compiled_architectures()
    assert bool(torch.cuda.get_arch_list()) == (TORCH > (2, 12))


def test_only_a_private_function_turns_architectures_into_flags():
    assert _compat.cuda_architecture_flags("8.6") == ["-gencode=arch=compute_86,code=sm_86"]
    assert not [name for name in cpp_extension.__all__ if "arch" in name.lower()]


def test_torch_takes_a_toolkit_only_through_its_global(tmp_path):
    assert str(tmp_path / "include") in _compat.cuda_extension(tmp_path).include_dirs
    parameters = inspect.signature(cpp_extension.include_paths).parameters
    assert not [name for name in parameters if "home" in name]
