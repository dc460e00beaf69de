"""Torch's own tests of torch.distributed: what passes on Gloo must pass on our backend."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

# The only failures allowed are checks of Gloo's name or wording. Each maps to what its traceback
# must hold, so that it cannot start to fail for another reason.
NAME_OR_WORDING = {
    # DDP logs every backend from outside torch as "custom", and the test expects its name.
    "test_ddp_logging_data_cpu": "'custom' != 'torch_ext'",
    # These match the text of Gloo's timeouts. Ours say "timed out", and name the missing rank.
    "test_barrier_timeout_full_group": 'does not match "barrier: rank 0 timed out',
    "test_monitored_barrier_gloo_rank_0_timeout": "does not match",
    # Older releases of torch refuse dist.monitored_barrier to any backend that is not named Gloo.
    "test_monitored_barrier_gloo": "only implemented for GLOO",
    "test_monitored_barrier_gloo_subgroup": "only implemented for GLOO",
}


@pytest.mark.slow
def test_what_passes_on_gloo_passes_on_our_backend(tmp_path):
    path = tmp_path / "outcomes.json"
    subprocess.run([sys.executable, Path(__file__).with_name("torch_suite.py"), path], check=True)
    outcomes = json.loads(path.read_text())
    ours = outcomes["torch_ext"]
    unexplained = [
        f"{name}\n{ours[name]}"
        for name, on_gloo in outcomes["gloo"].items()
        if on_gloo == "passed"
        and not (name in NAME_OR_WORDING and NAME_OR_WORDING[name] in ours[name])
    ]
    assert not unexplained, "\n".join(unexplained)
    assert list(ours.values()).count("passed") >= 80
