"""Bad arguments, and ranks that disagree, raise before anything is written."""

import time

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, premul_sum

from torch_ext._compat.collectives import all_gather_single, reduce_scatter_single

Op = dist.ReduceOp


def coalesced(tensors, group):
    with dist._coalescing_manager(group):
        for tensor in tensors:
            dist.all_reduce(tensor, group=group)


def cases(odd, size, new):
    """Calls that the last rank, which is `odd`, makes differently, and what all must then say."""
    n = 4 + odd
    yield (
        lambda g: dist.broadcast(new(4), 0, g) if odd else dist.all_reduce(new(4), group=g),
        "collective: rank 0 called all_reduce, {} called broadcast",
    )
    yield (
        lambda g: dist.barrier(g) if odd else dist.all_reduce(new(0), group=g),
        "collective: rank 0 called all_reduce, {} called barrier",
    )
    dtype = torch.int32 if odd else torch.float32
    yield (
        lambda g: reduce_scatter_single(new(4, dtype), new(4 * size, dtype), group=g),
        "dtype: rank 0 passed float32, {} passed int32",
    )
    yield (
        lambda g: dist.all_reduce(new(4), Op.MAX if odd else Op.SUM, g),
        "op: rank 0 passed SUM, {} passed MAX",
    )
    yield (
        lambda g: dist.all_reduce(new(4), premul_sum(0.25 if odd else 0.5), g),
        "op: rank 0 passed PREMUL_SUM(0.5), {} passed PREMUL_SUM(0.25)",
    )
    yield (
        lambda g: dist.all_reduce(new(0 if odd else 1 << 20), group=g),
        "size: rank 0 passed 1048576 elements, {} passed 0 elements",
    )
    yield (
        lambda g: all_gather_single(new(n * size), new(n), g),
        f"size: rank 0 passed {4 * size} elements (4 per rank), "
        f"{{}} passed {5 * size} elements (5 per rank)",
    )
    counts = [1, 2, 1, 1][:size] if odd else [2, 1, 1, 1][:size]
    yield (
        lambda g: dist.reduce_scatter(new(counts[g.rank()]), list(map(new, counts)), group=g),
        f"size: rank 0 and {{}} divide {size + 1} elements differently",
    )
    yield (lambda g: dist.reduce(new(4), int(odd), group=g), "root: rank 0 passed 0, {} passed 1")
    yield (
        lambda g: coalesced([new(4), new(4), new(n)], g),
        "size: rank 0 passed 4 elements, {} passed 5 elements",
    )
    yield (
        lambda g: coalesced([new(4) for _ in range(n)], g),
        "the number of tensors: rank 0 passed 4, {} passed 5",
    )
    yield (
        lambda g: dist.all_to_all_single(new(n * size), new(n * size), group=g),
        "size: rank 0 sends 4 elements to {}, which expects 5",
    )
    yield (
        lambda g: dist.gather(new(n), None if g.rank() else [new(4) for _ in range(size)], 0, g),
        "size: rank 0 passed 4 elements, {} passed 5 elements",
    )


@on_ranks(2, "1x2x2", "1x3x1")
def test_every_rank_names_both_sides_and_writes_nothing(rank, size):
    made = []

    def new(count, dtype=torch.float32):
        made.append(torch.full((count,), 10 * rank + len(made), dtype=dtype))
        return made[-1]

    for call, message in cases(rank == size - 1, size, new):
        group = dist.new_group()
        expected = "ranks disagree on " + message.format(f"rank {size - 1}")
        with pytest.raises(dist.DistBackendError) as error:
            call(group)
        assert str(error.value).split(": ", 1)[1] == expected
        assert all((x == 10 * rank + i).all() for i, x in enumerate(made))

        for async_op in (False, True):
            with pytest.raises(dist.DistBackendError) as error:
                dist.barrier(group, async_op)
            assert str(error.value) == f"barrier: {expected}"
        dist.destroy_process_group(group)


@on_ranks(3)
def test_a_subgroup_names_ranks_as_the_job_does(rank):
    group = dist.new_group([1, 2])
    if rank > 0:
        message = r"rank 1 \(number 0 in the group\) passed 1 elements, rank 2 \(number 1 in"
        with pytest.raises(dist.DistBackendError, match=message):
            dist.all_reduce(torch.ones(rank), group=group)


