"""Tells whether another rank's process has ended, before there is a group that could."""

import os
import select
import socket
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    machine: str
    """Equal wherever a process number means the same process. Empty if that is unknown."""
    number: int

    @classmethod
    def own(cls) -> "Process":
        try:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            machine = f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')} {boot}"
        except OSError:
            machine = ""
        return cls(machine, os.getpid())

    def is_beside(self, other: "Process") -> bool:
        return self.machine == other.machine != ""

    def has_ended(self) -> bool:
        """For a process beside this one. A signal would still reach one that awaits its parent."""
        try:
            descriptor = os.pidfd_open(self.number)
        except ProcessLookupError:
            return True
        except (AttributeError, OSError):  # Linux has it from 5.3, and not every Python build does.
            return False
        try:
            watch = select.poll()
            watch.register(descriptor, select.POLLIN)
            return bool(watch.poll(0))
        finally:
            os.close(descriptor)
