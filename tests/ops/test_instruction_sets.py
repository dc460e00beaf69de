"""Repeats the kernels' tests on each instruction set below the one that this process uses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from torch_ext._extension import _C

CAPABILITIES = {"baseline": "default", "avx2": "avx2", "avx512": "avx512"}


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.parametrize("name", ["baseline", "avx2"])
def test_kernels_pass_on(name):
    order = list(CAPABILITIES)
    if order.index(name) >= order.index(_C.instruction_set()):
        pytest.skip(f"this process runs {_C.instruction_set()} itself")
    check = f"from torch_ext._extension import _C; assert _C.instruction_set() == {name!r}"
    run = "import pytest, sys; sys.exit(pytest.main(sys.argv[1:]))"
    tests = [str(Path(__file__).parent), "-q", "-m", "not once", "-k", "not cuda"]
    result = subprocess.run(
        [sys.executable, "-c", f"{check}; {run}", *tests],
        env={**os.environ, "ATEN_CPU_CAPABILITY": CAPABILITIES[name]},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
