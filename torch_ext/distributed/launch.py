"""Runs a function on the ranks of a small job on this machine, for self-checks and benchmarks.

The ranks are forked, so they start at once and share the memory of `import torch`.
"""

import functools
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist


class RankError(RuntimeError):
    """A rank raised, died or did not finish in time."""


def run_ranks(
    size: int,
    function: Callable[..., Any],
    *arguments: Any,
    backend: str | None = "torch_ext",
    timeout: float = 120,
    group_timeout: float | None = None,
    environment: Mapping[str, str] | None = None,
    lost: Collection[int] = (),
) -> list[Any]:
    """Returns what `function(*arguments)` returns on each rank of the default group.

    With no `backend`, the function creates the group itself, with `join`. The ranks in `lost` are
    expected to die or freeze, and their results are None. No rank outlives this call.
    """
    context = multiprocessing.get_context("fork")
    processes = []
    pipes: dict[Any, int] = {}
    with tempfile.TemporaryDirectory(prefix="torch_ext-") as folder:

        def main(rank: int, pipe: Connection) -> None:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
            os.environ.update(TORCH_EXT_STORE=os.path.join(folder, "store"), **(environment or {}))
            # OpenMP's threads do not survive a fork. One thread is torchrun's default too.
            torch.set_num_threads(1)
            try:
                if backend is not None:
                    join(backend, group_timeout or timeout)
                answer = pickle.dumps((True, function(*arguments)))
                if dist.is_initialized():
                    dist.destroy_process_group()
            except BaseException:
                answer = pickle.dumps((False, traceback.format_exc()))
            pipe.send_bytes(answer)

        try:
            for rank in range(size):
                reader, writer = context.Pipe(duplex=False)
                pipes[reader] = rank
                with writer:
                    process = context.Process(target=main, args=(rank, writer))
                    process.start()
                    processes.append(process)
            return _collect(pipes, timeout, lost)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
                process.close()
            for pipe in pipes:
                pipe.close()


def join(backend: str, timeout: float = 120) -> None:
    """Creates the default group, in a rank of `run_ranks`."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = _file_store(os.environ["TORCH_EXT_STORE"])
    store.set_timeout(timedelta(seconds=timeout))
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )


@functools.cache
def _file_store(path: str) -> dist.Store:
    """Kept for the rank's life, as torchrun's is: the last user to let go would delete the file."""
    return dist.FileStore(path, -1)


def _collect(pipes: Mapping[Any, int], timeout: float, lost: Collection[int]) -> list[Any]:
    results: list[Any] = [None] * len(pipes)
    pending = dict(pipes)
    faults = []
    deadline = time.monotonic() + timeout
    while awaited := [rank for rank in pending.values() if rank not in lost]:
        ready = wait(list(pending), deadline - time.monotonic())
        if not ready:
            faults.append(f"ranks {awaited} did not finish")
            break
        for pipe in ready:
            assert isinstance(pipe, Connection)
            rank = pending.pop(pipe)
            try:
                succeeded, results[rank] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                succeeded, results[rank] = rank in lost, None
            if not succeeded:
                faults.append(f"rank {rank}: {results[rank] or 'died'}")
                # The first to report may only be a victim, so the others get a moment to.
                deadline = min(deadline, time.monotonic() + 2)
    if faults:
        raise RankError("\n".join(faults))
    return results
