"""Hands out the slots of one rank's staging memory.

Within a host, the block at position p lies in slot p, so a rank finds its peers' data without
knowing their schedules. Network messages get slots of their own after those.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch_ext.distributed.schedule import Buffer


class Operand(NamedTuple):
    """A Place for any set of positions. A staging buffer has a slot for each."""

    buffer: Buffer
    slots: Mapping[int, int] | range | None = None
    rank: int | None = None


class Staging:
    def __init__(self, stage_slots: int, partial_slots: int, depth: int) -> None:
        self.slots = {Buffer.STAGE: stage_slots, Buffer.PARTIAL: partial_slots}
        self.depth = depth
        self.awaited: dict[int, tuple[int, int]] = {}
        """The slot from which a partial result will be read, and the lag of its last read."""

    def allocate(self, buffer: Buffer, positions: Sequence[int]) -> Operand:
        first = self.slots[buffer]
        self.slots[buffer] += len(positions)
        return Operand(buffer, {position: first + i for i, position in enumerate(positions)})

    def read_partials(self, positions: Sequence[int], until: int, in_host: bool = False) -> Operand:
        """Where an earlier phase must leave these results, which are read up to the lag `until`."""
        for position in positions:
            if position not in self.awaited:
                self.awaited[position] = position if in_host else self.slots[Buffer.PARTIAL], until
                self.slots[Buffer.PARTIAL] += not in_host
        return Operand(Buffer.PARTIAL, {p: self.awaited[p][0] for p in positions})

    def write_partials(self, positions: Iterable[int], lag: int) -> Operand:
        """Where `read_partials` has asked for these results, which are written at `lag`."""
        slots = {}
        for position in positions:
            slots[position], until = self.awaited.pop(position)
            self.depth = max(self.depth, until - lag + 1)
        return Operand(Buffer.PARTIAL, slots)
