"""Many groups, split groups, and what torch's tools ask of a group."""

import json
import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks

from torch_ext._compat.process_groups import flight_recorder_follows_backends
from torch_ext._compat.version import TORCH


def count_switches():
    statuses = [path.read_text() for path in Path("/proc/self/task").glob("*/status")]
    return sum(int(text.split("\nvoluntary_ctxt_switches:")[1].split()[0]) for text in statuses)


def idle_wake_ups_per_second():
    start, before = time.monotonic(), count_switches()
    time.sleep(0.5)
    return (count_switches() - before) / (time.monotonic() - start)


@on_ranks(2)
def test_threads_and_idle_wake_ups_do_not_grow_with_the_groups(rank):
    # Libraries that other tests have loaded start threads of their own in a forked rank.
    x, wake_ups, threads = (
        torch.ones(3),
        idle_wake_ups_per_second(),
        len(os.listdir("/proc/self/task")),
    )
    for group in [dist.new_group() for _ in range(100)]:
        dist.all_reduce(x, dist.ReduceOp.MAX, group, async_op=True).wait()
        dist.send(x, 1, group) if rank == 0 else dist.recv(x, 0, group)
    deadline = time.monotonic() + 10
    while len(os.listdir("/proc/self/task")) > threads and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(os.listdir("/proc/self/task")) <= threads
    assert idle_wake_ups_per_second() < wake_ups + 40


@on_ranks(4, "1x2x2")
def test_split_group(rank):
    world, x = dist.group.WORLD, torch.tensor([rank])
    half = world.split_group([rank % 2, rank % 2 + 2], timeout=timedelta(seconds=0.5))
    assert (half.rank(), half.size()) == (rank // 2, 2)
    half.set_timeout(timedelta(seconds=60))
    half.allreduce([x]).wait()
    assert x.item() == 2 + 2 * (rank % 2)
    alone = half.split_group([1])
    assert alone is None if rank < 2 else alone.size() == 1

    # The parent keeps its own timeout, and messages name ranks as the job does.
    time.sleep(0.7 * (rank == 0))
    dist.barrier()
    with pytest.raises(dist.DistBackendError, match=rf"rank {rank % 2 + 2} \(number 1 in the"):
        half.allreduce([torch.ones(rank)]).wait()


@on_ranks(2)
def test_sequence_numbers_count_calls_as_gloo_does(rank):
    def numbers(group):
        seen, x = [group._get_sequence_number_for_group()], torch.ones(1)
        for call in (
            lambda: dist.all_reduce(x, group=group),
            lambda: dist.barrier(group, async_op=True).wait(),
            lambda: dist.send(x, 1, group) if rank == 0 else dist.recv(x, 0, group),
        ):
            call()
            seen.append(group._get_sequence_number_for_group())
        return seen

    assert numbers(dist.new_group()) == numbers(dist.new_group(backend="gloo")) == [0, 1, 2, 3]


@on_ranks(4)
def test_monitored_barrier_names_every_missing_rank(rank):
    group = dist.new_group()
    group.monitored_barrier(timedelta(seconds=60))
    if rank < 2:
        with pytest.raises(dist.DistBackendError, match="500 ms, waiting for rank 2, rank 3$"):
            group.monitored_barrier(timedelta(seconds=0.5), wait_all_ranks=True)
    dist.barrier()


@pytest.mark.skipif(
    not flight_recorder_follows_backends(), reason="this torch records only NCCL and Gloo"
)
@on_ranks(2)
def test_the_flight_recorder_tells_finished_calls_from_pending_ones(rank):
    def states():
        dump = torch._C._distributed_c10d._dump_fr_trace_json(backend="torch_ext")
        return [(each["profiling_name"], each["state"]) for each in json.loads(dump)["entries"]]

    # Torch 2.15 does not ask a call's Work how it ended.
    x, ended = torch.ones(3), "scheduled" if TORCH == (2, 15) else "completed"
    dist.all_reduce(x)
    dist.broadcast(x, 0, async_op=True).get_future().wait()
    if rank == 0:
        work = dist.irecv(x, 1)
        assert [state for _, state in states()] == [ended, ended, "scheduled"]
        assert states()[0][0] == "torch_ext:all_reduce"
    dist.barrier()
    work.wait() if rank == 0 else dist.send(x, 0)
    assert [state for _, state in states()] == [ended] * 4
