"""The bytes that schedules move on each level's links, and the fewest that any could."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch_ext.distributed.schedule import (
    Buffer,
    Collective,
    Copy,
    Receive,
    Reduce,
    Schedule,
    Send,
    routes,
)
from torch_ext.distributed.topology import Level, Topology


@dataclass(frozen=True)
class Message:
    """A collective's data: `count` elements in each rank's block."""

    count: int
    element_bytes: int
    partial_bytes: int
    """The size of an element of an unfinished reduction."""
    sender: int | None = None
    """The root of a scatter, which is an all-to-all in which no other rank sends."""
    receiver: int | None = None
    """The root of a gather, likewise."""

    def filled_blocks(self, rank: int, step: Copy | Reduce | Send | Receive) -> int:
        """How many of the step's blocks are not empty."""
        if self.sender is None and self.receiver is None:
            return len(step.blocks)
        return sum(a == self.sender or b == self.receiver for a, b in routes(rank, step))

    def width(self, buffer: Buffer) -> int:
        return self.partial_bytes if buffer is Buffer.PARTIAL else self.element_bytes


def traffic(topology: Topology, schedules: Sequence[Schedule], message: Message) -> list[int]:
    """Bytes that pass between ranks, by Level, summed over all links and both directions."""
    totals = [0] * len(Level)
    for rank, schedule in enumerate(schedules):
        for step in schedule.steps:
            if isinstance(step, Send):
                level = topology.level_between(rank, step.peer)
                totals[level] += message.filled_blocks(rank, step) * message.width(
                    step.source.buffer
                )
            elif isinstance(step, (Copy, Reduce)):
                sources = (step.source,) if isinstance(step, Copy) else step.sources
                widths = (message.width(s.buffer) for s in sources if s.rank not in (None, rank))
                totals[Level.HOST] += message.filled_blocks(rank, step) * sum(widths)
    return [total * message.count for total in totals]


def lower_bound(topology: Topology, collective: Collective, message: Message) -> list[int]:
    """The least `traffic` of any schedule that reduces host by host and then pod by pod.

    Of the k members of a host, a pod or the cluster, k - 1 must pass on their value of each block
    for it to be reduced, and k - 1 must be given it for it to be gathered. A member of several
    ranks has a partial result to pass on, which must not be rounded.

    In an all-to-all, each block must cross the link between its sender and its receiver.
    """
    if collective is Collective.ALL_TO_ALL:
        root = message.receiver if message.sender is None else message.sender
        pod_sizes = [sum(map(len, pod)) for pod in topology.pods]
        within = [
            (1, len(topology.host_of(rank)), pod_sizes[topology.pod_index(rank)], topology.size)
            for rank in (range(topology.size) if root is None else [root])
        ]
        totals = [
            sum(column) * message.count * message.element_bytes
            for column in zip(*within, strict=True)
        ]
        return [outer - inner for inner, outer in pairwise(totals)]
    groups_by_level = (
        [[1] * len(host) for host in topology.hosts],
        [[len(host) for host in pod] for pod in topology.pods],
        [[sum(map(len, pod)) for pod in topology.pods]],
    )
    bounds = []
    for groups in groups_by_level:
        total = 0
        for members in groups:
            if collective is not Collective.ALL_GATHER:
                widths = [
                    message.partial_bytes if n > 1 else message.element_bytes for n in members
                ]
                total += sum(widths) - max(widths)
            if collective is not Collective.REDUCE_SCATTER:
                total += (len(members) - 1) * message.element_bytes
        bounds.append(total * topology.size * message.count)
    return bounds
