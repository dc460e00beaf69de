"""Finds out which ranks can share memory, by trying, and hands them the files that they share.

The files have no name, so they go when their last user does, however that ends, and the size of
/dev/shm does not matter. They travel over Unix sockets in the abstract namespace, which have no
file either. Ranks are on one host if they reach each other's sockets and run as the same user.
"""

import array
import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import ExitStack

from torch_ext.distributed.runtime.rendezvous import Rendezvous

_FILES = ("torch_ext_staging", "torch_ext_tensors")


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


class Neighbourhood:
    """What it opens stays open until `cleanup` closes."""

    def __init__(self, rendezvous: Rendezvous, cleanup: ExitStack) -> None:
        self._rendezvous, self._cleanup = rendezvous, cleanup
        name = f"\0torch_ext-{secrets.token_hex(16)}"
        self._inbox = cleanup.enter_context(_socket())
        self._inbox.settimeout(rendezvous.timeout.total_seconds())
        self._inbox.bind(name)
        self._names, self._users = zip(*rendezvous.gather([name, os.geteuid()]), strict=True)

    def can_share_with(self, rank: int) -> bool:
        with _socket() as probe:
            return self._users[rank] == os.geteuid() and probe.connect_ex(self._names[rank]) == 0

    def lowest_neighbour(self) -> int:
        own = self._rendezvous.rank
        return next(filter(self.can_share_with, range(own)), own)

    def hand_out_files(self, ranks: Sequence[int]) -> None:
        """Creates a host's files, and sends them to its `ranks`."""
        files = array.array("i")
        for name in _FILES:
            files.append(os.memfd_create(name))
            self._cleanup.callback(os.close, files[-1])
            os.fchmod(files[-1], 0o600)
        for rank in ranks:
            with _socket() as sender:
                sender.settimeout(self._inbox.gettimeout())
                sender.connect(self._names[rank])
                socket.send_fds(sender, [self._rendezvous.secret.encode()], files)

    def receive_files(self) -> list[int]:
        """The staging file and the file of shared tensors."""
        secret = self._rendezvous.secret.encode()
        while True:
            message, files, _, _ = socket.recv_fds(self._inbox, len(secret), len(_FILES))
            for file in files:
                self._cleanup.callback(os.close, file)
            # Any process can write to the socket, but only the group knows the secret.
            if secrets.compare_digest(message, secret):
                if len(files) < len(_FILES):
                    raise OSError("too many open files to receive the host's shared memory")
                return files
