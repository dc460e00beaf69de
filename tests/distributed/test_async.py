"""Asynchronous collectives overlap, keep their order and their tensors, and report back."""

import gc
import multiprocessing
import random
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_layout

from torch_ext._compat.collectives import all_gather_single, reduce_scatter_single


@pytest.mark.parametrize("layout", [2, "1x2x1"])
def test_work_goes_on_without_its_caller(layout):
    may_join = multiprocessing.Event()

    def main():
        output = torch.zeros(500_000)
        if dist.get_rank() == 1:
            assert may_join.wait(20)
        work = reduce_scatter_single(output, torch.ones(1_000_000), async_op=True)
        future = work.get_future()
        if dist.get_rank() == 0:
            assert not work.is_completed() and not future.done()
            with pytest.raises(RuntimeError, match="timed out after waiting 30 ms"):
                work.wait(timedelta(milliseconds=30))
            may_join.set()
        while not work.is_completed():
            time.sleep(0.001)
        assert (output == 2).all()
        assert work.wait(timedelta(seconds=1)) and work.wait()
        assert future.value()[0].data_ptr() == output.data_ptr()

    run_layout(layout, main)


@on_ranks(2, "1x2x1")
def test_calls_keep_their_order_however_each_rank_makes_them(rank):
    x = torch.tensor([1.0], dtype=torch.float64).repeat(20_000)
    for step in range(40):
        dist.all_reduce(x, async_op=step % (3 + rank) != 0)
    dist.barrier()
    assert (x == 2.0**40).all()


@on_ranks(2)
def test_dropped_tensors_stay_alive_until_the_work_is_done(rank, size):
    time.sleep(0.2 * rank)
    outputs = [torch.empty(size, 300_000) for _ in range(4)]
    for step, output in enumerate(outputs):
        x = torch.full((300_000,), 10.0 * step + rank)
        all_gather_single(output, x, async_op=True)
        if step % 2:
            x.data = torch.zeros(1)
        del x
        gc.collect(0)
        torch.full((300_000,), -1.0)
    dist.barrier()
    assert [o.unique().tolist() for o in outputs] == [[10 * s, 10 * s + 1] for s in range(4)]


@on_ranks(2)
def test_a_callback_may_start_a_collective_and_wait_for_it(rank):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    time.sleep(0.1 * rank)
    future = dist.all_reduce(torch.ones(3), async_op=True).get_future()
    assert future.then(again).then(again).wait()[0].tolist() == [8] * 3


@on_ranks(2, "1x2x1")
def test_the_collectives_of_callbacks_have_one_order_whatever_the_timing(rank):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    def both(tensor):
        return lambda future: (dist.all_reduce(tensor), again(future))[1]

    pace = random.Random(rank)
    tensors = [torch.full((3,), float(step)) for step in range(200)]
    futures = []
    for first, second in zip(tensors[::2], tensors[1::2], strict=True):
        future = dist.all_reduce(first, async_op=True).get_future()
        if pace.random() < 0.3:  # The callback then runs on this thread.
            future.wait()
        futures.append(future.then(again).then(both(second)))
    torch.futures.wait_all(futures)
    assert [x[0].item() for x in tensors] == [step * (2 if step % 2 else 8) for step in range(200)]


@on_ranks(2)
def test_a_callback_may_wait_for_a_collective_that_was_queued_behind_it(rank):
    time.sleep(0.1 * rank)
    first = dist.all_reduce(torch.ones(3), async_op=True)
    second = dist.all_reduce(torch.ones(3), async_op=True)
    assert first.get_future().then(lambda _: second.wait()).wait()


@on_ranks(2, "1x2x1")
def test_two_threads_on_two_groups(rank):
    groups, totals = [dist.new_group(), dist.new_group()], {}

    def work(index):
        totals[index] = 0
        for step in range(300):
            x = torch.full((1 + 37 * step,), step + index)
            dist.all_reduce(x, group=groups[index])
            totals[index] += bool((x == 2 * (step + index)).all())

    threads = [threading.Thread(target=work, args=(index,)) for index in (rank, 1 - rank)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {0: 300, 1: 300}


@on_ranks(2)
def test_tensors_from_inference_mode_and_with_gradients(size):
    with torch.inference_mode():
        x = torch.ones(4, 3).t()
        dist.all_reduce(x, async_op=True).wait()
    weight = torch.ones(3, requires_grad=True)
    dist.broadcast(weight, 0, async_op=True).wait()
    assert (x == size).all() and weight.grad_fn is None


@on_ranks(2)
def test_destroy_lets_queued_work_finish(rank):
    time.sleep(0.2 * rank)
    x = torch.ones(3)
    dist.all_reduce(x, async_op=True)
    dist.destroy_process_group()
    assert x.tolist() == [2] * 3
