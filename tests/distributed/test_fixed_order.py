"""The op reduce_ranks, and the fixed order that it brings to other backends."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import (
    FACTOR,
    OPS_AND_DTYPES,
    assert_same_bits,
    contributions,
    on_ranks,
    reduce_op,
    reference,
)

import torch_ext.distributed
from torch_ext._extension import _C

ops = torch.ops.torch_ext


def test_every_op_dtype_number_of_ranks_and_tail():
    for seed, (op, dtype) in enumerate(OPS_AND_DTYPES):
        for ranks, count in ((1, 70), (2, 1), (3, 2049), (7, 515), (13, 33)):
            x = contributions(ranks, count, dtype, seed)
            result = ops.reduce_ranks(x, op, FACTOR if op == "PREMUL_SUM" else 1.0)
            expected = reference(x, op)
            if dtype.is_floating_point and expected.float().isnan().any():
                # Overflow in a float8 format without infinities.
                torch.testing.assert_close(
                    result.float(), expected.float(), rtol=0, atol=0, equal_nan=True
                )
            else:
                assert_same_bits(result, expected, f"{op} {dtype} {ranks}")


def test_nothing_around_the_output_is_written():
    for count in range(1, 140):
        x = contributions(3, count, torch.bfloat16)
        base = torch.zeros(count + 2, dtype=torch.bfloat16)
        ops.reduce_ranks_into(x, "SUM", 1.0, base[1:-1])
        assert_same_bits(base[1:-1], reference(x))
        assert base[0] == 0 == base[-1]


def test_every_nan_becomes_the_same_one():
    x = torch.tensor([[0x7FC00001, 0x7F800000], [-0x300000, -0x800000]], dtype=torch.int32)
    assert ops.reduce_ranks(x.view(torch.float32)).view(torch.int32).tolist() == [0x7FC00000] * 2


def test_the_other_instruction_sets_of_this_machine():
    lesser = {"avx512": ["avx2", "default"], "avx2": ["default"], "baseline": []}
    if not lesser[_C.instruction_set()]:
        pytest.skip("the baseline is the only instruction set in use here")
    for capability in lesser[_C.instruction_set()]:
        command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "tail or around or nan"]
        subprocess.run(command, env={**os.environ, "ATEN_CPU_CAPABILITY": capability}, check=True)


def test_strides_threads_and_aliasing_change_no_bit(threads):
    threads(3)
    x = contributions(5, (301, 403))
    expected = reference(x)
    assert_same_bits(ops.reduce_ranks(x), expected)
    assert_same_bits(ops.reduce_ranks(x.mT), expected.T)
    assert_same_bits(ops.reduce_ranks(x[::2]), reference(x[::2]))
    ops.reduce_ranks_into(x, "SUM", 1.0, x[1])
    assert_same_bits(x[1], expected)
    assert ops.reduce_ranks(torch.empty(3, 0, 2)).shape == (0, 2)


def test_it_passes_opcheck_and_compiles_with_dynamic_shapes():
    x = contributions(3, (4, 5))
    torch.library.opcheck(ops.reduce_ranks.default, (x, "AVG"))
    torch.library.opcheck(ops.reduce_ranks_into.default, (x, "MAX", 1.0, torch.empty(4, 5)))
    compiled = torch.compile(
        lambda x: ops.reduce_ranks(x, "AVG"), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for each in (x, contributions(6, (2, 9))):
        assert_same_bits(compiled(each), reference(each, "AVG"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(0, 2),), r"x needs one or more ranks along its first dimension, .* \[0, 2\]"),
        ((torch.ones(2, 2), "MEAN"), "unknown op 'MEAN'; choose among SUM, AVG"),
        ((torch.ones(2, 2), "SUM", 2.0), "SUM takes no factor"),
        ((torch.ones(2, 2, dtype=torch.complex64), "MAX"), "MAX is not defined for complex64"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, message):
    with pytest.raises((TypeError, ValueError), match=f"reduce_ranks: {message}"):
        ops.reduce_ranks(*arguments)


@on_ranks(3)
def test_gloo_gives_the_bits_of_our_backend(rank, size):
    gloo = dist.new_group(backend="gloo")
    for seed, (op, dtype) in enumerate(OPS_AND_DTYPES):
        inputs = contributions(size, (size, 2, 37), dtype, seed)
        ours, theirs = torch.empty(2, 37, dtype=dtype), torch.empty(37, 2, dtype=dtype).T
        torch_ext.distributed.reduce_scatter(ours, inputs[rank], reduce_op(op))
        torch_ext.distributed.reduce_scatter(theirs, inputs[rank], reduce_op(op), gloo)
        assert_same_bits(theirs, ours, f"{op} {dtype}")

    torch_ext.distributed.reduce_scatter(torch.empty(0), torch.empty(0), group=gloo)
    with pytest.raises(ValueError, match="the input needs 6, but has 5"):
        torch_ext.distributed.reduce_scatter(torch.empty(2), torch.empty(5), group=gloo)


@on_ranks(2, "1x2x1")
def test_flushing_denormals_on_a_thread_or_a_rank_changes_no_bit(rank):
    tiny = torch.full((2, 64), 1000, dtype=torch.int32).view(torch.float32)
    assert torch.set_flush_denormal(rank == 0)
    results = [ops.reduce_ranks(tiny), tiny.clone(), tiny.clone()]
    dist.all_reduce(results[1])
    dist.all_reduce(results[2], async_op=True).get_future().wait()
    for result in results:
        assert result.view(torch.int32).unique().tolist() == [2000]
    assert tiny.sum(0).view(torch.int32)[0] == 2000 * rank, "the caller's setting must stay"


@on_ranks(3, backend="gloo")
def test_ranks_that_disagree_on_gloo_all_raise(rank):
    usual = {"output": torch.zeros(1), "input": torch.ones(3), "op": dist.ReduceOp.SUM}
    for odd, message in [
        ({"input": torch.ones(3).int()}, "dtype: rank 0 passed float32, rank 2 passed int32"),
        ({"op": dist.ReduceOp.MAX}, "op: rank 0 passed SUM, rank 2 passed MAX"),
        ({"op": reduce_op("PREMUL_SUM")}, r"op: .* rank 2 passed PREMUL_SUM\(0.3\)"),
        ({"output": torch.zeros(2), "input": torch.ones(6)}, "size: rank 0 .* 3 .* rank 2 .* 6 "),
        ({"output": torch.zeros(0), "input": torch.ones(0)}, "size: rank 0 .* 3 .* rank 2 .* 0 "),
        ({"output": torch.zeros(2)}, "output size: rank 0 passed 1 .* rank 2 passed 2 "),
    ]:
        with pytest.raises(dist.DistBackendError, match=f"ranks disagree on {message}"):
            torch_ext.distributed.reduce_scatter(**(usual | odd if rank == 2 else usual))
        assert usual["output"].item() == 0
    torch_ext.distributed.reduce_scatter(**usual)
    assert usual["output"].item() == 3