@on_ranks(2)
def test_bad_arguments_name_their_cause_and_leave_the_group_usable(rank):
    x, freed = torch.ones(4), torch.ones(4)
    freed.untyped_storage().resize_(0)
    negated = torch.tensor([1 + 2j]).conj().imag
    for call, message in [
        (lambda: dist.all_reduce(x, Op.BAND), "all_reduce: BAND is not defined for float32"),
        (lambda: dist.all_reduce(x.bool(), Op.AVG), "all_reduce: AVG is not defined for bool"),
        (lambda: dist.all_reduce(x.unfold(0, 3, 1)), "holds one element at several indices"),
        (lambda: dist.irecv(x.unfold(0, 3, 1), 1 - rank), "holds one element at several indices"),
        (lambda: dist.all_reduce(negated), "lazily conjugated or negated view; call resolve_"),
        (lambda: dist.irecv(negated, 1 - rank), "lazily conjugated or negated"),
        (lambda: reduce_scatter_single(negated, x[:2]), "lazily conjugated or negated"),
        (lambda: dist.all_gather([negated, x[:1]], x[1:2]), "lazily conjugated or negated"),
        (lambda: reduce_scatter_single(x, x), "output of 4 elements, the input needs 8, but has 4"),
        (lambda: all_gather_single(x, x), "input of 4 elements, the output needs 8, but has 4"),
        (lambda: reduce_scatter_single(x[:2].int(), x), "one dtype, but got float32 and int32"),
        (lambda: dist.reduce_scatter(x, [x]), "one tensor for each of 2 ranks, but has 1"),
        (lambda: dist.all_gather([x, x], x[:1]), f"tensor {rank} of the list has 4 elements"),
        (lambda: dist.all_reduce(x[0].expand(4)), "holds one element at several indices"),
        (lambda: dist.all_reduce(freed), "storage has been freed"),
        (lambda: dist.broadcast(x, group_src=2), "there is no rank 2 in a group of 2"),
        (lambda: dist.all_to_all_single(x, x, [1, 1], [2, 2]), r"4 rows of the output .* \[1, 1\]"),
        (lambda: dist.isend(x, rank), f"rank {rank} is not another rank of this group"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    dist.all_reduce(x)
    assert x.tolist() == [2] * 4


@on_ranks(2)
def test_a_call_that_one_rank_refuses_does_not_pair_with_its_next(rank):
    x = torch.ones(4)
    if rank == 1:
        with pytest.raises(TypeError):
            dist.all_reduce(x, Op.BAND)
    start = time.monotonic()
    with pytest.raises(dist.DistBackendError, match="rank 1 called a collective with arguments"):
        dist.all_reduce(x)
    assert time.monotonic() - start < 5
    assert x.tolist() == [1] * 4


@on_ranks(2)
def test_a_lazily_negated_input_counts_with_its_sign_and_gloo_is_left_alone(size):
    negated, output = torch.tensor([1 + 2j]).conj().imag, torch.empty(size)
    all_gather_single(output, negated)
    assert output.tolist() == [-2] * size
    gloo = dist.new_group(backend="gloo")
    all_gather_single(output.zero_(), negated, gloo)
    dist.all_reduce(negated, group=gloo)
    assert output.tolist() == [-2] * size


@on_ranks(2)
def test_autograd_notices_a_collective_that_overwrites_a_saved_tensor(rank):
    one, two = torch.ones(1), torch.ones(2)
    for call in [
        lambda saved: all_gather_single(saved, one),
        lambda saved: all_gather_single(saved, one, async_op=True).wait(),
        lambda saved: dist.all_gather(list(saved.chunk(2)), one),
        lambda saved: reduce_scatter_single(saved, torch.ones(4)),
        lambda saved: dist.all_reduce(saved),
        lambda saved: dist.all_to_all_single(saved, two),
        lambda saved: dist.scatter(saved, None if rank else [two, two]),
        lambda saved: (dist.isend(two, 1 - rank), dist.recv(saved)),
    ]:
        saved = torch.ones(2)
        loss = (torch.ones(2, requires_grad=True) * saved).sum()
        call(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    # An input is only read.
    loss = (torch.ones(1, requires_grad=True) * one).sum()
    all_gather_single(two, one)
    dist.broadcast(two if rank else one.expand(2), 0)
    loss.backward()
