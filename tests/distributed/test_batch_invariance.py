"""torch_ext.distributed.all_reduce and its relatives, above all on Gloo's transport."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import OPS_AND_DTYPES, assert_same_bits, contributions, on_ranks, reduce_op, reference
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torch_ext.distributed import all_reduce, fixed_order_hook, reduce_scatter
from torch_ext.distributed.fixed_order import pieces


def use_tiny_pieces():
    """For a rank, which ends with its test."""
    pieces._PIECE_BYTES, pieces._GATHER_ALL_BYTES = 256, 0


def reduced(x, *arguments, **options):
    all_reduce(result := x.clone(), *arguments, **options)
    return result


@on_ranks(3)
def test_gloo_gives_the_bits_of_our_backend_for_every_op_and_dtype(rank, size):
    gloo = dist.new_group(backend="gloo")
    for tiny in (False, True):
        if tiny:
            use_tiny_pieces()
        for seed, (op, dtype) in enumerate(OPS_AND_DTYPES):
            x = contributions(size, 41, dtype, seed)[rank]
            ours = reduced(x, reduce_op(op))
            assert_same_bits(reduced(x, reduce_op(op), gloo), ours, f"{op} {dtype}")


@on_ranks(1, 3, backend="gloo")
def test_any_size_gives_the_promised_bits(rank, size):
    columns = contributions(size, 101)
    sums = reference(columns)
    # The last is more than one piece, and no multiple of three.
    for count in (0, 1, 2, 1000, 87_382, 87_384, 4_200_001):
        index = torch.arange(count) % 101
        assert torch.equal(reduced(columns[rank, index]), sums[index]), count
    assert_same_bits(reduced(columns[rank, 0]), sums[0])


@on_ranks(3, backend="gloo")
@pytest.mark.parametrize("tiny", [False, True], ids=["whole", "pieces"])
def test_each_rank_may_have_its_own_strides_and_shape(rank, size, tiny):
    if tiny:
        use_tiny_pieces()
    inputs = contributions(size, 210, torch.complex64)
    base = torch.zeros(7, 11, 12, dtype=torch.complex64)
    views = [base[:, :5, ::2], base.permute(2, 0, 1)[1:4, :, :10].conj(), base.view(-1)[:420:2]]
    x = views[rank].copy_(inputs[rank].view(views[rank].shape))
    part = torch.empty(10, 7, dtype=x.dtype).T
    reduce_scatter(part, x)
    all_reduce(x)
    assert_same_bits(x.flatten(), reference(inputs))
    assert_same_bits(part.flatten(), reference(inputs).chunk(size)[rank])
    assert base.count_nonzero() == 210


@on_ranks(2, backend="gloo")
def test_a_reduce_scatter_in_pieces_may_write_anywhere_in_its_input(rank, size):
    use_tiny_pieces()
    inputs = contributions(size, 200)
    for start, step in ((100 * rank, 1), (100 - 100 * rank, 1), (37, 1), (1, 2)):
        x = inputs[rank].clone()
        output = x[start::step][:100]
        reduce_scatter(output, x)
        assert_same_bits(output, reference(inputs).chunk(size)[rank], start)


@on_ranks(2, backend="gloo")
def test_scratch_stays_within_64_mib():
    def kibibytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    x = torch.ones(2, 1 << 12, 1 << 12).transpose(0, 1)
    output = torch.ones(1 << 11, 1 << 13)
    Path("/proc/self/clear_refs").write_text("5")  # Starts the record of the peak anew.
    before = kibibytes("VmRSS")
    all_reduce(x)
    reduce_scatter(output, x)
    assert kibibytes("VmHWM") - before <= 64 << 10
    assert output.min() == 4 == output.max()


@on_ranks(3, backend="gloo")
def test_bad_calls_raise_on_every_rank_and_write_nothing(rank):
    x = torch.ones(3, 3)
    for odd, message in [
        (lambda: all_reduce(x.double()), "dtype: rank 0 passed float32, rank 2 passed float64"),
        (lambda: all_reduce(x[0]), "size: rank 0 .* 9 .* rank 2 .* 3 "),
        (lambda: reduce_scatter(x[0], x), "collective: rank 0 passed all_reduce, rank 2"),
        (lambda: all_reduce(x[0].expand(3, 3)), "arguments: .* rank 2 passed tensors that it ref"),
    ]:
        with pytest.raises(dist.DistBackendError, match=f"ranks disagree on {message}"):
            odd() if rank == 2 else all_reduce(x)
    for arguments, message in [
        ((torch.ones(5).unfold(0, 3, 1),), "elements of the output share memory"),
        ((x.to_sparse(),), "only dense tensors"),
        ((x, "sum"), "op must be a torch.distributed.ReduceOp, not 'sum'"),
        ((x, dist.ReduceOp.BAND), "BAND is not defined for float32"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            all_reduce(*arguments)
    pair = dist.new_group([0, 2])
    all_reduce(x, group=pair)
    assert x.unique().tolist() == [1 if rank == 1 else 2]


def trained(group, hook, bucket_cap_mb):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 33), nn.Tanh(), nn.Linear(33, 33), nn.Linear(33, 7))
    ddp = DistributedDataParallel(model, process_group=group, bucket_cap_mb=bucket_cap_mb)
    if hook:
        ddp.register_comm_hook(group, hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(4):
        optimizer.zero_grad()
        ddp(torch.randn(4, 10)).square().mean().backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@on_ranks(3, backend="gloo")
def test_ddps_weights_do_not_depend_on_the_bucket_size_or_the_backend():
    weights = trained(None, fixed_order_hook, 25)
    assert_same_bits(trained(None, fixed_order_hook, 0.001), weights)
    assert_same_bits(trained(dist.new_group(backend="torch_ext"), fixed_order_hook, 0.001), weights)
    plain = trained(None, None, 25)
    torch.testing.assert_close(weights, plain)
    assert not torch.equal(trained(None, None, 0.001), plain), "Gloo alone does depend on it"


@on_ranks(4, backend="gloo")
def test_a_row_parallel_layers_sum_does_not_depend_on_the_batch(rank):
    torch.manual_seed(rank)
    # Each rank's share is computed once, since a matmul's own bits may depend on the batch.
    share = nn.Linear(8, 96)(torch.randn(1000, 8)).detach()
    whole = reduced(share)
    for rows in (slice(0, 1), slice(999, None), slice(3, 40)):
        assert_same_bits(reduced(share[rows]), whole[rows])
    gloos, gloos_alone = share.clone(), share[3:40].clone()
    dist.all_reduce(gloos)
    dist.all_reduce(gloos_alone)
    assert not torch.equal(gloos_alone, gloos[3:40]), "Gloo alone does depend on it"


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return reduced(x)

    @staticmethod
    def backward(ctx, gradient):
        return reduced(gradient)


@on_ranks(3, backend="gloo", timeout=400)
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_they_trace_in_one_graph(rank, size, compiler):
    def layer(x, group):
        y = x * 2
        all_reduce(y, group=group)
        part = x.new_empty(x.shape[1:])
        reduce_scatter(part, x, dist.ReduceOp.MAX, group)
        return y, part, SumOverRanks.apply(x)

    compiled = torch.compile(layer, backend=compiler, fullgraph=True, dynamic=True)
    for group in (None, dist.new_group(backend="torch_ext"))[: 1 + (compiler == "aot_eager")]:
        for width in (5, 8):
            inputs = contributions(size, (size, width))
            x = inputs[rank].clone().requires_grad_()
            y, part, total = compiled(x, group)
            (y + total).sum().backward()
            assert_same_bits(y.detach(), reference(inputs * 2))
            assert_same_bits(part, inputs.amax(0)[rank])
            assert_same_bits(total.detach(), reference(inputs))
            assert x.grad.unique().tolist() == [2 + size]


@on_ranks(2, backend="gloo")
def test_a_compiled_rank_takes_part_though_it_ignores_the_result(rank):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        first, second = reduced(x), reduced(x * 10)
        return second if rank else (first, second)

    with torch.inference_mode():
        result = step(torch.tensor(rank + 1.0))
    assert result == (30 if rank else (3, 30))


@on_ranks(2, backend="gloo")
def test_an_op_with_a_factor_runs_outside_the_graph(rank, size):
    inputs = contributions(size, 9)
    compiled = torch.compile(reduced, backend="aot_eager")
    assert_same_bits(
        compiled(inputs[rank], reduce_op("PREMUL_SUM")), reference(inputs, "PREMUL_SUM")
    )
