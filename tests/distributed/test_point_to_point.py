"""Send and receive: through shared memory within a host, and through the network between hosts."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import assert_same_bits, contributions, on_ranks, run_layout

LAYOUTS = [2, "1x2x1"]
# In float32: one packet, several, and more than may be sent ahead of the receive.
COUNTS = [0, 3, 100_003, 1_000_001]


def values(count, seed=0):
    return torch.arange(count, dtype=torch.float32) + seed


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@on_ranks(*LAYOUTS)
def test_every_size_arrives_whichever_side_comes_first(rank):
    for late in (0, 1):
        for count in COUNTS:
            time.sleep(0.01 * (rank == late))
            if rank == 0:
                dist.send(values(count), 1)
            else:
                received = torch.empty(count)
                assert dist.recv(received, 0) == 0
                assert torch.equal(received, values(count))


@on_ranks(3, "1x2x2")
def test_a_batch_of_strided_tensors_round_a_ring(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    for rows in (5, 60_000):
        inputs = contributions(size, (rows, 6), torch.complex128)
        base = torch.zeros(6, 2 * rows, dtype=torch.complex128)
        operations = [
            dist.P2POp(dist.isend, inputs[rank][:, ::2], after, tag=3),
            dist.P2POp(dist.irecv, base[::2, ::2].t(), before, tag=3),
        ]
        for work in dist.batch_isend_irecv(operations):
            assert work.wait() and work.is_completed() and work.wait()
        assert_same_bits(base[::2, ::2].t(), inputs[before][:, ::2])
        assert not base[1::2].any()


@on_ranks(*LAYOUTS)
def test_tags_may_be_received_in_any_order_and_one_tag_keeps_its_order(rank):
    messages = [(tag, COUNTS[(i + tag) % 4], 10 * i + tag) for i in range(4) for tag in range(3)]
    if rank == 0:
        for work in [dist.isend(values(n, seed), 1, tag=tag) for tag, n, seed in messages]:
            work.wait()
        return
    for tag, count, seed in sorted(messages, key=lambda message: -message[0]):
        received = torch.empty(count)
        dist.recv(received, 0, tag=tag)
        assert torch.equal(received, values(count, seed))


@on_ranks(3, "1x2x2")
def test_a_receive_from_any_source(rank, size):
    for count in COUNTS[1:]:
        if rank != 0:
            dist.send(values(count, rank), 0, tag=count)
            continue
        received, sources = torch.empty(count), set()
        for _ in range(size - 1):
            sources.add(source := dist.recv(received, tag=count))
            assert torch.equal(received, values(count, source))
        assert sources == set(range(1, size))


@on_ranks(*LAYOUTS)
def test_a_short_message_leaves_the_rest_of_the_tensor_alone(rank):
    base = torch.full((6,), 7)
    if rank == 0:
        dist.send(torch.tensor([1, 2]), 1)
    else:
        dist.recv(base[::2], 0)
        assert base.tolist() == [1, 7, 2, 7, 7, 7]


@on_ranks(*LAYOUTS)
def test_a_message_that_does_not_fit_raises_on_the_receiver_alone(rank):
    for count in COUNTS[1:]:
        for tensor, message in [
            (torch.zeros(1), f"rank 0 sent {count} elements, but the tensor of rank 1 has 1"),
            (torch.zeros(count).int(), "rank 0 sent float32, but the tensor of rank 1 is int32"),
        ]:
            if rank == 0:
                dist.send(values(count, 1), 1)
                continue
            with pytest.raises(dist.DistBackendError, match=f"recv: {message}"):
                dist.recv(tensor, 0)
            assert not tensor.any()
    x = torch.tensor([rank + 5])
    dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
    dist.all_reduce(x)
    assert x.item() == 10


@on_ranks(*LAYOUTS)
def test_a_send_arrives_though_its_handle_tensor_and_group_are_dropped(rank):
    if rank == 0:
        for count in COUNTS:
            dist.isend(values(count), 1)
        gc.collect(0)
        torch.full((COUNTS[-1],), -1.0)
        return
    time.sleep(0.2)
    for count in COUNTS:
        received = torch.empty(count)
        dist.recv(received, 0)
        assert torch.equal(received, values(count))


@on_ranks(2)
def test_destroy_completes_the_future_of_a_pending_send(rank):
    x = values(COUNTS[-1])
    if rank == 0:
        future = dist.isend(x, 1).get_future()
        dist.destroy_process_group()
        assert future.done()
    else:
        time.sleep(0.1)
        dist.recv(x, 0)


@on_ranks(2)
def test_destroy_waits_for_a_send_that_a_callback_starts(rank):
    x, answering = values(COUNTS[-1]), threading.Event()

    def answer(future):
        answering.set()
        time.sleep(0.2)
        dist.isend(x, 1)

    if rank == 0:
        dist.irecv(values(1), 1).get_future().then(answer)
        dist.barrier()
        answering.wait()
        dist.destroy_process_group()
    else:
        dist.barrier()
        dist.send(values(1), 0)
        received = torch.zeros_like(x)
        dist.recv(received, 0)
        assert torch.equal(received, x)


@on_ranks(2, timeout=20)
def test_the_callback_of_a_status_may_wait_on_its_own_call(rank):
    x = torch.ones(1)
    for start in (
        lambda: dist.all_reduce(x, async_op=True),
        lambda: dist.isend(x, 0) if rank else dist.irecv(x, 1),
    ):
        time.sleep(0.1 * rank)
        work = start()
        work.get_future()
        assert work.get_future_result().then(lambda _, work=work: work.wait()).wait()
    assert x == 2


@on_ranks(*LAYOUTS, timeout=20)
def test_destroy_gives_up_messages_that_no_rank_will_match(rank):
    send, receive = dist.isend(values(COUNTS[-1]), 1 - rank), dist.irecv(values(1), 1 - rank, tag=1)
    dist.barrier()
    dist.destroy_process_group()
    assert send.is_completed()
    with pytest.raises(dist.DistBackendError, match="recv: "):
        receive.wait()


@on_ranks(*LAYOUTS)
def test_messages_move_while_neither_rank_calls_the_backend(rank):
    count = COUNTS[-1]
    received = torch.zeros(count)
    works = [dist.irecv(received, 1 - rank), dist.isend(values(count, 1), 1 - rank)]
    eventually(lambda: received[-1] == count)
    eventually(lambda: all(work.is_completed() for work in works))
    assert torch.equal(received, values(count, 1))


@on_ranks(*LAYOUTS)
def test_a_futures_callback_may_answer_and_wait(rank):
    def answer(future):
        return dist.isend(2 * future.value()[0], 0).get_future().wait()

    for count in COUNTS[1:]:
        x = torch.empty(count)
        if rank == 1:
            future = dist.irecv(x, 0).get_future().then(answer)
        dist.barrier()
        if rank == 1:
            future.wait()
        else:
            dist.send(values(count), 1)
            assert torch.equal(dist.irecv(x, 1).get_future().wait()[0], 2 * values(count))


@on_ranks(*LAYOUTS)
def test_a_wait_that_reaches_its_own_limit_leaves_the_receive_running(rank):
    x = torch.tensor([rank + 5])
    if rank == 1:
        work = dist.irecv(x, 0)
        with pytest.raises(dist.DistBackendError, match="recv: timed out after waiting 30 ms"):
            work.wait(timedelta(milliseconds=30))
        assert not work.is_completed()
    dist.barrier()
    dist.send(x, 1) if rank == 0 else work.wait()
    assert x.item() == 5


@on_ranks(2)
def test_threads_may_send_and_receive_beside_each_other_and_a_collective(rank):
    right = []

    def bounce(tag):
        x = torch.zeros(1 + 30_000 * tag)
        for step in range(100):
            dist.send(x.add_(1), 1 - rank, tag=tag) if step % 2 == rank else dist.recv(x, tag=tag)
        right.append(bool((x == 100).all()))

    threads = [threading.Thread(target=bounce, args=(tag,)) for tag in range(3)]
    for thread in threads:
        thread.start()
    for _ in range(100):
        dist.barrier()
    for thread in threads:
        thread.join()
    assert right == [True] * 3


@on_ranks(2)
def test_messages_sent_ahead_of_their_receives_take_bounded_memory(rank):
    def resident_bytes():
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * os.sysconf("SC_PAGESIZE")

    x = torch.ones(50_000)
    dist.barrier()
    before = resident_bytes()
    if rank == 0:
        for work in [dist.isend(x, 1, tag=int(step == 300)) for step in range(301)]:
            work.wait()
        return
    dist.recv(x, 0, tag=1)
    assert resident_bytes() - before < 8 << 20
    for _ in range(300):
        dist.recv(x, 0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("call", ["send", "future", "stream"])
def test_a_killed_peer_is_named_within_a_second(layout, call):
    killed_at = multiprocessing.RawValue("d")

    def kill():
        killed_at.value = time.monotonic()
        os.kill(os.getpid(), signal.SIGKILL)

    def main():
        x = values(COUNTS[-1])
        if dist.get_rank() == 1:
            threading.Timer(0.1, kill).start()
            while True:
                dist.send(x, 0) if call == "stream" else time.sleep(1)
        with pytest.raises(RuntimeError, match="rank 1 has died"):
            while call == "stream":
                dist.recv(x, 1)
            dist.send(x, 1) if call == "send" else dist.irecv(x, 1).get_future().wait()
        assert time.monotonic() - killed_at.value < 1

    run_layout(layout, main, lost=[1], timeout=20, group_timeout=100)


@pytest.mark.parametrize("call", ["recv", "future"])
def test_a_silent_peer_is_named_at_the_timeout(call):
    def main():
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
        if dist.get_rank() == 1:
            time.sleep(60)
        work, start = dist.irecv(values(1), 1), time.monotonic()
        with pytest.raises(RuntimeError, match="timed out after 300 ms, waiting for rank 1"):
            work.wait() if call == "recv" else work.get_future().wait()
        assert time.monotonic() - start > 0.29

    run_layout(2, main, lost=[1], timeout=20)


@on_ranks(2)
def test_a_receive_that_nobody_waits_for_has_no_timeout(rank):
    x = torch.tensor([rank + 5])
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=0.1))
    if rank == 1:
        work = dist.irecv(x, 0)
        eventually(work.is_completed)
        work.wait()
    else:
        time.sleep(0.4)
        dist.send(x, 1)
    assert x.item() == 5
