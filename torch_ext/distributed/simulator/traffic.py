"""The bytes that schedules move on each level's links, and the fewest that any could."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_ext.distributed.schedule import Buffer, Collective, Copy, Reduce, Schedule, Send
from torch_ext.distributed.topology import Level, Topology


@dataclass(frozen=True)
class Message:
    """A collective's data: `count` elements in each rank's block."""

    count: int
    element_bytes: int
    partial_bytes: int
    """The size of an element of an unfinished reduction."""

    def width(self, buffer: Buffer) -> int:
        return self.partial_bytes if buffer is Buffer.PARTIAL else self.element_bytes


def traffic(topology: Topology, schedules: Sequence[Schedule], message: Message) -> list[int]:
    """Bytes that pass between ranks, by Level, summed over all links and both directions."""
    totals = [0] * len(Level)
    for rank, schedule in enumerate(schedules):
        for step in schedule.steps:
            if isinstance(step, Send):
                level = topology.level_between(rank, step.peer)
                totals[level] += len(step.blocks) * message.width(step.source.buffer)
            elif isinstance(step, (Copy, Reduce)):
                sources = (step.source,) if isinstance(step, Copy) else step.sources
                widths = (message.width(s.buffer) for s in sources if s.rank not in (None, rank))
                totals[Level.HOST] += len(step.blocks) * sum(widths)
    return [total * message.count for total in totals]


def lower_bound(topology: Topology, collective: Collective, message: Message) -> list[int]:
    """The least `traffic` of any schedule that reduces host by host and then pod by pod.

    Of the k members of a host, a pod or the cluster, k - 1 must pass on their value of each block
    for it to be reduced, and k - 1 must be given it for it to be gathered. A member of several
    ranks has a partial result to pass on, which must not be rounded.
    """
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
