"""Gather, scatter, all-to-all and sparse all-reduce."""

import pytest
import torch
import torch.distributed as dist
from ranks import assert_same_bits, contributions, on_ranks, reference


@on_ranks(1, 3, "1x2x2")
def test_gather_scatter_and_all_to_all(rank, size):
    for dtype, view in ((torch.float32, torch.clone), (torch.float8_e5m2, lambda x: x.mT)):
        table = view(contributions(size, (size, 4, 3), dtype))
        own = table[rank, 0]
        for root in range(size):
            listed = list(torch.empty_like(table[0])) if rank == root else None
            dist.gather(own, listed, root)
            if listed:
                assert_same_bits(torch.stack(listed), table[:, 0])
            output = torch.empty_like(own)
            dist.scatter(output, list(table[root]) if rank == root else None, root)
            assert_same_bits(output, table[root, rank])

        output = torch.empty_like(table[rank])
        dist.all_to_all_single(output, table[rank], async_op=True).wait()
        assert_same_bits(output, table[:, rank])
        dist.all_to_all_single(output, output)
        assert_same_bits(output, table[rank])


@on_ranks(3, "1x2x2")
@pytest.mark.parametrize("width", [2, 70_001])
def test_uneven_all_to_all(rank, size, width):
    def piece(source, target):
        return torch.arange(source * target * width).view(-1, width) + 10 * source + target

    inputs = [piece(rank, peer) for peer in range(size)]
    expected = torch.cat([piece(peer, rank) for peer in range(size)])
    splits = [len(x) for x in inputs]
    output = torch.empty_like(expected)
    dist.all_to_all_single(output, torch.cat(inputs), splits, splits)
    assert torch.equal(output, expected)
    dist.all_to_all(list(output.zero_().split(splits)), inputs)
    assert torch.equal(output, expected)


@on_ranks(3)
def test_objects(rank, size):
    gathered = [None] * size
    dist.all_gather_object(gathered, {"rank": "x" * rank})
    assert gathered == [{"rank": "x" * r} for r in range(size)]
    received = [None]
    dist.scatter_object_list(received, gathered if rank == 1 else None, src=1)
    dist.broadcast_object_list(received, src=2)
    assert received == [gathered[2]]


@on_ranks(2)
def test_sparse_all_reduce(rank):
    x = torch.tensor([1.0, 0, 0, 0] if rank else [2.0, 0, 5, 0]).to_sparse()
    dist.all_reduce(x)
    assert x.to_dense().tolist() == [3, 0, 5, 0]


@on_ranks(2)
def test_sparse_all_reduce_of_a_tensor_that_requires_grad(rank):
    x = torch.eye(2)[rank].to_sparse().requires_grad_()
    dist.all_reduce(x)
    assert x.is_leaf and x.requires_grad and x.detach().to_dense().tolist() == [1, 1]


@on_ranks(2)
def test_asynchronous_sparse_all_reduce_in_inference_mode(rank):
    with torch.inference_mode():
        x = torch.eye(2)[rank].to_sparse()
        dist.all_reduce(x, async_op=True).get_future().wait()
        assert x.to_dense().tolist() == [1, 1]


@on_ranks(5, "1x2x2")
def test_sparse_all_reduce_has_the_bits_of_the_dense_one(rank, size):
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        rows = contributions(size, (40, 1), torch.bool, seed=1)
        rows[1] = False
        inputs = torch.where(rows, contributions(size, (40, 3), dtype), 0)
        x = inputs[rank].to_sparse(sparse_dim=1)
        dist.all_reduce(x)
        assert x.is_coalesced()
        assert_same_bits(x.to_dense(), reference(inputs))


@on_ranks(2, 3)
def test_gather_and_scatter_of_many_rounds(rank, size):
    inputs = contributions(size, 300_001)
    listed = list(torch.empty_like(inputs)) if rank == 1 else None
    dist.gather(inputs[rank], listed, 1)
    output = torch.empty_like(inputs[rank])
    dist.scatter(output, listed, 1)
    assert_same_bits(output, inputs[rank])
