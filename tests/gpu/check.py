"""`make gpu-check`: builds, tests, sanitizes and times on a real GPU, and writes one report.

It installs nothing, and uses the torch of the Python that runs it.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
# The others compare with snapshots, which needs expecttest, and run on the CPU alone.
TESTS = ["tests/gpu", "tests/ops", "--ignore-glob=*snapshots.py", "-k", "cuda or test_hardware"]
GRAPH_TESTS = [
    f"tests/graph/test_{name}.py" for name in ("override", "autocast", "compile_backend")
]
GRAPH_TESTS += ["-k", "cuda"]
SANITIZED = {
    "memcheck": [
        "tests/gpu/test_kernels.py",
        "tests/ops/test_gcd_layouts.py",
        "tests/ops/test_scan_differential.py",
    ],
    "racecheck": ["tests/gpu/test_kernels.py"],
}


def find_sanitizer():
    from torch.utils.cpp_extension import CUDA_HOME

    return shutil.which("compute-sanitizer") or shutil.which(f"{CUDA_HOME}/bin/compute-sanitizer")


class Report:
    def __init__(self, path):
        self.path, self.rows, self.logs, self.passed = path, [], [], True
        self.started = time.monotonic()

    def run(self, name, command, **environment):
        started = time.monotonic()
        result = subprocess.run(
            command,
            cwd=ROOT,
            env={**os.environ, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.passed &= result.returncode == 0
        self.logs.append(f"## {name}\n\n```\n{result.stdout.strip()}\n```")
        self.add(name, "FAILED" if result.returncode else "passed", time.monotonic() - started)
        return result.returncode == 0

    def add(self, name, verdict, seconds=0):
        """Rewrites the report each time, so that an interrupted check keeps what it finished."""
        self.rows.append(f"| {name} | {verdict} | {seconds:.0f} |")
        print(f"{name}: {verdict} ({seconds:.0f} s)", flush=True)
        title = f"# {torch.cuda.get_device_name()}, torch {torch.__version__}"
        table = "\n".join(["| Step | Result | Seconds |", "|---|---|---|", *self.rows])
        self.path.write_text("\n\n".join([title, table, *self.logs]) + "\n")


def check_results(report):
    cores = len(os.sched_getaffinity(0))
    workers = ["-n", str(min(cores // 3, 5))] if importlib.util.find_spec("xdist") else []
    steps = [
        lambda: report.run("tests", [*PYTEST, *TESTS, "-m", "not slow", *workers]),
        lambda: report.run("graph tests", [*PYTEST, *GRAPH_TESTS, *workers]),
        # In one process, since some take much of the GPU's memory.
        lambda: report.run("large tests", [*PYTEST, *TESTS, "-m", "slow"]),
    ]
    sanitizer = None if torch.version.hip else find_sanitizer()
    for tool, tests in SANITIZED.items():
        if sanitizer is None:
            report.add(tool, "not run: there is no compute-sanitizer")
            continue
        command = [sanitizer, f"--tool={tool}", "--error-exitcode=1", "--kernel-name=kns=torch_ext"]
        # Tests of what is allocated need torch's pool and its profiler.
        command += [*PYTEST, *tests, "-k", "cuda and not allocated", "-m", "not slow"]
        # In torch's pool, an access past one tensor would land in another and go unseen.
        steps.append(lambda t=tool, c=command: report.run(t, c, PYTORCH_NO_CUDA_MEMORY_CACHING="1"))
    with ThreadPoolExecutor(len(steps)) as pool:
        list(pool.map(lambda step: step(), steps))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.md")
    path = parser.parse_args().report.resolve()
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check: torch {torch.__version__} sees no GPU")
    path.parent.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("OMP_NUM_THREADS", "2")

    report = Report(path)
    build = [sys.executable, "setup.py", "-q", "egg_info", "build_ext", "--inplace"]
    # Tests of a build without GPU kernels would all be skipped, and pass.
    probe = "from torch_ext._extension import build_info as b; print(b); assert b.gpu != 'none'"
    if report.run("build", build) and report.run("import", [sys.executable, "-c", probe]):
        check_results(report)
        report.run("benchmark", [sys.executable, "-m", "bench", "gpu"])
    print(f"The report is in {path}, after {time.monotonic() - report.started:.0f} s")
    sys.exit(not report.passed)


if __name__ == "__main__":
    main()
