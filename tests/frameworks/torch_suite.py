"""Runs the installed torch's own distributed_test, and writes each test's outcome as JSON.

    python torch_suite.py OUTCOMES.json [TEST ...]

Torch would start new interpreters for each test. Here the same ranks run one test after another,
each in a new group, until one fails. This is a program of its own because importing those tests
changes torch's global settings.
"""

import json
import os
import sys
import tempfile
import time
import unittest
from datetime import timedelta
from pathlib import Path
from unittest import mock

RANKS = 3
# Tests are selected on import, by the backend's name. We want all that Gloo must pass.
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), CUDA_VISIBLE_DEVICES="")
os.environ.update(MASTER_ADDR="127.0.0.1")

import torch._dynamo  # noqa: E402 - once, and not in every rank that makes an optimizer.
import torch.distributed as dist  # noqa: E402
from torch.testing._internal.common_distributed import TEST_SKIPS  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

from torch_ext.distributed.launch import RankError, run_ranks  # noqa: E402


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def _barrier(self, *args, **kwargs):
        # It polls files ten times a second, which would take most of the run.
        with mock.patch("time.sleep", lambda _, sleep=time.sleep: sleep(0.002)):
            super()._barrier(*args, **kwargs | {"timeout": 60})


def run_test(name, backend, folder):
    for part in ("barrier", "test_dir"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    os.environ.update(BACKEND=backend, TEMP_DIR=str(folder))
    # These tests build their model only for a name that they know. Their group is still ours.
    distributed_test.BACKEND = "gloo" if "accumulate_gradients_no_sync" in name else backend
    distributed_test.Barrier.barrier_id = 0
    case = Suite(name)
    case.rank, case.file_name = int(os.environ["RANK"]), str(folder / "store")
    torch.manual_seed(0)
    dist.init_process_group(backend, case.init_method, timedelta(seconds=60), RANKS, case.rank)
    case._barrier()
    outcome = "passed"
    try:
        getattr(case, name)()
    except unittest.SkipTest:
        outcome = "skipped"
    except SystemExit as stop:
        if stop.code not in {skip.exit_code for skip in TEST_SKIPS.values()}:
            raise
        outcome = "skipped"
    case._barrier()
    dist.destroy_process_group()
    if case.rank == 0:
        (folder / "outcome").write_text(outcome)


def run_tests(names, backend):
    """Gives each test "passed", "skipped", or the ranks' tracebacks."""
    outcomes = {}

    def main(folder):
        for name in names[len(outcomes) :]:
            with mock.patch.dict(os.environ):
                run_test(name, backend, Path(folder, name))

    while len(outcomes) < len(names):
        with tempfile.TemporaryDirectory() as folder:
            try:
                run_ranks(RANKS, main, folder, backend=None, timeout=500)
                error = None
            except RankError as raised:
                error = str(raised)
            outcomes |= {p.parent.name: p.read_text() for p in Path(folder).glob("*/outcome")}
        if error:
            outcomes[names[min(len(outcomes), len(names) - 1)]] = error
    return outcomes


def main(path, *names):
    names = names or unittest.defaultTestLoader.getTestCaseNames(Suite)
    names = [name for name in names if not getattr(getattr(Suite, name), "__unittest_skip__", 0)]
    outcomes = run_tests(names, "torch_ext")
    failed = [name for name in names if outcomes[name] not in ("passed", "skipped")]
    Path(path).write_text(json.dumps({"torch_ext": outcomes, "gloo": run_tests(failed, "gloo")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
