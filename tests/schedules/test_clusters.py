"""Real processes on declared clusters. Ranks on different hosts talk through the network."""

import json

import pytest
import torch
import torch.distributed as dist
from expected import contributions, promised_sum
from layouts import rank_table

from torch_ext._compat.collectives import all_gather_single, reduce_scatter_single
from torch_ext._extension import build_info
from torch_ext.distributed.algorithms import ALGORITHMS
from torch_ext.distributed.launch import run_ranks

pytestmark = pytest.mark.skipif("comm" not in build_info.families, reason="built without comm")

# Each is in the order of the tree.
CLUSTERS = {
    "two pods": [[[0, 1], [2, 3]], [[4, 5], [6, 7]]],
    "two hosts of three": [[[0, 1, 2], [3, 4, 5]]],
    "uneven interleaved hosts": [[[0, 3, 4], [1], [2, 5]]],
    "uneven pods": [[[0, 4], [2], [5]], [[1]], [[3, 6]]],
}


@pytest.fixture
def run_on(tmp_path):
    def run_on(pods, function, *arguments, algorithm=""):
        """Runs `function` on pods of hosts of ranks."""
        path = tmp_path / "rank_table.json"
        path.write_text(json.dumps(rank_table(pods)))
        environment = {"TORCH_EXT_TOPOLOGY": str(path), "TORCH_EXT_ALGORITHM": algorithm}
        size = sum(len(host) for pod in pods for host in pod)
        return run_ranks(size, function, *arguments, environment=environment, timeout=400)

    return run_on


@pytest.mark.parametrize(("hosts", "ranks"), [(1, 4), (4, 16)], ids=["1x1x4", "1x4x16"])
def test_int32_sum_of_100_elements_per_rank(run_on, hosts, ranks):
    size = hosts * ranks

    def values(rank):
        return [(rank + 1) * index - 7 * rank**2 for index in range(100 * size)]

    def main():
        whole = torch.tensor(values(dist.get_rank()), dtype=torch.int32)
        block, gathered = torch.empty(100, dtype=torch.int32), torch.empty_like(whole)
        reduce_scatter_single(block, whole)
        all_gather_single(gathered, block)
        dist.all_reduce(whole)
        return block.tolist(), gathered.tolist(), whole.tolist()

    pod = [list(range(host * ranks, (host + 1) * ranks)) for host in range(hosts)]
    total = [sum(column) for column in zip(*map(values, range(size)), strict=True)]
    for rank, result in enumerate(run_on([pod], main)):
        assert result == (total[100 * rank : 100 * (rank + 1)], total, total)


def check_bits(pods, group=None):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    for dtype in (torch.float32, torch.bfloat16):
        # Every message repeats the same 101 columns, so each sum recurs at all sizes and places.
        columns = contributions(size, 101, dtype)
        sums = promised_sum(pods, columns)
        for count in (1, 100, 5000, 150_001):
            index = torch.arange(count * size) % 101
            whole, wanted = columns[rank, index], sums[index]
            block, gathered = torch.empty(count, dtype=dtype), torch.empty_like(whole)
            reduce_scatter_single(block, whole, group=group)
            all_gather_single(gathered, block, group=group)
            dist.all_reduce(whole, group=group)
            assert torch.equal(block, wanted.chunk(size)[rank]), (dtype, count)
            assert torch.equal(gathered, wanted), (dtype, count)
            assert torch.equal(whole, wanted), (dtype, count)


@pytest.mark.parametrize("algorithm", ["", *ALGORITHMS], ids=lambda name: name or "picked")
@pytest.mark.parametrize("cluster", CLUSTERS)
def test_floats_have_the_promised_bits_at_every_size(run_on, cluster, algorithm):
    run_on(CLUSTERS[cluster], check_bits, CLUSTERS[cluster], algorithm=algorithm)


def test_the_inputs_would_show_another_tree():
    columns = contributions(6, 101, torch.float32)
    nested, flat = CLUSTERS["two hosts of three"], [[list(range(6))]]
    assert not torch.equal(promised_sum(nested, columns), promised_sum(flat, columns))


def test_hosts_of_a_power_of_two_give_the_bits_of_one_host(run_on):
    run_on(CLUSTERS["two pods"], check_bits, [[list(range(8))]])


def test_a_subgroup_sums_in_the_tree_of_its_own_hosts(run_on):
    def main():
        group = dist.new_group([1, 2, 3, 4, 5])
        if dist.get_rank() > 0:
            check_bits([[[0, 1], [2, 3, 4]]], group)

    run_on(CLUSTERS["two hosts of three"], main)
