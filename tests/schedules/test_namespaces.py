"""Two hosts that are really apart: network namespaces, with one link and no declared topology."""

import time

import pytest
import torch
import torch.distributed as dist
from expected import contributions, promised_sum

from bench import two_hosts
from torch_ext._extension import build_info

pytestmark = pytest.mark.skipif("comm" not in build_info.families, reason="built without comm")

TIMEOUT = 4


@pytest.fixture(scope="module", autouse=True)
def _namespaces():
    if reason := two_hosts.why_unavailable():
        pytest.skip(reason)


def sum_and_count_bytes(count):
    rows = contributions(4, count, torch.float32)
    mine = rows[dist.get_rank()].clone()
    _, before = two_hosts.bytes_sent()
    dist.barrier()
    dist.all_reduce(mine)
    dist.barrier()
    assert torch.equal(mine, promised_sum([[[0, 1], [2, 3]]], rows))
    return two_hosts.bytes_sent()[1] - before


def test_a_tensor_crosses_the_link_once_each_way():
    count = 1 << 21
    for sent in two_hosts.run_on_two_hosts(sum_and_count_bytes, count):
        # A ring would send 1.5 times the tensor, and ranks that found no neighbour twice.
        assert 1 < sent / (4 * count) < 1.05


def reduce_until_the_link_is_cut(when):
    tensor = torch.ones(1 << 24)
    dist.barrier()
    if when == "before" and dist.get_rank() == 0:
        time.sleep(0.5)
        two_hosts.iproute(f"ip link set {two_hosts.LINK} down")
    start = time.monotonic()
    with pytest.raises(dist.DistBackendError, match=r"timed out .* rank \d"):
        while True:
            work = dist.all_reduce(tensor, async_op=True)
            if when == "during" and dist.get_rank() == 0:
                time.sleep(0.2)
                two_hosts.iproute(f"ip link set {two_hosts.LINK} down")
            work.wait()
    return time.monotonic() - start


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_cut_link_ends_in_an_error_at_the_timeout(when):
    options = {"timeout": 40, "group_timeout": TIMEOUT}
    for seconds in two_hosts.run_on_two_hosts(reduce_until_the_link_is_cut, when, **options):
        assert TIMEOUT - 1 < seconds < TIMEOUT + 10
