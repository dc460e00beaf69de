import pytest
import torch.distributed as dist

from torch_ext._compat.collectives import group_named, premul_factor
from torch_ext._compat.version import TORCH


def test_the_new_names_of_collectives_come_with_torch_2_13():
    assert hasattr(dist, "reduce_scatter_single") == (TORCH >= (2, 13))
    assert hasattr(dist, "all_gather_single") == (TORCH >= (2, 13))


def test_the_factor_is_read_on_every_release():
    assert premul_factor(dist._make_nccl_premul_sum(0.25)) == 0.25
    assert TORCH >= (2, 12) or not hasattr(dist.ReduceOp, "factor")


@pytest.mark.skipif(not dist.is_gloo_available(), reason="needs Gloo")
def test_only_a_private_function_finds_a_group_by_name():
    assert not hasattr(dist, "resolve_process_group")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group = dist.new_group([0])
        assert group_named(group.group_name) is group
    finally:
        dist.destroy_process_group()
