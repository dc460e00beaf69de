"""The torch that an isolated build sees, under mock installers that hide it as real ones do."""

import importlib.util
import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from torch_ext_build.user_torch import Installer

ROOT = Path(__file__).parents[2]

# Runs the backend with the Python and the PYTHONPATH that its last two arguments name.
INSTALLER = f"""
import os, subprocess, sys
*_, python, path = sys.argv
hook = '''
import json
from torch_ext_build import backend, user_torch
print(json.dumps([backend.get_requires_for_build_wheel(), user_torch.visible_torch()]))
'''
environment = os.environ | dict(PYTHONPATH=path, PYTHONNOUSERSITE="1")
sys.exit(subprocess.call([python, "-c", hook], cwd={str(ROOT)!r}, env=environment))
"""


def make_environment(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python", next(folder.glob("lib/python*/site-packages"))


def add_torch(folder):
    (folder / "torch").mkdir(parents=True)
    (folder / "torch" / "__init__.py").touch()
    return str(folder / "torch" / "__init__.py")


@pytest.fixture
def tools(tmp_path):
    """What an installer gives a build: setuptools, on a path without site-packages."""
    (tools := tmp_path / "tools").mkdir()
    (tools / "sitecustomize.py").write_text(
        "import sys\nsys.path[:] = [p for p in sys.path if not p.endswith('-packages')]\n"
    )
    for package in ("setuptools", "_distutils_hack"):
        (tools / package).symlink_to(Path(importlib.util.find_spec(package).origin).parent)
    for name in ("pip", "uv"):
        (tmp_path / name).write_text(INSTALLER)
    return tools


def install(command, build_python, tools, **settings):
    """What the backend asks the installer for, and the torch that it sees."""
    environment = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    environment |= {"PATH": "", **{name: str(value) for name, value in settings.items()}}
    done = subprocess.run(
        [*command, build_python, tools], cwd=tools.parent, env=environment, capture_output=True
    )
    return json.loads(done.stdout) if done.returncode == 0 else done.stderr.decode()


@pytest.mark.parametrize("isolation", ["path", "venv"])
@pytest.mark.parametrize("supply", ["installed", "PYTHONPATH", "relative PYTHONPATH", ".pth"])
def test_pip_builds_against_the_torch_that_python_imports(tmp_path, tools, isolation, supply):
    python, site = make_environment(tmp_path / "user")
    expected = add_torch(site if supply == "installed" else tmp_path / "spack")
    settings = {}
    if supply == ".pth":
        (site / "torch.pth").write_text(str(tmp_path / "spack"))
    elif supply != "installed":
        add_torch(site)  # It loses to the one on PYTHONPATH.
        settings["PYTHONPATH"] = "spack" if "relative" in supply else tmp_path / "spack"
    build_python = python if isolation == "path" else make_environment(tmp_path / "build")[0]
    assert install([python, "pip"], build_python, tools, **settings) == [[], expected]


def test_with_no_torch_the_newest_supported_is_asked_for(tmp_path, tools):
    python, _ = make_environment(tmp_path / "user")
    other, site = make_environment(tmp_path / "other")
    add_torch(site)
    answer = install([python, "pip"], python, tools, PATH=other.parent)
    assert answer == [["torch>=2.5,<2.17", "numpy"], None]


def test_another_torch_in_the_way_is_an_error(tmp_path, tools):
    python, site = make_environment(tmp_path / "user")
    wanted, other = add_torch(site), add_torch(tools)
    assert f"from {wanted}, but the build finds {other}" in install([python, "pip"], python, tools)


@pytest.mark.parametrize("way", ["--python", "VIRTUAL_ENV", "PATH", ".venv"])
def test_an_installer_that_lives_elsewhere_builds_for_its_target(tmp_path, tools, way):
    python, site = make_environment(tmp_path / (".venv" if way == ".venv" else "user"))
    expected = add_torch(site)
    command = [sys.executable, "uv", *(["--python", python] if way == "--python" else [])]
    settings = {"VIRTUAL_ENV": python.parents[1], "PATH": python.parent}
    settings = {name: value for name, value in settings.items() if name == way}
    build_python, _ = make_environment(tmp_path / "build")
    assert install(command, build_python, tools, **settings) == [[], expected]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python -m pip install .", True),
        ("/env/bin/python3.12 -I /env/bin/pip3 install .", True),
        ("/env/bin/python /other/pip/__pip-runner__.py install .", True),
        ("python -mbuild", True),
        ("/tools/bin/python /tools/bin/poetry install", False),
        ("uv pip install .", False),
    ],
)
def test_which_installers_run_on_their_targets_python(command, expected):
    assert Installer(command.split(), {}, Path()).installs_for_itself == expected
