"""Ranks that go, or never come, where it is hard to tell which, or whether it matters."""

import multiprocessing
import os
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_layout

from torch_ext.distributed.runtime.backend import drain_at_exit


@pytest.mark.parametrize("layout", [2, 4, "1x2x1", "1x2x2", "1x4x1"])
def test_a_receive_from_any_source_names_a_killed_rank_within_a_second(layout):
    killed_at = multiprocessing.RawValue("d")
    victim = 1 if layout in (2, "1x2x1") else 2
    noticed = multiprocessing.Event()

    def main():
        if dist.get_rank() == victim:
            time.sleep(0.2)
            killed_at.value = time.monotonic()
            os.kill(os.getpid(), signal.SIGKILL)
        if dist.get_rank() != 0:
            return noticed.wait(10)
        with pytest.raises(dist.DistBackendError, match=f"recv: rank {victim} has died"):
            dist.recv(torch.ones(1))
        noticed.set()
        assert time.monotonic() - killed_at.value < 1

    run_layout(layout, main, lost=[victim], timeout=20)


@on_ranks(3, "1x3x1", timeout=20)
def test_a_receive_from_any_source_outlasts_all_but_the_last_rank_that_leaves(rank):
    x = torch.ones(1)
    if rank != 0:
        time.sleep(rank - 1)
        return dist.send(x, 0)
    assert {dist.recv(x), dist.recv(x)} == {1, 2}
    with pytest.raises(dist.DistBackendError, match="rank [12] has died or exited"):
        dist.recv(x)


def test_a_spawned_program_does_not_hide_its_parents_death():
    child = multiprocessing.RawValue("i")

    def main():
        if dist.get_rank() == 1:
            child.value = os.posix_spawnp("sleep", ["sleep", "10"], os.environ)
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        start = time.monotonic()
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            while True:
                dist.barrier()
        assert time.monotonic() - start < 5
        os.kill(child.value, signal.SIGKILL)

    run_layout("1x2x1", main, lost=[1])


@pytest.mark.parametrize(
    ("layout", "absent", "slow"), [("1x8x1", 5, (4, 6)), ("1x4x2", 3, (0, 2, 4))]
)
def test_a_timeout_blames_the_absent_rank_and_not_those_that_came_late(layout, absent, slow):
    def main():
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=1.5))
        rank = dist.get_rank()
        time.sleep(60 if rank == absent else 1 if rank in slow else 0)
        with pytest.raises(dist.DistBackendError, match=f"waiting for rank {absent}$"):
            dist.barrier()

    run_layout(layout, main, lost=[absent])


def test_a_program_that_ends_normally_finishes_its_pending_collectives():
    def main():
        x = torch.tensor([dist.get_rank() + 5])
        if dist.get_rank() == 0:
            dist.broadcast(x, 0, async_op=True)
            vars(sys).pop("last_value", None)  # Pytest keeps an earlier failure there.
            drain_at_exit()
            os._exit(0)
        time.sleep(2.5)
        dist.broadcast(x, 0)
        return x.item()

    assert run_layout(2, main, lost=[0])[1] == 5
