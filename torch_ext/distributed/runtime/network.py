"""Connects the ranks of a group that spans several hosts."""

import os
import secrets
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fcntl import ioctl
from pathlib import Path
from typing import Any

import torch.distributed as dist

from torch_ext._compat.process_groups import eager_gloo_group
from torch_ext.distributed.runtime.rendezvous import Rendezvous

_SIOCGIFADDR = 0x8915
_SECONDS_FOR_SECRET = 2


def connect_gloo(rendezvous: Rendezvous) -> Any:
    """The Gloo group that carries the data between hosts."""
    store = dist.PrefixStore("gloo", rendezvous.store)
    with _new_threads_do_not_preempt():
        rank, size, timeout = rendezvous.rank, rendezvous.size, rendezvous.timeout
        return eager_gloo_group(store, rank, size, timeout, _interfaces())


def connect_ring(rendezvous: Rendezvous, leaders: list[int], cleanup: ExitStack) -> dict[int, int]:
    """Connects each leader to the one before and the one after it, to pass on news of faults.

    Every rank calls it. Returns this rank's sockets by the rank at their other end, which stay
    open until `cleanup` closes.
    """
    if rendezvous.rank not in leaders:
        rendezvous.gather(None)
        rendezvous.gather(None)
        return {}
    index = leaders.index(rendezvous.rank)
    before, after = leaders[index - 1], leaders[(index + 1) % len(leaders)]
    secret, seconds = rendezvous.secret.encode(), rendezvous.timeout.total_seconds()
    listener = cleanup.enter_context(_listen())
    listener.settimeout(seconds)
    host, port = rendezvous.gather(listener.getsockname()[:2])[after]
    if host.startswith("fe80:") and _interfaces():  # Link-local, so it needs an interface.
        host = f"{host.partition('%')[0]}%{_interfaces()[0]}"

    sockets = {}
    # Two leaders need only one connection.
    if before != after or index == 0:
        sockets[after] = cleanup.enter_context(socket.create_connection((host, port), seconds))
        sockets[after].sendall(secret)
    rendezvous.gather(None)
    if before not in sockets:
        sockets[before] = cleanup.enter_context(_accept(listener, secret))
    for each in sockets.values():
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return {rank: each.fileno() for rank, each in sockets.items()}


def _interfaces() -> list[str]:
    return [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]


def _listen() -> socket.socket:
    """Listens where Gloo does: on the named interface, or on the host name's address."""
    if interfaces := _interfaces():
        hosts = _addresses_of(interfaces[0])
    else:
        hosts = [socket.gethostname(), "127.0.0.1"]
    for host in hosts:
        with suppress(OSError):
            for family, *_, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
                with suppress(OSError):
                    return socket.create_server(address, family=family)
    raise OSError(f"GLOO_SOCKET_IFNAME={','.join(interfaces)}: found no address to listen on")


def _addresses_of(interface: str) -> list[str]:
    addresses = []
    with suppress(OSError), socket.socket() as any_socket:
        request = ioctl(any_socket, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
        addresses.append(socket.inet_ntoa(request[20:24]))
    with suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, *_, name = line.split()
            if name == interface:
                address = socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits))
                addresses.append(f"{address}%{name}" if digits.startswith("fe80") else address)
    return addresses


def _accept(listener: socket.socket, secret: bytes) -> socket.socket:
    """Anyone can connect, but only the group knows the secret."""
    while True:
        connection, _ = listener.accept()
        connection.settimeout(_SECONDS_FOR_SECRET)
        with suppress(OSError):
            if secrets.compare_digest(connection.recv(len(secret)), secret):
                return connection
        connection.close()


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
