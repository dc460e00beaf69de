"""Real processes are killed, frozen and interrupted. The others must say so, and promptly."""

import contextlib
import gc
import multiprocessing
import os
import resource
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_layout

import torch_ext.distributed
from torch_ext._compat.collectives import reduce_scatter_single
from torch_ext.distributed.launch import RankError, join, run_ranks

LAYOUTS = [4, "1x2x2", "1x4x1"]


def signal_self(number, after=0.0, clock=None):
    def send():
        if clock is not None:
            clock.value = time.monotonic()
        os.kill(os.getpid(), number)

    timer = threading.Timer(after, send)
    timer.start()
    return timer


def all_reduce_until_it_fails(count):
    x = torch.zeros(count)
    with pytest.raises(dist.DistBackendError) as error:
        while True:
            dist.all_reduce(x)
    return str(error.value), time.monotonic()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("victim", [2, 3])
@pytest.mark.parametrize("when", ["idle", "busy"])
def test_a_killed_rank_is_named_within_a_second(layout, victim, when):
    killed_at = multiprocessing.RawValue("d")

    def main():
        dist.barrier()
        if dist.get_rank() == victim:
            timer = signal_self(signal.SIGKILL, 0.2, killed_at)
            if when == "idle":
                timer.join()
        message, at = all_reduce_until_it_fails(1 << 20)
        with pytest.raises(dist.DistBackendError, match=f"rank {victim}"):
            dist.barrier()
        assert time.monotonic() - at < 0.2, "a failed group must refuse work at once"
        return message, at

    results = run_layout(layout, main, lost=[victim])
    for message, at in filter(None, results):
        assert f"rank {victim}" in message
        assert at - killed_at.value < 1, message


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_death_is_noticed_while_another_rank_is_late(layout):
    others_raised = multiprocessing.Semaphore(0)

    def main():
        dist.barrier()
        if dist.get_rank() == 2:
            signal_self(signal.SIGKILL, 0.2).join()
        if dist.get_rank() == 0:
            assert others_raised.acquire(timeout=10) and others_raised.acquire(timeout=10)
        assert "rank 2" in all_reduce_until_it_fails(10)[0]
        others_raised.release()

    run_layout(layout, main, lost=[2])


@pytest.mark.parametrize("layout", [2, "1x2x1"])
@pytest.mark.parametrize("call", ["recv", "gather", "future"])
def test_a_death_also_ends_other_kinds_of_wait(layout, call):
    def main():
        if dist.get_rank() == 1:
            signal_self(signal.SIGKILL, 0.2).join()
        x = torch.ones(3)
        with pytest.raises(RuntimeError, match="rank 1") as error:
            if call == "recv":
                dist.recv(x, 1)
            elif call == "gather":
                dist.gather(x, [x.clone(), x.clone()])
            else:
                dist.all_reduce(x, async_op=True).get_future().wait()
        assert isinstance(error.value, dist.DistBackendError)

    run_layout(layout, main, lost=[1], timeout=20, group_timeout=100)


@pytest.mark.parametrize("layout", [2, "1x2x1"])
def test_a_forked_child_does_not_hide_its_parents_death(layout):
    survivor_done = multiprocessing.Event()

    def main():
        if dist.get_rank() == 1:
            if os.fork() == 0:
                survivor_done.wait(20)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        start = time.monotonic()
        message, at = all_reduce_until_it_fails(10)
        survivor_done.set()
        assert "rank 1" in message and at - start < 5

    run_layout(layout, main, lost=[1])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("when", ["idle", "busy"])
def test_a_frozen_rank_is_named_at_the_timeout(layout, when):
    frozen_at = multiprocessing.RawValue("d")

    def main():
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        if dist.get_rank() == 3:
            timer = signal_self(signal.SIGSTOP, 0.1, frozen_at)
            if when == "idle":
                timer.join()
        return all_reduce_until_it_fails(1 << 18)

    for message, at in run_layout(layout, main, lost=[3])[:3]:
        assert "timed out after 1000 ms, waiting for" in message and "rank 3" in message
        assert 0.8 < at - frozen_at.value < 2.5


@pytest.mark.parametrize("layout", [2, "1x2x1"])
@pytest.mark.parametrize("call", ["blocking", "async", "recv"])
def test_ctrl_c_interrupts_a_wait(layout, call):
    interrupted = multiprocessing.Event()

    def main():
        x = torch.ones(3)
        if dist.get_rank() == 1:
            assert interrupted.wait(10)
        else:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal_self(signal.SIGINT, 0.2)
            with pytest.raises(KeyboardInterrupt):
                if call == "recv":
                    dist.recv(x, 1)
                elif call == "async":
                    work = dist.all_reduce(x, async_op=True)
                    time.sleep(0.05)
                    work.wait()
                else:
                    dist.all_reduce(x)
            interrupted.set()
        assert "rank 0 was interrupted" in all_reduce_until_it_fails(3)[0]

    run_layout(layout, main)


@on_ranks(2, "1x2x1")
def test_a_signal_whose_handler_returns_leaves_the_wait_alone(rank):
    handled = []
    signal.signal(signal.SIGUSR1, lambda *_: handled.append(True))
    signal_self(signal.SIGUSR1, 0.05)
    time.sleep(0.3 * rank)
    x = torch.ones(3)
    dist.all_reduce(x)
    assert handled and x.tolist() == [2] * 3


