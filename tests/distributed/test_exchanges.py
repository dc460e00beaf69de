"""What else Gloo offers: gather, scatter, all-to-all, send and receive, and sparse all-reduce."""

import torch
import torch.distributed as dist
from ranks import assert_same_bits, contributions, on_ranks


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


@on_ranks(3)
def test_uneven_all_to_all(rank, size):
    def piece(source, target):
        return torch.full((source * target, 2), 10 * source + target)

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


@on_ranks(3)
def test_send_and_receive(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    inputs = contributions(size, (5, 6))
    base = torch.zeros(6, 10)
    operations = [
        dist.P2POp(dist.isend, inputs[rank][:, ::2], after, tag=3),
        dist.P2POp(dist.irecv, base[::2, ::2].t(), before, tag=3),
    ]
    for work in dist.batch_isend_irecv(operations):
        assert work.wait() and work.is_completed() and work.wait()
    assert_same_bits(base[::2, ::2].t(), inputs[before][:, ::2])
    assert not base[1::2].any()

    x = torch.tensor([rank])
    if rank == 0:
        assert {(dist.recv(x), x.item()) for _ in range(2)} == {(1, 1), (2, 2)}
    else:
        dist.send(x, 0)
    dist.barrier()
    nothing = dist.isend(torch.empty(0), after)
    assert dist.recv(torch.empty(0), before) == before and nothing.wait()


@on_ranks(2)
def test_a_short_message_leaves_the_rest_of_a_strided_tensor_alone(rank):
    base = torch.full((6,), 7)
    if rank == 0:
        dist.send(torch.tensor([1, 2]), 1)
    else:
        dist.recv(base[::2], 0)
        assert base.tolist() == [1, 7, 2, 7, 7, 7]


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
