"""A forked child inherits OpenMP's record of its parent's threads, but not the threads."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, sys, torch

def check():
    import torch_ext
    assert torch_ext.cumsum(x, 0)[-1] == len(x)
    assert torch_ext.gcd(x, x)[-1] == 1

torch.set_num_threads(2)
x = torch.ones(2**20, dtype=torch.int64)  # This starts the threads.
if sys.argv[1] == "parent":
    check()
if os.fork() == 0:
    signal.alarm(60)
    check()
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.once
@pytest.mark.parametrize("first_import", ["parent", "child"])
def test_threaded_ops_finish_in_a_forked_child(first_import):
    subprocess.run([sys.executable, "-c", PROGRAM, first_import], check=True, timeout=120)
