import pytest
import torch.distributed as dist

from torch_ext._extension import build_info

if "comm" not in build_info.families:
    pytest.skip("this build leaves out comm", allow_module_level=True)

from torch_ext._compat import process_groups, sequence_numbers
from torch_ext._compat.version import TORCH
from torch_ext.distributed.launch import run_ranks


def test_the_private_names_are_still_there():
    def main():
        assert process_groups.cpu_backend(dist.group.WORLD).name() == "torch_ext"
        timeout = dist.default_pg_timeout
        gloo = process_groups.eager_gloo_group(dist.HashStore(), 0, 1, timeout, ["lo"])
        assert (gloo.options._threads, len(gloo.options._devices)) == (1, 1)

    run_ranks(1, main)


@pytest.mark.skipif(TORCH < (2, 15), reason="this torch lacks the hook")
def test_the_flight_recorders_hook_is_still_there():
    assert process_groups.flight_recorder_follows_backends()


@pytest.mark.skipif(TORCH >= (2, 14), reason="this torch needs no workaround")
def test_torch_still_refuses_other_backends_a_sequence_number():
    def main():
        with pytest.raises(RuntimeError, match="does not yet support sequence numbers"):
            sequence_numbers.torchs_sequence_number(dist.group.WORLD)

    run_ranks(1, main)
