"""The first pass of lowering: what a rank gives to and expects from each peer, and when.

Reduce-scatter runs the phases forwards. All-gather runs them backwards, with each merge turned into
a broadcast from its keeper, and all-reduce does one after the other.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch_ext.distributed.planner.composition import Phase, RankMerge
from torch_ext.distributed.schedule import Collective
from torch_ext.distributed.topology import Level


class Exchange(NamedTuple):
    """One phase, run in one direction, as one rank sees it. Positions are in `block_order`."""

    tag: int
    lag: int
    phase: Phase
    reduces: bool
    merges: list[RankMerge]
    """The merges that this rank keeps."""
    given: dict[int, list[int]]
    """The positions that each peer gets from this rank."""
    expected: dict[int, list[int]]
    """The positions that this rank gets from each peer."""
    givers_of_input: set[int]
    """In a reduction, the ranks that hand over their own input and not a partial result."""


def route(
    phases: Sequence[Phase], rank: int, collective: Collective, replicated: bool, lag: int
) -> list[Exchange]:
    """The exchanges in the order in which a round meets them, starting at `lag`.

    `replicated` makes an all-reduce one exchange shorter: every rank keeps the last merge, so there
    is nothing to broadcast back.
    """
    forwards = [] if collective is Collective.ALL_GATHER else phases
    backwards = [] if collective is Collective.REDUCE_SCATTER else phases[::-1][replicated:]
    exchanges = []
    for tag, phase in enumerate((*forwards, *backwards)):
        all_keep = replicated and tag == len(forwards) - 1
        merges = _joined(phase.merges) if all_keep else phase.merges
        given: dict[int, list[int]] = {}
        expected: dict[int, list[int]] = {}
        givers_of_input = set()
        kept = [merge for merge in merges if all_keep or merge.keeper == rank]
        for merge in kept:
            for peer in merge.ranks:
                if peer != rank:
                    expected.setdefault(peer, []).extend(merge.positions)
                    if phase.is_input(merge, peer):
                        givers_of_input.add(peer)
        for merge in merges:
            for keeper in merge.ranks if all_keep else (merge.keeper,):
                if keeper != rank:
                    given.setdefault(keeper, []).extend(merge.positions)
                    if phase.is_input(merge, rank):
                        givers_of_input.add(rank)
        for positions in (*given.values(), *expected.values()):
            positions.sort()
        if not (reduces := tag < len(forwards)):
            given, expected = expected, given
        exchanges.append(Exchange(tag, lag, phase, reduces, kept, given, expected, givers_of_input))
        lag += phase.level is not Level.HOST
    return exchanges


def _joined(merges: Sequence[RankMerge]) -> list[RankMerge]:
    """Joins the merges that differ only in their keeper."""
    joined: dict[tuple[int, ...], RankMerge] = {}
    for merge in merges:
        whole = joined.setdefault(merge.ranks, merge._replace(positions=[]))
        whole.positions.extend(merge.positions)
    return [merge._replace(positions=sorted(merge.positions)) for merge in joined.values()]
