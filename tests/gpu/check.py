"""Builds, times and tests on a real GPU, in stages, the most valuable first.

It installs nothing, and uses the torch of the Python that runs it. Each stage writes its log as it
goes, so a run that is cut short keeps all that it found.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTHON = sys.executable
CORES = len(os.sched_getaffinity(0))
BUILT = ["torch_ext/_C.*.so", "torch_ext/_build.json", "torch_ext.egg-info/*"]

TESTS = ["tests/gpu", "tests/ops"]
OTHER_TESTS = ["tests", *(f"--ignore={folder}" for folder in [*TESTS, "tests/build"])]
SANITIZED_TESTS = {
    "memcheck": [
        "tests/gpu",
        "tests/ops/test_gcd_layouts.py",
        "tests/ops/test_scan_differential.py",
        "tests/ops/selective_scan",
    ],
    "racecheck": ["tests/gpu/test_kernels.py", "tests/ops/selective_scan"],
}

# Tests of a build without GPU kernels would be skipped, or run on the CPU, and pass.
PROBE = """
import sys, torch
from torch_ext._extension import build_info
print(build_info)
if sys.argv[1] != "cpu":
    assert build_info.gpu != "none", build_info.gpu_note
    print(torch.cuda.get_device_properties(0))
"""


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float  # Its deadline.
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    essential: bool = False  # No later step can work if this one fails.


class Check:
    """Each stage is a method that runs its steps."""

    STAGES = ("build", "smoke", "bench", "tests", "sanitizers", "rest")

    def __init__(self, folder, device="cuda", library=None, patience=1.0):
        self.folder, self.device, self.library, self.patience = folder, device, library, patience
        self.is_rehearsal, self.passed = device == "cpu", True

    def build(self):
        if self.library:
            unpack_library(self.library)
            self.report("build", f"taken from {self.library}")
        else:
            settings = {"TORCH_CUDA_ARCH_LIST": "native"}
            settings |= {"TORCH_EXT_GPU": "none"} if self.is_rehearsal else {}
            command = [PYTHON, "setup.py", "-q", "egg_info", "build_ext", "--inplace"]
            seconds = 300 * max(8 / CORES, 1)
            self.run(Step("build", seconds, command, settings | dict(os.environ), essential=True))
        pack_library(self.folder / "library.zip")

    def smoke(self):
        self.run(Step("smoke test", 40, [PYTHON, "-m", "tests.gpu.smoke", self.device]))

    def bench(self):
        self.run(Step("short benchmark", 90, self.benchmark("--quick")))

    def tests(self):
        self.run(Step("tests", 240, self.pytest(TESTS, parallel=True)))

    def sanitizers(self):
        if (sanitizer := find_sanitizer()) is None:
            return self.report("sanitizers", "skipped: there is no compute-sanitizer")
        # Without a kernel of ours, only the sanitizer itself can be at fault.
        trial = [sanitizer, "--error-exitcode=1", PYTHON, "-c"]
        trial += [f"import torch; torch.ones(1, device='{self.device}').item()"]
        if (cause := self.execute(Step("the sanitizer alone", 60, trial))) is not None:
            return self.report("sanitizers", f"skipped: it refuses this device ({cause})")
        for tool, tests in SANITIZED_TESTS.items():
            command = [sanitizer, f"--tool={tool}", "--error-exitcode=1"]
            # Tests of what is allocated need torch's pool and its profiler.
            command += ["--kernel-name=kns=torch_ext", *self.pytest(tests, " and not allocated")]
            # In torch's pool, an access past one tensor would land in another and go unseen.
            self.run(Step(tool, 240, command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}))

    def rest(self):
        self.run(Step("other tests", 180, self.pytest(OTHER_TESTS, parallel=True)))
        # In one process, since some take much of the GPU's memory.
        self.run(Step("large tests", 120, self.pytest(TESTS, marks="slow")))
        self.run(Step("whole benchmark", 280, self.benchmark()))

    def benchmark(self, *options):
        options += ("--device", self.device, "--output", "build/bench-gpu")
        return [PYTHON, "-m", "bench", "gpu", *options, *["--tiny"] * self.is_rehearsal]

    def pytest(self, paths, condition="", marks="not slow", parallel=False):
        command = [PYTHON, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *paths]
        command += ["-k", f"({self.device} or test_hardware){condition}", "-m", marks]
        command += ["--continue-on-collection-errors"]
        if self.is_rehearsal:
            return [*command, "--every=100000"]
        if parallel and CORES >= 6 and importlib.util.find_spec("xdist"):
            return [*command, "-n", str(min(CORES // 2, 8))]
        return command

    def run_stages(self, stages):
        for stage in stages:
            with open(self.folder / f"{stage}.log", "w") as self.log:
                if stage == next((s for s in stages if s != "build"), None):
                    self.run(Step("import", 60, [PYTHON, "-c", PROBE, self.device], essential=True))
                getattr(self, stage)()

    def run(self, step):
        started = time.monotonic()
        cause = self.execute(step)
        verdict = f"FAILED: {cause}" if cause else "passed"
        self.report(step.name, f"{verdict}, after {time.monotonic() - started:.0f} s")
        if cause:
            self.passed = False
            print(Path(self.log.name).read_text(errors="replace")[-3000:], flush=True)
            if step.essential:
                sys.exit(1)

    def execute(self, step):
        """Returns why the step failed, or None."""
        print(f"== {step.name}", file=self.log, flush=True)
        # Tests run side by side, and the other steps compute their references on the CPU.
        threads = 2 if "pytest" in step.command else min(CORES, 8)
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ, **step.environment}
        environment |= {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        path = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=environment | {"PYTHONPATH": os.pathsep.join(path)},
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            preexec_fn=os.setpgrp,
        )
        try:
            status = process.wait(step.seconds * self.patience)
            return f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            return f"its deadline of {step.seconds * self.patience:.0f} s passed"
        finally:
            end_group(process)

    def report(self, name, verdict):
        print(line := f"{name}: {verdict}", flush=True)
        with open(self.folder / "report.txt", "a") as report:
            print(line, file=report)


def end_group(process):
    """SIGABRT makes Python show where it was. Ninja stops its compilers only on SIGTERM."""
    first = signal.SIGTERM if "setup.py" in process.args else signal.SIGABRT
    for number in (first, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(3)


def find_sanitizer():
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def source_digest():
    files = sorted(path for path in (ROOT / "csrc").rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest().encode()


def pack_library(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = source_digest()
        for file in (file for pattern in BUILT for file in ROOT.glob(pattern)):
            archive.write(file, file.relative_to(ROOT))


def unpack_library(path):
    with zipfile.ZipFile(path) as archive:
        if archive.comment != source_digest():
            sys.exit(f"{path} was built from another csrc/; leave out --library")
        for name in archive.namelist():
            # Overwriting in place would crash the processes that have the old library loaded.
            (ROOT / name).unlink(missing_ok=True)
            archive.extract(name, ROOT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the report, the logs and the built library")
    parser.add_argument("stage", nargs="*", help=f"among {', '.join(Check.STAGES)}; default all")
    parser.add_argument(
        "--library", type=Path, help="an earlier run's library.zip, to save a build"
    )
    parser.add_argument("--patience", type=float, default=1, help="multiplies every deadline")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.stage) - set(Check.STAGES):
        parser.error(f"no stage is named {', '.join(sorted(unknown))}")
    if arguments.library and not zipfile.is_zipfile(arguments.library):
        parser.error(f"{arguments.library} is not the library.zip of an earlier run")
    wanted = {*(arguments.stage or Check.STAGES), *["build"] * bool(arguments.library)}

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped by SIGTERM"))
    arguments.folder.mkdir(parents=True, exist_ok=True)
    check = Check(arguments.folder, arguments.device, arguments.library, arguments.patience)
    check.run_stages([stage for stage in Check.STAGES if stage in wanted])
    sys.exit(not check.passed)


if __name__ == "__main__":
    main()
