import collections
import itertools
import sys
import types
import unittest

import pytest
import torch

from torch_ext._extension import build_info

try:
    import expecttest  # noqa: F401
except ModuleNotFoundError:
    # GPU machines may lack it. Torch's OpInfos import it only for a base class, and so still run.
    stand_in = sys.modules["expecttest"] = types.ModuleType("expecttest")
    stand_in.TestCase = unittest.TestCase
    stand_in.assert_expected_inline = lambda *_, **__: pytest.skip("snapshots need expecttest")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() and build_info.gpu != "none" else ["cpu"]


def pytest_addoption(parser):
    parser.addoption(
        "--every", type=int, default=1, metavar="N", help="run only every Nth test of each file"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "once: not repeated for each instruction set")
    config.addinivalue_line("markers", "cpu_only: holds for the CPU kernels alone")


@pytest.hookimpl(trylast=True)  # After -k and -m have chosen.
def pytest_collection_modifyitems(config, items):
    every, counts = config.getoption("every"), collections.defaultdict(itertools.count)
    items[:] = [item for item in items if next(counts[item.path]) % every == 0]
    # With a GPU build of torch, a process that has run a backward pass cannot fork ranks that do.
    items.sort(key=lambda item: item.path.parent.name not in ("distributed", "frameworks"))
    for item in items:
        for family in ("gcd", "scan", "selective_scan"):
            if item.path.name.startswith(f"test_{family}") and family not in build_info.families:
                item.add_marker(pytest.mark.skip(reason=f"this build leaves out {family}"))


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Gives torch.set_num_threads, and undoes it afterwards."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
