"""A collective as data: what the executor runs, the verifier proves and the simulator times.

Blocks
    A collective's data is one block per rank, and blocks may have any lengths, zero included.

    ==============  ===============  ===============  =================================
    collective      INPUT holds      OUTPUT holds     may be the same memory
    ==============  ===============  ===============  =================================
    reduce-scatter  every block      the rank's own   OUTPUT and the own INPUT block
    all-gather      the rank's own   every block      INPUT and the own OUTPUT block
    all-reduce      every block      every block      each block of INPUT and of OUTPUT
    all-to-all      one to each      one from each    each block of INPUT and of OUTPUT
    ==============  ===============  ===============  =================================

    So a write to a block of OUTPUT destroys that block of the rank's INPUT. Reduce and broadcast
    are reduce-scatter and all-gather with every block empty but the root's.

    An all-to-all has a block for each pair of ranks, and a step names it by the other rank. In a
    Receive, and in a Copy to OUTPUT, block b is the one that comes from rank b; in any other step
    it is the one that goes to rank b (see `routes`). Gather and scatter are all-to-alls with every
    block empty but those to the root, or from it.

Rounds
    Blocks are cut into chunks of `Schedule.chunk_length` elements, and round r handles chunk r of
    every block. Rounds share nothing but staging memory, of which there are `Schedule.depth`
    copies: round r uses copy r % depth. A rank runs its steps one at a time, like this:

        for turn in range(rounds + greatest lag):
            for step in steps:
                if 0 <= turn - step.lag < rounds:
                    run(step, round=turn - step.lag)

    Steps with different lags thus form a software pipeline. A schedule must be right for any
    number of rounds. (The executor interleaves neighbouring Copy and Reduce steps where their
    addresses show that no result can change.)

Start and end
    No step runs until every rank has finished the previous collective and entered this one: the
    ranks agree on a header first. (A short collective stages its input sooner, in memory that
    nothing else is using, which no step can tell.) Staging memory then holds nothing. A rank
    returns after its last step, by when it must have finished every transfer that it started. Its
    staging memory and signals outlive it, so it need not wait for its readers. With
    `Schedule.shared`, the executor also holds each rank back until all on its host have run their
    last step.

The executor's C++ takes the constants and enums below from csrc/comm/schedule/constants.h. After
changing one, run tests/schedules/cpp_constants.py, which writes that header.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

STAGING_BYTES = 15 << 20
"""The limit on one rank's STAGE and PARTIAL buffers, all copies together."""

SIGNAL_TAGS = 64
"""Tags of Signal and Wait lie in range(SIGNAL_TAGS)."""

TRANSFER_TAGS = 256
"""Tags of Send, Receive and Finish lie in range(TRANSFER_TAGS)."""


class Collective(enum.IntEnum):
    REDUCE_SCATTER = 0
    ALL_GATHER = 1
    ALL_REDUCE = 2
    ALL_TO_ALL = 3

    @property
    def reduces(self) -> bool:
        return self in (Collective.REDUCE_SCATTER, Collective.ALL_REDUCE)


class Buffer(enum.IntEnum):
    INPUT = 0
    """The caller's input. Never written."""
    OUTPUT = 1
    """The caller's output. It may be read back once written."""
    STAGE = 2
    """Staging slots in the tensor's dtype: one rank's untouched input, or finished results."""
    PARTIAL = 3
    """Staging slots for unfinished reductions, in float32 if the dtype is a narrower float."""


@dataclass(frozen=True, slots=True)
class Place:
    """Where the chunks of a step's `blocks` lie.

    In INPUT and OUTPUT, the chunk of `blocks[i]` lies in that block, and `slot` is 0. In STAGE and
    PARTIAL it lies in slot `slot + i`. A slot holds one chunk, of any block.

    `rank` is the buffer's owner, or None for the rank that runs the step. A rank writes only its
    own buffers. It may read STAGE and PARTIAL of the ranks on its host and, with
    `Schedule.shared`, their INPUT too, and their OUTPUT in an all-reduce. An all-to-all is never
    shared, since a rank does not know where a block starts in its peer's INPUT.
    """

    buffer: Buffer
    slot: int = 0
    rank: int | None = None


