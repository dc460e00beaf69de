import pytest

from torch_ext._extension import build_info


def pytest_pycollect_makemodule():
    if "comm" not in build_info.families:
        pytest.skip("this build leaves out comm")
