"""The native collectives give the fixed tree's bits, in every form."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import (
    OPS_AND_DTYPES,
    assert_same_bits,
    contributions,
    on_ranks,
    premul_sum,
    reduce_op,
    reference,
    run_layout,
)

from torch_ext._compat.collectives import all_gather_single, reduce_scatter_single

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

# Hosts of two consecutive ranks have the tree of a single host.
LAYOUTS = (1, 2, 3, "1x2x2")


@on_ranks(1, 2, 5, "1x3x1", "2x1x2")
def test_every_op_and_dtype(rank, size):
    for seed, (op, dtype) in enumerate(OPS_AND_DTYPES):
        inputs = contributions(size, (size, 301), dtype, seed)
        expected = reference(inputs, op)
        output = torch.empty(301, dtype=dtype)
        reduce_scatter_single(output, inputs[rank], reduce_op(op))
        assert_same_bits(output, expected[rank], f"reduce_scatter {op} {dtype}")
        dist.all_reduce(inputs[rank], reduce_op(op))
        assert_same_bits(inputs[rank], expected, f"all_reduce {op} {dtype}")


@on_ranks(*LAYOUTS, 8)
def test_every_size_from_nothing_to_many_rounds(rank, size):
    for dtype in (torch.float32, torch.bfloat16):
        for count in (0, 1, 7, 64, 1000, 32768, 32769, 600_001 // size):
            inputs = contributions(size, size * count, dtype, count)
            expected = reference(inputs).view(size, count)
            original = inputs[rank].clone()

            output = torch.empty(count, dtype=dtype)
            reduce_scatter_single(output, inputs[rank])
            assert_same_bits(output, expected[rank], count)
            assert_same_bits(inputs[rank], original, "the input changed")

            gathered = torch.empty(size * count, dtype=dtype)
            all_gather_single(gathered, output)
            assert_same_bits(gathered, expected.flatten(), count)

            # Fewer elements than ranks, and counts that the ranks do not divide.
            part = original[:count].clone()
            dist.all_reduce(part)
            assert_same_bits(part, expected.flatten()[:count], count)


@on_ranks(2)
def test_messages_beyond_the_caches(rank, size):
    count = 4_200_001
    x = torch.arange(size * count, dtype=torch.int32)
    output = torch.empty(count + 1, dtype=torch.int32)[1:]
    reduce_scatter_single(output, x + rank)
    assert torch.equal(output, (2 * x + 1).view(size, count)[rank])
    gathered = torch.empty_like(x)
    all_gather_single(gathered, output)
    assert torch.equal(gathered, 2 * x + 1)


@on_ranks(*LAYOUTS)
def test_stacked_and_list_forms_and_both_spellings(rank, size):
    inputs = contributions(size, (size, 3, 5))
    expected = reference(inputs)
    for call in (
        lambda out: dist.reduce_scatter_tensor(out, inputs[rank]),
        lambda out: reduce_scatter_single(out, inputs[rank].view(size * 3, 5)),
        lambda out: dist.reduce_scatter(out, [x.clone() for x in inputs[rank]]),
    ):
        output = torch.empty(3, 5)
        call(output)
        assert_same_bits(output, expected[rank])

    stacked, listed = torch.empty(size, 3, 5), [torch.empty(3, 5) for _ in range(size)]
    dist.all_gather_into_tensor(stacked, output)
    dist.all_gather(listed, output)
    assert_same_bits(stacked, expected)
    assert_same_bits(torch.stack(listed), expected)


@on_ranks(*LAYOUTS)
def test_uneven_lists(rank, size):
    for counts in ([3, 0, 70_000, 5], [100_001, 1, 0, 33_000]):
        counts = counts[:size]
        inputs = contributions(size, sum(counts), torch.bfloat16)
        expected = reference(inputs, "AVG").split(counts)
        output = torch.empty(counts[rank], dtype=torch.bfloat16)
        dist.reduce_scatter(output, list(inputs[rank].split(counts)), dist.ReduceOp.AVG)
        assert_same_bits(output, expected[rank])

        gathered = [torch.empty(count, dtype=torch.bfloat16) for count in counts]
        dist.all_gather(gathered, output)
        assert_same_bits(torch.cat(gathered), torch.cat(expected))


@on_ranks(*LAYOUTS)
def test_reduce_and_broadcast_from_every_root(rank, size):
    for root in range(size):
        for shape in ((), (0,), (150_000,)):
            inputs = contributions(size, shape, seed=root)
            x = inputs[rank].clone()
            dist.reduce(x, root)
            assert_same_bits(x, reference(inputs) if rank == root else inputs[rank])
            dist.broadcast(x, root)
            assert_same_bits(x, reference(inputs))


@on_ranks(*LAYOUTS)
def test_coalesced_forms(rank, size):
    cases = [(5, torch.float32), (0, torch.int64), (40_000, torch.bfloat16)]
    inputs = [contributions(size, (size, count), dtype) for count, dtype in cases]
    expected = [reference(x) for x in inputs]

    outputs = [torch.empty(count, dtype=dtype) for count, dtype in cases]
    with dist._coalescing_manager():
        for output, x in zip(outputs, inputs, strict=True):
            reduce_scatter_single(output, x[rank])
    gathered = [torch.empty_like(x) for x in expected]
    with dist._coalescing_manager(async_ops=True) as manager:
        for whole, output in zip(gathered, outputs, strict=True):
            all_gather_single(whole, output)
    manager.wait()
    reduced = [x[rank].clone() for x in inputs]
    with dist._coalescing_manager():
        for x in reduced:
            dist.all_reduce(x)
    for results in zip(gathered, reduced, expected, strict=True):
        assert_same_bits(results[0], results[2])
        assert_same_bits(results[1], results[2])

    lists = [[torch.empty(2), torch.empty(3)] for _ in range(size)]
    dist.all_gather_coalesced(lists, [torch.full((2,), 1.0 * rank), torch.full((3,), -1.0 * rank)])
    assert [torch.cat(each).tolist() for each in lists] == [[r, r, -r, -r, -r] for r in range(size)]


@on_ranks(3)
def test_narrow_floats_are_rounded_once(rank, size):
    # In bfloat16, 256 + 1 is 256.
    x = torch.tensor([256.0 if i % size == rank else 1.0 for i in range(999)]).bfloat16()
    dist.all_reduce(x)
    assert x.tolist() == [258] * 999

    x = torch.tensor([60_000.0], dtype=torch.float16)
    dist.all_reduce(x, dist.ReduceOp.AVG)
    assert x.item() == 60_000


@on_ranks(3, "1x3x1")
def test_min_and_max_propagate_nan(rank, size):
    for op in (dist.ReduceOp.MIN, dist.ReduceOp.MAX):
        for dtype in (torch.float64, torch.float32, torch.float16, torch.float8_e4m3fn):
            x = torch.ones(size + 1)
            x[rank] = torch.nan
            x = x.to(dtype)
            dist.all_reduce(x, op)
            assert x.float().isnan().tolist() == [True] * size + [False]


@on_ranks(2)
def test_premul_sum_takes_a_tensor_for_its_factor(rank):
    x = torch.full((3,), 1.0 + rank)
    dist.all_reduce(x, premul_sum(torch.tensor([0.5])))
    assert x.tolist() == [1.5] * 3


@pytest.mark.parametrize("algorithm", ["direct", "halving"])
def test_the_algorithm_does_not_change_a_bit(algorithm):
    inputs = contributions(6, 100_003, torch.bfloat16)

    def main():
        x = inputs[dist.get_rank()].clone()
        dist.all_reduce(x)
        assert_same_bits(x, reference(inputs))

    run_layout(6, main, environment={"TORCH_EXT_ALGORITHM": algorithm})


@on_ranks(2)
def test_any_dtype_can_be_moved(rank, size):
    for dtype in (torch.bool, torch.uint16, torch.float8_e5m2, torch.complex128):
        inputs = contributions(size, 9, dtype)
        gathered = torch.empty_like(inputs)
        all_gather_single(gathered, inputs[rank])
        assert_same_bits(gathered, inputs)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_blocking_call_uses_intra_op_threads_and_keeps_its_bits():
    """In a process of its own, since OpenMP's threads do not survive a fork."""
    script = """
import os, torch, torch.distributed as dist
dist.init_process_group("torch_ext", store=dist.HashStore(), rank=0, world_size=1)
torch.set_num_threads(1)
op = torch._C._distributed_c10d._make_nccl_premul_sum(0.3)
x = torch.randn(3_000_001).bfloat16()
expected, reduced, gathered = (x.float() * 0.3).bfloat16(), x.clone(), torch.empty_like(x)
torch.set_num_threads(2)
before = len(os.listdir("/proc/self/task"))
dist.all_reduce(reduced, op)
assert len(os.listdir("/proc/self/task")) == before + 1
dist.all_gather([gathered], x)
assert torch.equal(reduced, expected) and torch.equal(gathered, x)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
