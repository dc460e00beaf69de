"""Creates the Gloo groups that carry the backend's network traffic."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

# Each is a descriptor and what it refers to, as in "socket:[1234]".
_connections: set[tuple[int, str]] = set()


def connect(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    before = _open_sockets()
    with _new_threads_do_not_preempt():
        group = dist.ProcessGroupGloo(store, rank, size, timeout)
    after = _open_sockets()
    _connections.intersection_update(after)
    _connections.update(after - before)
    # No fork hook runs for os.system or posix_spawn, whose child would hide this rank's death.
    for descriptor, _ in after - before:
        with suppress(OSError):  # Gloo has closed it since.
            os.set_inheritable(descriptor, False)
    return group


@contextmanager
def _new_threads_do_not_preempt() -> Iterator[None]:
    """Threads started meanwhile inherit SCHED_BATCH.

    Gloo's event thread spins while another holds a connection's lock. If it woke by preempting
    that very thread, it spins for a whole time slice, and a message takes milliseconds.
    """
    with ExitStack() as restore:
        with suppress(OSError):  # Some sandboxes refuse, which only costs speed.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _open_sockets() -> set[tuple[int, str]]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            if (target := os.readlink(f"/proc/self/fd/{name}")).startswith("socket:"):
                found.add((int(name), target))
    return found


def _drop_inherited_connections() -> None:
    """Other hosts see a rank die when its sockets close, so no DataLoader worker may keep them."""
    if _connections:
        with open(os.devnull) as nothing:
            for descriptor, _ in _connections & _open_sockets():
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
        _connections.clear()


os.register_at_fork(after_in_child=_drop_inherited_connections)
