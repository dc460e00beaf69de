"""Two hosts on one machine: network namespaces, joined by a link that `tc tbf` slows down.

It needs iproute2 and user namespaces, but not root, and leaves the machine's own network alone.
"""

import ctypes
import json
import multiprocessing
import os
import shutil
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from torch_ext.distributed.launch import join, run_ranks

RANKS_PER_HOST = 2
GIGABITS = 1
LINK = "link0"

_FRAME_HEADER_BYTES = 14 + 20 + 32  # Ethernet, IPv4, and TCP with timestamps.
_NEW_USER, _NEW_NETWORK = 0x10000000, 0x40000000
_SEARCH_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"


def why_unavailable() -> str | None:
    if not all(shutil.which(tool, path=_SEARCH_PATH) for tool in ("ip", "tc")):
        return "needs ip and tc, from iproute2"
    try:
        _in_child(_make_hosts)
    except OSError as error:
        return f"needs network namespaces with veth and tbf: {error}"
    return None


def run_on_two_hosts(function: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
    """As `run_ranks`, with ranks 0 and 1 on one host and ranks 2 and 3 on the other."""
    return _in_child(_run_job, function, *arguments, **options)


def bytes_sent() -> tuple[int, int]:
    """What this rank's host has put on the link: in all, and as TCP's payload."""
    counters = json.loads(iproute(f"tc -json -statistics qdisc show dev {LINK}"))[0]
    return counters["bytes"], counters["bytes"] - _FRAME_HEADER_BYTES * counters["packets"]


def iproute(command: str) -> str:
    """Runs `ip` or `tc` on the caller's host."""
    done = subprocess.run(
        command.split(), env={"PATH": _SEARCH_PATH}, capture_output=True, text=True
    )
    if done.returncode:
        raise OSError(f"{command}: {done.stderr.strip()}")
    return done.stdout


def _in_child(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """A user namespace is entered for good, and only by a process with a single thread."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments, **options).result()


def _run_job(
    function: Callable[..., Any], *arguments: Any, timeout: float = 120, group_timeout: float = 60
) -> list[Any]:
    hosts = _make_hosts()

    def main() -> Any:
        _libc("setns", hosts[int(os.environ["RANK"]) // RANKS_PER_HOST], _NEW_NETWORK)
        os.environ["GLOO_SOCKET_IFNAME"] = LINK
        join("torch_ext", group_timeout)
        return function(*arguments)

    return run_ranks(len(hosts) * RANKS_PER_HOST, main, backend=None, timeout=timeout)


def _make_hosts() -> list[int]:
    """Returns a descriptor of each host's namespace."""
    user, group = os.geteuid(), os.getegid()
    _libc("unshare", _NEW_USER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    hosts = []
    for _ in range(2):
        _libc("unshare", _NEW_NETWORK)
        hosts.append(os.open("/proc/self/ns/net", os.O_RDONLY))
    first = f"/proc/{os.getpid()}/fd/{hosts[0]}"
    iproute(f"ip link add name {LINK} type veth peer name {LINK} netns {first}")
    for number, host in enumerate(hosts, 1):
        _libc("setns", host, _NEW_NETWORK)
        iproute("ip link set lo up")
        iproute(f"ip address add 192.0.2.{number}/24 dev {LINK}")
        iproute(f"ip link set {LINK} up")
        iproute(f"tc qdisc add dev {LINK} root tbf rate {GIGABITS}gbit burst 72k latency 50ms")
    return hosts


def _libc(function: str, *arguments: int) -> None:
    """Python has its own unshare and setns only from 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(f"{function}: {os.strerror(ctypes.get_errno())}")
