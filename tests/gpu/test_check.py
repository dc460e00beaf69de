"""Rehearses check.py, with the CPU standing in for a GPU, and mocks for what goes wrong."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import check
import pytest

import torch_ext
from bench.gpu_cases import OPS
from torch_ext._extension import build_info


def mock_sanitizer(folder, monkeypatch, script):
    (folder / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


@pytest.mark.slow
@pytest.mark.skipif("comm" not in build_info.families, reason="the stages test a whole build")
def test_every_stage_passes_on_a_library_that_was_built_before(tmp_path, monkeypatch):
    tree, results = tmp_path / "tree", tmp_path / "results"
    unbuilt = shutil.ignore_patterns("*.so", "_build.json")
    for name in ("bench", "csrc", "examples", "tests", "torch_ext", "torch_ext_build"):
        shutil.copytree(check.ROOT / name, tree / name, ignore=unbuilt)
    for name in ("pyproject.toml", "_torch_ext_autoload.py"):
        shutil.copy(check.ROOT / name, tree)
    check.pack_library(tmp_path / "library.zip")
    (tree / "expecttest.py").write_text("raise ModuleNotFoundError('GPU machines lack it')")
    mock_sanitizer(tmp_path, monkeypatch, 'while [ -z "${1%%--*}" ]; do shift; done; exec "$@"')

    command = [sys.executable, tree / "tests/gpu/check.py", results, "--device=cpu", "--patience=9"]
    done = subprocess.run([*command, "--library", tmp_path / "library.zip"], capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    assert re.findall(r"^(.*): passed", (results / "report.txt").read_text(), re.MULTILINE) == [
        *("import", "smoke test", "short benchmark", "tests", "memcheck", "racecheck"),
        *("other tests", "large tests", "whole benchmark"),
    ]
    for name, op in OPS.items():
        assert f"{name}, " in (results / "smoke.log").read_text()
        assert f"| GPU {name} |" in (results / "bench.log").read_text() or not op.shapes


def test_the_smoke_test_and_the_benchmark_know_every_op():
    functions = set(torch_ext.__all__) - {"distributed", "override"}
    assert functions <= OPS.keys() or "comm" not in build_info.families


def test_a_hang_keeps_its_output_and_the_next_step_runs(tmp_path, monkeypatch):
    def smoke(self):
        hang = "import time\nprint('so far')\ndef kernel(): time.sleep(600)\nkernel()"
        self.run(check.Step("hanging", 2, [sys.executable, "-c", hang]))
        self.run(check.Step("next", 60, ["true"]))

    monkeypatch.setattr(check, "PROBE", "")
    monkeypatch.setattr(check.Check, "smoke", smoke)
    (run := check.Check(tmp_path)).run_stages(["smoke"])
    assert not run.passed
    assert re.search(r"so far\n.* in kernel\n", (tmp_path / "smoke.log").read_text(), re.DOTALL)
    report = (tmp_path / "report.txt").read_text()
    assert re.search(r"hanging: FAILED: its deadline of 2 s passed.*\nnext: passed", report)


def test_a_sanitizer_that_refuses_the_device_is_skipped(tmp_path, monkeypatch):
    mock_sanitizer(tmp_path, monkeypatch, "echo Device not supported; exit 1")
    monkeypatch.setattr(check, "PROBE", "")
    (run := check.Check(tmp_path)).run_stages(["sanitizers"])
    assert run.passed
    assert "sanitizers: skipped: it refuses this device" in (tmp_path / "report.txt").read_text()
    assert "Device not supported" in (tmp_path / "sanitizers.log").read_text()


def test_a_library_of_other_sources_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "library.zip", "w") as archive:
        archive.comment = b"another digest"
    with pytest.raises(SystemExit, match="built from another csrc/"):
        check.unpack_library(tmp_path / "library.zip")
