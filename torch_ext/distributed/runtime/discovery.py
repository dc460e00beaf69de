"""Finds out which ranks can share memory, by trying, and hands them the files that they share.

The files have no name, so they go when their last user does, however that ends, and the size of
/dev/shm does not matter. They travel over Unix sockets in the abstract namespace, which have no
file either. Ranks are on one host if they reach each other's sockets and run as the same user.
"""

import array
import os
import secrets
import socket
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

_FILES = ("torch_ext_staging", "torch_ext_tensors")
_CREDENTIALS = struct.Struct("iII")  # A process, a user and a group, which the kernel vouches for.


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


class Address(NamedTuple):
    """Of a rank's Inbox."""

    name: str
    user: int

    def can_share_memory(self) -> bool:
        """With the calling process."""
        with _socket() as probe:
            return self.user == os.geteuid() and probe.connect_ex(self.name) == 0

    def send(self, files: Sequence[int], secret: str, seconds: float) -> None:
        credentials = _CREDENTIALS.pack(os.getpid(), os.geteuid(), os.getegid())
        attached = [
            (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files).tobytes()),
            (socket.SOL_SOCKET, socket.SCM_CREDENTIALS, credentials),
        ]
        with _socket() as sender:
            sender.settimeout(seconds)
            sender.connect(self.name)
            sender.sendmsg([secret.encode()], attached)


def create_files(cleanup: ExitStack) -> list[int]:
    """A host's file for staging, and its file of shared tensors."""
    files = []
    for name in _FILES:
        files.append(os.memfd_create(name))
        cleanup.callback(os.close, files[-1])
        os.fchmod(files[-1], 0o600)
    return files


class Inbox:
    """Where a rank receives its host's files. What it opens stays open until `cleanup` closes."""

    def __init__(self, seconds: float, cleanup: ExitStack) -> None:
        self.address = Address(f"\0torch_ext-{secrets.token_hex(16)}", os.geteuid())
        self._cleanup = cleanup
        self._socket = cleanup.enter_context(_socket())
        self._socket.settimeout(seconds)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
        self._socket.bind(self.address.name)

    def receive(self, secret: str) -> list[int]:
        """Any process can write to the socket, so it takes only this user's, with the secret."""
        room = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_SPACE(4 * len(_FILES))
        while True:
            message, attached, *_ = self._socket.recvmsg(len(secret), room, socket.MSG_CMSG_CLOEXEC)
            contents = {kind: data for _, kind, data in attached}
            files = list(array.array("i", contents.get(socket.SCM_RIGHTS, b"")))
            _, user, _ = _CREDENTIALS.unpack(contents[socket.SCM_CREDENTIALS])
            with ExitStack() as unwanted:
                for file in files:
                    unwanted.callback(os.close, file)
                if user == self.address.user and secrets.compare_digest(message, secret.encode()):
                    if len(files) < len(_FILES):
                        raise OSError("too many open files to receive the host's shared memory")
                    self._cleanup.push(unwanted.pop_all())
                    return files
