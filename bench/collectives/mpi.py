"""Three MPI libraries from PyPI, each in a virtual environment of its own."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.collectives.cases import Case

_FOLDER = Path("build/bench/mpi").absolute()
_PACKAGES = {"MPICH": "mpich", "Open MPI": "openmpi", "Intel MPI": "impi-rt"}
_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "I_MPI_FABRICS": "shm",
}


def time_with_mpi(ranks: int, cases: Sequence[Case]) -> dict[str, list[dict[str, float]]]:
    """For each library that runs here and each case, the times of "MPI", "ours" and "shared"."""
    times = {}
    for name, package in _PACKAGES.items():
        try:
            tools = _install(package)
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "cases").write_bytes(pickle.dumps(cases))
                command: list[str | Path] = [
                    tools / "python",
                    "-m",
                    "bench.collectives.mpi_rank",
                    folder,
                ]
                # The ranks find torch and this package where this process does.
                path = os.pathsep.join(map(os.path.abspath, sys.path))
                _run(tools, tools / "mpiexec", "-n", str(ranks), *command, path=path)
                times[name] = pickle.loads(Path(folder, "times").read_bytes())
        except (subprocess.SubprocessError, OSError) as error:
            print(f"{name} is left out: {getattr(error, 'stderr', None) or error}", flush=True)
    return times


def _install(package: str) -> Path:
    tools, done = _FOLDER / package / "bin", _FOLDER / package / "installed"
    if not done.exists():
        print(f"Installing {package} in {tools.parent}", flush=True)
        _run(tools, sys.executable, "-m", "venv", tools.parent)
        _run(tools, tools / "python", "-m", "pip", "install", package, "mpi4py")
        done.touch()
    return tools


def _run(tools: Path, *command: str | Path, path: str = "") -> None:
    searched = {"PATH": f"{tools}:{os.environ['PATH']}", "PYTHONPATH": path}
    environment = {**os.environ, **_SETTINGS, **searched}
    subprocess.run(
        command, env=environment, check=True, capture_output=True, text=True, timeout=600
    )
