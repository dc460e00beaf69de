"""Finds the torch that the user's Python imports, from inside an isolated build.

Installers hide it: pip replaces PYTHONPATH and drops site-packages from the path, and uv or pip's
venv-isolation start the build with another environment's Python. None of them tells a build where
it will be installed, so that is read from the installer's own process, which is our parent.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from torch_ext_build import BuildError

# The first entry of the path is the current folder, which is no part of the environment.
_QUESTION = """
import importlib.util, json, sys
del sys.path[: sys.path[0] == ""]
spec = importlib.util.find_spec("torch")
print("\\n" + json.dumps([sys.implementation.cache_tag, spec and spec.origin, sys.path]))
"""

# The variables by which Python finds packages, and by which an installer finds a Python.
_SETTINGS = re.compile(r"PYTHON.*|PATH|VIRTUAL_ENV|CONDA_PREFIX|UV_PYTHON")


@dataclass(frozen=True)
class Installer:
    """A process as it was started."""

    arguments: list[str]
    settings: dict[str, str]
    folder: Path

    @classmethod
    def of_this_build(cls) -> "Installer":
        process = Path("/proc", str(os.getppid()))

        def read(name: str) -> list[str]:
            return os.fsdecode((process / name).read_bytes()).rstrip("\0").split("\0")

        try:
            variables = (entry.partition("=") for entry in read("environ"))
            settings = {name: value for name, _, value in variables if _SETTINGS.fullmatch(name)}
            return cls(read("cmdline"), settings, (process / "cwd").resolve(strict=True))
        except OSError:  # A sandbox hides it. This Python is then the best guess.
            return cls([sys.executable, "-m"], {"PATH": os.environ.get("PATH", "")}, Path.cwd())

    @property
    def installs_for_itself(self) -> bool:
        """True of pip and `python -m build`. Tools such as uv and Poetry live elsewhere."""
        program, *rest = (Path(argument).name for argument in self.arguments)
        script = next((word for word in rest if word[:2] == "-m" or word[:1] != "-"), "")
        return program.startswith("python") and bool(re.match(r"-m|pip|__pip", script))

    def python(self) -> str | None:
        """The Python that it installs for."""
        if self.installs_for_itself:
            names = self.arguments[:1]
        else:  # In uv's order.
            named = re.findall(r"\0(?:-p|--python)[\0=]([^\0]+)", "\0".join(self.arguments))
            named += filter(None, [self.settings.get("UV_PYTHON")])
            active = filter(None, map(self.settings.get, ["VIRTUAL_ENV", "CONDA_PREFIX"]))
            environments = [] if "--system" in self.arguments else [*active, ".venv"]
            names = [*named, *(f"{folder}/bin/python" for folder in named + environments)]
            names += ["python", "python3"]
        commands = (str(self.folder / name) if "/" in name else name for name in names)
        found = (shutil.which(command, path=self.settings.get("PATH")) for command in commands)
        return next(filter(None, found), None)

    def find_torch(self) -> tuple[str | None, list[str]]:
        """The `__init__.py` of that Python's torch, if this Python can load it, and its path."""
        if (python := self.python()) is None:
            return None, []
        others = {
            name: value for name, value in os.environ.items() if not _SETTINGS.fullmatch(name)
        }
        answer = subprocess.check_output(
            [python, "-c", _QUESTION], env=others | self.settings, cwd=self.folder
        )
        tag, origin, path = json.loads(answer.splitlines()[-1])
        return origin if tag == sys.implementation.cache_tag else None, path


def visible_torch() -> str | None:
    spec = importlib.util.find_spec("torch")
    return spec.origin if spec else None


def expose(installer: Installer) -> None:
    """Lets this process import the user's torch, if there is one."""
    if visible_torch() and not installer.installs_for_itself:
        return  # The build is not isolated, or has been given the torch that it asked for.
    origin, path = installer.find_torch()
    if origin is None:
        return
    # A torch in editable mode is not on the path.
    sys.path += [
        folder for folder in [*path, str(Path(origin).parents[1])] if folder not in sys.path
    ]
    if not os.path.samefile(visible := visible_torch() or os.devnull, origin):
        raise BuildError(
            f"{installer.python()} imports torch from {origin}, but the build finds {visible} "
            "first. Install setuptools and ninja, and build with --no-build-isolation"
        )
