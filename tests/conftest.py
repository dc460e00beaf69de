import pytest
import torch

from torch_ext._extension import build_info

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() and build_info.gpu != "none" else ["cpu"]


def pytest_configure(config):
    config.addinivalue_line("markers", "once: not repeated for each instruction set")
    config.addinivalue_line("markers", "cpu_only: holds for the CPU kernels alone")


def pytest_collection_modifyitems(items):
    for item in items:
        for family in ("gcd", "scan"):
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