@on_ranks(2)
def test_ctrl_c_interrupts_a_destroy_that_waits_for_queued_work(rank):
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dist.all_reduce(torch.ones(1), async_op=True)
        signal_self(signal.SIGINT, 0.1)
        with pytest.raises(KeyboardInterrupt):
            dist.destroy_process_group()
    else:
        with pytest.raises(dist.DistBackendError, match="rank 0"):
            dist.recv(torch.ones(1), 0)


@on_ranks(2)
def test_a_signal_handler_may_destroy_the_group(rank):
    if rank == 0:
        signal.signal(signal.SIGTERM, lambda *_: dist.destroy_process_group())
        signal_self(signal.SIGTERM, 0.1)
        with pytest.raises(dist.DistBackendError, match="rank 0 was interrupted"):
            dist.barrier()
    else:
        with pytest.raises(dist.DistBackendError, match="rank 0"):
            dist.recv(torch.ones(1), 0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_may_exit_right_after_their_last_collective(layout):
    def main():
        # The root has far more to do than the others, and is held up while it does it.
        rank, x = dist.get_rank(), torch.ones(1 << 16)
        work = dist.reduce(x, 1, async_op=True)
        if rank == 1:
            pid = os.getpid()
            if os.fork() == 0:
                for _ in range(4):
                    os.kill(pid, signal.SIGSTOP)
                    time.sleep(0.15)
                    os.kill(pid, signal.SIGCONT)
                    time.sleep(0.0001)
                os._exit(0)
        work.wait()
        if rank != 1:
            os._exit(0)
        os.wait()
        return x.unique().tolist()

    assert run_layout(layout, main, lost=[0, 2, 3])[1] == [4]


@on_ranks(3)
def test_survivors_may_send_to_each_other_after_a_rank_has_left(rank):
    if rank == 2:
        return
    time.sleep(0.3)
    x = torch.tensor([rank + 5])
    dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
    assert x.item() == 5


@on_ranks(2, "1x2x1")
def test_a_waiting_rank_burns_no_core(rank):
    time.sleep(rank)
    start = time.process_time()
    dist.barrier()
    assert time.process_time() - start < 0.1


@on_ranks(2)
def test_abort_ends_a_wait_on_every_rank(rank):
    if rank == 0:
        threading.Timer(0.1, dist.group.WORLD.abort).start()
        with pytest.raises(dist.DistBackendError, match="rank 0 has aborted the group"):
            dist.barrier()
    else:
        with pytest.raises(dist.DistBackendError, match="rank 0"):
            dist.recv(torch.ones(1), 0)


def resources():
    with open("/proc/self/maps") as maps:
        mapped = [line for line in maps if "memfd:torch_ext" in line]
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), mapped


def assert_back_to(before):
    # A joined thread lingers in /proc for a moment.
    deadline = time.monotonic() + 2
    while resources() != before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert resources() == before


@pytest.mark.parametrize("layout", [2, "1x2x2"])
def test_nothing_is_left_after_destroy_or_an_exception(layout):
    def main():
        gc.disable()
        before = resources()
        for fails in (False, True, False):
            join("torch_ext")
            group = dist.group.WORLD  # A reference that outlives the group must hold nothing.
            dist.all_reduce(torch_ext.distributed.empty(1000), group=dist.new_group())
            work = dist.all_reduce(torch.ones(100_000), async_op=True)
            with pytest.raises(dist.DistBackendError) if fails else contextlib.nullcontext():
                dist.all_reduce(torch.ones(dist.get_rank() * fails))
            dist.destroy_process_group()
            assert work.is_completed()
            assert_back_to(before)
            with pytest.raises(dist.DistBackendError, match="the group has been destroyed"):
                group.barrier()

    run_layout(layout, main, backend=None)


def test_no_shared_memory_has_a_name_that_could_outlive_a_killed_job():
    def main():
        before = set(os.listdir("/dev/shm"))
        join("torch_ext")
        x = torch_ext.distributed.empty(32 << 20)  # Twice a container's /dev/shm.
        reduce_scatter_single(torch.empty(16 << 20), x)
        with open("/proc/self/maps") as maps:
            shared = [line.split(maxsplit=5)[5] for line in maps if line.split()[1][3] == "s"]
        ours = [path for path in shared if "torch_ext" in path]
        assert ours and all(path.startswith("/memfd:") for path in ours)
        assert not [name for name in set(os.listdir("/dev/shm")) - before if "torch" in name]

    run_ranks(2, main, backend=None)


def test_too_little_memory_at_creation_is_an_exception_on_every_rank():
    def main():
        before = resources()
        if os.environ["RANK"] == "2":
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.raises(RuntimeError, match="cannot get .* bytes of shared memory"):
            join("torch_ext")
        gc.collect()
        assert_back_to(before)

    run_ranks(3, main, backend=None)


@on_ranks(3)
def test_too_little_memory_for_a_first_large_call_is_an_exception_on_every_rank(rank):
    if rank == 2:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    with pytest.raises(dist.DistBackendError, match="rank 2 failed: cannot get .* shared memory"):
        dist.all_reduce(torch.ones(1 << 20))


def test_the_launcher_reports_a_rank_that_dies():
    with pytest.raises(RankError, match="rank 0: died"):
        run_ranks(1, os._exit, 1)
