import pytest

from torch_ext._extension import build_info

pytest.register_assert_rewrite("ranks")


def pytest_pycollect_makemodule():
    if "comm" not in build_info.families:
        pytest.skip("this build leaves out comm")
