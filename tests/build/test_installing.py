"""The torch that pip's build sees, and what an import says of a build that does not fit."""

import dataclasses
import importlib.util
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torch_ext import _extension

ROOT = Path(__file__).parents[2]


def load_with_record(folder, **changes):
    """Runs the loader as if the build had recorded something else."""
    record = dataclasses.asdict(_extension.build_info) | changes
    (folder / "_build.json").write_text(json.dumps(record))
    return runpy.run_path(shutil.copy(_extension.__file__, folder))


def test_after_a_torch_upgrade_the_import_says_how_to_rebuild(tmp_path):
    with pytest.raises(ImportError, match=r"built against torch 2\.0\.0, but .* pip install"):
        load_with_record(tmp_path, torch_version="2.0.0")


def test_an_unbuilt_source_folder_says_so(tmp_path):
    with pytest.raises(ImportError, match=r"is not built\. .* pip install"):
        runpy.run_path(shutil.copy(_extension.__file__, tmp_path))


def test_a_family_that_was_left_out_says_how_to_get_it(tmp_path):
    require = load_with_record(tmp_path, families=["gcd"])["require"]
    require("gcd", "lcm")
    with pytest.raises(RuntimeError, match=r"^cumsum: .* scan family; .* TORCH_EXT_OPS=gcd,scan$"):
        require("scan", "cumsum")


def ask_backend(python, hiding_place):
    """What the backend asks pip for, and the torch it sees, with packages hidden as pip does."""
    hiding_place.mkdir()
    (hiding_place / "sitecustomize.py").write_text(
        "import sys\nsys.path[:] = [p for p in sys.path if not p.endswith('-packages')]\n"
    )
    for package in ("setuptools", "_distutils_hack"):
        (hiding_place / package).symlink_to(Path(importlib.util.find_spec(package).origin).parent)
    code = """
import importlib.util, json
assert importlib.util.find_spec("torch") is None
from torch_ext_build import backend
torch = importlib.util.find_spec("torch")
print(json.dumps([backend.get_requires_for_build_wheel(), torch and torch.origin]))
"""
    environment = os.environ | {"PYTHONPATH": str(hiding_place), "PYTHONNOUSERSITE": "1"}
    return json.loads(subprocess.check_output([python, "-c", code], cwd=ROOT, env=environment))


def test_an_isolated_build_uses_the_installed_torch(tmp_path):
    assert ask_backend(sys.executable, tmp_path / "isolated") == [[], torch.__file__]


def test_an_isolated_build_asks_for_torch_where_there_is_none(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    requires, origin = ask_backend(tmp_path / "bare/bin/python", tmp_path / "isolated")
    assert origin is None and requires[0].startswith("torch")
