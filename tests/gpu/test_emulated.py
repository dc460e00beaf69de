"""Runs the tests of every device on the emulated GPU, under AddressSanitizer."""

import re
import subprocess
import sys

import emulation
import pytest

from torch_ext._extension import build_info


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.skipif(len(build_info.families) < 4, reason="this build leaves out some ops")
def test_the_kernels_pass_on_an_emulated_gpu():
    emulation.build()
    tests = [
        "tests/gpu/emulated_faults.py",
        "tests/gpu/emulated_selective_scan.py",
        "tests/gpu/test_kernels.py",
        "tests/ops",
    ]
    result = subprocess.run(
        # Capturing file descriptors would lose the sanitizer's report.
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "emulation",
            "--capture=sys",
            "--tb=short",
            *tests,
        ],
        cwd=emulation.ROOT,
        env=emulation.sanitized_environment(),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) emulated launches", result.stdout)[1]) > 1000