@dataclass(frozen=True, slots=True)
class Copy:
    """Copies bytes, block by block. Either both places are PARTIAL or neither is."""

    blocks: Sequence[int]
    target: Place
    source: Place
    lag: int = 0


@dataclass(frozen=True, slots=True)
class Reduce:
    """Combines one or more sources, block by block, as neighbours: ((s0 + s1) + (s2 + s3)) + s4.

    A source outside PARTIAL must be some rank's untouched input: it is widened, and scaled for
    PREMUL_SUM. A PARTIAL target takes the result as it is. Any other target finishes it (AVG's
    division, the one rounding), so the result must then be complete. The target may be the very
    place of a source, but may not otherwise overlap one.
    """

    blocks: Sequence[int]
    target: Place
    sources: tuple[Place, ...]
    lag: int = 0


@dataclass(frozen=True, slots=True)
class Signal:
    """Tells the whole host that this rank has come this far in this round. Never blocks.

    A rank has at most one Signal per tag.
    """

    tag: int
    lag: int = 0


@dataclass(frozen=True, slots=True)
class Wait:
    """Blocks until each of `peers`, all on this host, has run Signal(tag) for this round.

    What they did before that signal is then visible.
    """

    peers: Sequence[int]
    tag: int
    lag: int = 0


@dataclass(frozen=True, slots=True)
class Send:
    """Starts one network message from this rank's own STAGE or PARTIAL. Never blocks.

    It pairs with the Receive of `peer` that has the same tag and round, which must name the same
    blocks in the same order and the same kind of buffer. A rank has at most one Send and one
    Receive per peer and tag. The source is being read until the Finish for this tag and round.
    """

    peer: int
    tag: int
    blocks: Sequence[int]
    source: Place
    lag: int = 0


@dataclass(frozen=True, slots=True)
class Receive:
    """Opens this rank's own STAGE or PARTIAL to one network message. Never blocks.

    The target is being written until the Finish for this tag and round. Bytes flow only once both
    sides have started, so an early Receive saves a network latency.
    """

    peer: int
    tag: int
    blocks: Sequence[int]
    target: Place
    lag: int = 0


@dataclass(frozen=True, slots=True)
class Finish:
    """Blocks until the Sends and Receives that this rank started for this tag and round are over.

    Each needs its other side to have started, and nothing more of the peer. That a Send is over
    says nothing of whether its bytes have landed. Transfers of empty chunks are skipped, so the
    network orders nothing but the data that it carries.
    """

    tag: int
    lag: int = 0


Step = Copy | Reduce | Signal | Wait | Send | Receive | Finish


def routes(rank: int, step: Copy | Reduce | Send | Receive) -> list[tuple[int, int]]:
    """The sender and the receiver of each block that a step of `rank` names in an all-to-all."""
    if isinstance(step, Receive) or (
        isinstance(step, Copy) and step.target.buffer is Buffer.OUTPUT
    ):
        return [(block, rank) for block in step.blocks]
    return [(rank, block) for block in step.blocks]


@dataclass(frozen=True, slots=True)
class Schedule:
    """One rank's part in one collective. All fields but `steps` are the same on every rank."""

    collective: Collective
    algorithm: str
    steps: tuple[Step, ...]
    stage_slots: int
    partial_slots: int
    depth: int = 2
    chunk_bytes: int = 128 << 10
    """The wanted size of a chunk in the accumulator's dtype; STAGING_BYTES may force less."""
    shared: bool = False
    """Whether it needs every rank's input to come from `torch_ext.distributed.empty`."""

    def chunk_length(self, longest_block: int, element_bytes: int, partial_bytes: int) -> int:
        """Elements per chunk. There are ceil(longest_block / chunk_length) rounds.

        `longest_block` is the longest of any rank, so that all ranks cut their blocks alike.
        """
        slots = self.stage_slots * element_bytes + self.partial_slots * partial_bytes
        limit = self.chunk_bytes // partial_bytes
        if slots:
            limit = min(limit, STAGING_BYTES // (self.depth * slots))
        return max(1, min(limit, longest_block))


@dataclass(frozen=True, slots=True)
class Choice:
    """The schedule for messages of at least `from_bytes`, counted over all blocks together."""

    from_bytes: int
    schedule: Schedule
