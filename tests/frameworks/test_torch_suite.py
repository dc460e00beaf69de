"""Torch's own tests of torch.distributed: what passes on Gloo must pass on our backend."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

# Ours say "timed out" and name the missing rank, but not in Gloo's words.
TIMEOUT_WORDING = r'does not match "barrier: rank \d timed out after \d+ ms, waiting for rank \d'
# Older releases of torch refuse dist.monitored_barrier to any backend that is not named Gloo.
MONITORED = f"only implemented for GLOO|{TIMEOUT_WORDING}"

# The only failures allowed are checks of Gloo's name or wording. Each maps to what its traceback
# must hold, so that it cannot start to fail for another reason.
NAME_OR_WORDING = {
    # DDP logs every backend from outside torch as "custom", and the test expects its name.
    "test_ddp_logging_data_cpu": "'custom' != 'torch_ext'",
    "test_barrier_timeout_full_group": TIMEOUT_WORDING,
    "test_monitored_barrier_gloo_rank_0_timeout": TIMEOUT_WORDING,
    "test_monitored_barrier_gloo": MONITORED,
    "test_monitored_barrier_gloo_subgroup": MONITORED,
}


def is_explained(name, traceback):
    return name in NAME_OR_WORDING and re.search(NAME_OR_WORDING[name], traceback)


@pytest.mark.slow
def test_what_passes_on_gloo_passes_on_our_backend(tmp_path):
    path = tmp_path / "outcomes.json"
    subprocess.run([sys.executable, Path(__file__).with_name("torch_suite.py"), path], check=True)
    outcomes = json.loads(path.read_text())
    ours = outcomes["torch_ext"]
    unexplained = [
        f"{name}\n{ours[name]}"
        for name, on_gloo in outcomes["gloo"].items()
        if on_gloo == "passed" and not is_explained(name, ours[name])
    ]
    assert not unexplained, "\n".join(unexplained)
    assert list(ours.values()).count("passed") >= 80
