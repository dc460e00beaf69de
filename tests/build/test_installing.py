"""What an install declares and changes, and what an import says of a build that does not fit."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import _torch_ext_autoload
from torch_ext import _extension
from torch_ext_build import metadata

ROOT = Path(__file__).parents[2]


def load_with_record(folder, **changes):
    """Runs the loader as if the build had recorded something else."""
    record = dataclasses.asdict(_extension.build_info) | changes
    (folder / "_build.json").write_text(json.dumps(record))
    return runpy.run_path(shutil.copy(_extension.__file__, folder))


def test_after_a_torch_upgrade_the_import_says_how_to_rebuild(tmp_path):
    with pytest.raises(ImportError, match=r"built against torch 2\.0\.0, but .* pip install"):
        load_with_record(tmp_path, torch_version="2.0.0", fits_torch="2.0.0")


def test_an_unbuilt_source_folder_says_so(tmp_path):
    with pytest.raises(ImportError, match=r"is not built\. .* pip install"):
        runpy.run_path(shutil.copy(_extension.__file__, tmp_path))


def test_a_family_that_was_left_out_says_how_to_get_it(tmp_path):
    require = load_with_record(tmp_path, families=["gcd"])["require"]
    require("gcd", "lcm")
    with pytest.raises(RuntimeError, match=r"^cumsum: .* scan family; .* TORCH_EXT_OPS=gcd,scan$"):
        require("scan", "cumsum")


def test_a_record_from_other_sources_says_how_to_rebuild(tmp_path):
    with pytest.raises(ImportError, match=r"built from other sources .* pip install"):
        load_with_record(tmp_path, unknown_field=1)


@pytest.mark.parametrize(
    ("imported", "installed", "has_gpu_kernels", "required"),
    [
        ("2.16.0+cu132", "2.16.0", False, "torch==2.16.0"),
        ("2.13.0+cpu", "2.13.0+cpu", False, "torch==2.13.0"),
        ("2.16.0+cu132", "2.16.0", True, "torch===2.16.0"),
        ("2.11.0+rocm7.1", "2.11.0+rocm7.1", True, "torch==2.11.0+rocm7.1"),
        ("2.11.0a0+abc", "2.11.0a0+abc.nv1", False, "torch==2.11.0a0+abc.nv1"),
        ("2.11.0a0+abc", None, False, "torch==2.11.0a0+abc"),
    ],
)
def test_a_wheel_requires_its_torch(tmp_path, imported, installed, has_gpu_kernels, required):
    if installed:
        (folder := tmp_path / f"torch-{installed}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: torch\nVersion: {installed}\n")
    assert metadata.torch_requirement(imported, tmp_path, has_gpu_kernels) == required


@pytest.mark.parametrize("has_gpu_kernels", [False, True])
def test_only_gpu_kernels_tie_a_build_to_one_flavour_of_torch(
    tmp_path, monkeypatch, has_gpu_kernels
):
    fits = metadata.fitting_version("2.16.0+cu132", has_gpu_kernels)
    for running, loads in {
        "2.16.0+cu132": True,
        "2.16.0+cpu": not has_gpu_kernels,
        "2.16.1+cu132": False,
    }.items():
        monkeypatch.setattr(torch, "__version__", running)
        with contextlib.nullcontext() if loads else pytest.raises(ImportError, match="rebuilt"):
            load_with_record(tmp_path, torch_version="2.16.0+cu132", fits_torch=fits)


def test_only_an_older_torch_runs_our_code_when_it_is_imported():
    def groups(release):
        return metadata.setup_arguments("torch", release)["entry_points"].keys()

    assert groups((2, 15)) - groups((2, 16)) == {"torch.backends"}
    assert groups((2, 16)) - groups((2, 15)) == {"torch.distributed.backends"}


def test_torch_imports_after_an_editable_installs_folder_has_moved(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "torch_ext_build", source / "torch_ext_build")
    for name in ("pyproject.toml", "setup.py", "README.md", "_torch_ext_autoload.py"):
        shutil.copy(ROOT / name, source)
    (source / "torch_ext").mkdir()
    (source / "torch_ext" / "__init__.py").touch()
    (source / "csrc").mkdir()
    (source / "csrc" / "empty.cpp").touch()
    build = "from torch_ext_build import backend; backend.build_editable('..')"
    environment = os.environ | {"TORCH_EXT_GPU": "none", "PYTHONPATH": ""}
    subprocess.run([sys.executable, "-c", build], cwd=source, env=environment, check=True)
    shutil.unpack_archive(*tmp_path.glob("*.whl"), site, "zip")
    source.rename(tmp_path / "moved")

    [installed] = importlib.metadata.distributions(path=[str(site)])
    assert "_torch_ext_autoload.py" in map(str, installed.files)
    assert Requirement(installed.requires[0]).specifier.contains(str(torch.__version__))
    assert "2.4.0" not in Requirement(installed.requires[0]).specifier
    use = (
        "import torch.distributed as dist, _torch_ext_autoload as hook\n"
        "print(hook.__file__, dist.is_backend_available('torch_ext'))"
    )
    output = subprocess.check_output([sys.executable, "-c", use], cwd=site, env=environment)
    assert output.split() == [bytes(site / "_torch_ext_autoload.py"), b"True"]


def test_a_failure_to_register_never_reaches_import_torch(monkeypatch):
    monkeypatch.delattr("torch.distributed.Backend")
    _torch_ext_autoload.try_to_register()
    with pytest.raises(AttributeError, match="Backend"):
        _torch_ext_autoload.register()
