import pytest
import torch

from torch_ext._extension import build_info


@pytest.fixture(autouse=True, scope="session")
def _needs_the_ops():
    if missing := {"gcd", "scan"} - set(build_info.families):
        pytest.skip(f"this build leaves out {' and '.join(sorted(missing))}")


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()
