"""Where a group's ranks are: which share a host, and which hosts share a pod."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

MAX_RANKS = 4096

Host = tuple[int, ...]
Pod = tuple[Host, ...]


class TopologyError(ValueError):
    """A topology that is malformed, or too large."""


class Level(enum.IntEnum):
    """The smallest unit that holds two ranks, and so the kind of link between them."""

    HOST = 0
    POD = 1
    CLUSTER = 2


def check_size(ranks: int) -> None:
    """Refuse a topology by its count of ranks, before anything is built from it."""
    if ranks < 1:
        raise TopologyError("a topology needs at least one rank")
    if ranks > MAX_RANKS:
        raise TopologyError(f"a topology may have at most {MAX_RANKS} ranks, not {ranks}")


@dataclass(frozen=True)
class Topology:
    """The ranks 0 to n - 1, nested as pods of hosts of ranks.

    Ranks ascend within a host, and hosts and pods are ordered by their lowest rank. That is the
    order of the reduction tree, and it makes equal layouts compare equal however they were written.
    """

    pods: tuple[Pod, ...]

    @classmethod
    def from_labels(cls, labels: Sequence[tuple[Hashable, Hashable]]) -> Topology:
        """Group ranks by `labels[rank]`, a pair that identifies the rank's pod and its host."""
        check_size(len(labels))
        pods: dict[Hashable, dict[Hashable, list[int]]] = {}
        for rank, (pod, host) in enumerate(labels):
            pods.setdefault(pod, {}).setdefault(host, []).append(rank)
        return cls(tuple(tuple(map(tuple, hosts.values())) for hosts in pods.values()))

    @classmethod
    def even(cls, pods: int, hosts_per_pod: int, ranks_per_host: int) -> Topology:
        """Equal pods of equal hosts, with consecutive ranks."""
        size = pods * hosts_per_pod * ranks_per_host
        check_size(size)
        hosts = (rank // ranks_per_host for rank in range(size))
        return cls.from_labels([(host // hosts_per_pod, host) for host in hosts])

    def subgroup(self, ranks: Iterable[int]) -> Topology:
        """The layout of some of the ranks, numbered from 0 in the order given."""
        labels = []
        for rank in ranks:
            if not 0 <= rank < self.size:
                raise TopologyError(f"rank {rank} is not in a topology of {self.size} ranks")
            labels.append(self._places[rank])
        return Topology.from_labels(labels)

    @cached_property
    def hosts(self) -> tuple[Host, ...]:
        return tuple(host for pod in self.pods for host in pod)

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.hosts))

    def pod_index(self, rank: int) -> int:
        """The position in `pods` of the rank's pod."""
        return self._places[rank][0]

    def host_index(self, rank: int) -> int:
        """The position in `hosts` of the rank's host."""
        return self._places[rank][1]

    def host_of(self, rank: int) -> Host:
        return self.hosts[self.host_index(rank)]

    def level_between(self, rank: int, peer: int) -> Level:
        (pod, host), (peer_pod, peer_host) = self._places[rank], self._places[peer]
        if host == peer_host:
            return Level.HOST
        return Level.POD if pod == peer_pod else Level.CLUSTER

    def __str__(self) -> str:
        """`2x4x8` for an even layout, otherwise the ranks of each host: `[0,2 | 1] [3]`."""
        shape = (len(self.pods), len(self.pods[0]), len(self.hosts[0]))
        if shape[0] * shape[1] * shape[2] == self.size and self == Topology.even(*shape):
            return "x".join(map(str, shape))
        return " ".join(f"[{' | '.join(map(_format_host, pod))}]" for pod in self.pods)

    @cached_property
    def _places(self) -> dict[int, tuple[int, int]]:
        hosts = ((index, host) for index, pod in enumerate(self.pods) for host in pod)
        return {rank: (pod, index) for index, (pod, host) in enumerate(hosts) for rank in host}


def _format_host(host: Host) -> str:
    if len(host) > 2 and host[-1] - host[0] == len(host) - 1:
        return f"{host[0]}-{host[-1]}"
    return ",".join(map(str, host))
