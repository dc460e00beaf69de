"""Three MPI libraries from PyPI, each in a virtual environment of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_FOLDER = Path("build/bench/mpi").absolute()
_PACKAGES = {"MPICH": "mpich", "Open MPI": "openmpi", "Intel MPI": "impi-rt"}
_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "I_MPI_FABRICS": "shm",
}


def time_with_mpi(ranks: int, cases: Sequence[tuple[str, int]]) -> dict[str, list[float]]:
    """The times of each library that runs here, for (collective, float32 elements) cases."""
    times = {}
    for name, package in _PACKAGES.items():
        try:
            tools = _install(package)
            script = Path(__file__).with_name("mpi_rank.py")
            command = [tools / "python", script, json.dumps(cases)]
            output = _run(tools, tools / "mpiexec", "-n", str(ranks), *command)
            times[name] = json.loads(output.splitlines()[-1])
        except (subprocess.SubprocessError, OSError) as error:
            print(f"{name} is left out: {getattr(error, 'stderr', None) or error}", flush=True)
    return times


def _install(package: str) -> Path:
    tools, done = _FOLDER / package / "bin", _FOLDER / package / "installed"
    if not done.exists():
        print(f"Installing {package} in {tools.parent}", flush=True)
        _run(tools, sys.executable, "-m", "venv", tools.parent)
        _run(tools, tools / "python", "-m", "pip", "install", package, "mpi4py", "numpy")
        done.touch()
    return tools


def _run(tools: Path, *command: str | Path) -> str:
    environment = {**os.environ, **_SETTINGS, "PATH": f"{tools}:{os.environ['PATH']}"}
    environment.pop("PYTHONPATH", None)
    return subprocess.run(
        command, env=environment, check=True, capture_output=True, text=True, timeout=600
    ).stdout
