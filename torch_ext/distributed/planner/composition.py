"""Composes one algorithm per level into one rank's phases of a reduce-scatter.

A block is reduced within every host, then within every pod, then across pods, so it leaves each
host and each pod once. A host or pod takes part through one of its ranks, its leader for that
block: the block's owner if it lives there, and otherwise each rank in turn, which spreads the
network's work evenly.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from torch_ext.distributed.algorithms.merge import Algorithm
from torch_ext.distributed.topology import Level, Topology

Unit = tuple[int, ...]
"""The ranks of one member of a level: a single rank, a host or a pod."""


class RankMerge(NamedTuple):
    """An algorithm's Merge, with ranks for members and with positions in `block_order`."""

    positions: list[int]
    ranks: tuple[int, ...]
    keeper: int
    combined: tuple[int, ...]


@dataclass(frozen=True)
class Phase:
    """The merges that involve one rank. Every rank has the same phases, though some sit idle."""

    level: Level
    merges: list[RankMerge]
    alone: frozenset[int]
    """The ranks that enter this level with nothing but their own input."""

    def is_input(self, merge: RankMerge, rank: int) -> bool:
        """Whether what `rank` brings to `merge` is its input, and not a partial result."""
        return rank in self.alone and rank not in merge.combined


@lru_cache(maxsize=8)
def block_order(topology: Topology) -> tuple[int, ...]:
    """The order of blocks in buffers and messages.

    It sorts by a rank's place in its host, pod and cluster, each with its bits reversed, so that on
    even layouts every set of blocks that either algorithm moves is one run.
    """

    def reversed_bits(number: int) -> str:
        return f"{number:016b}"[::-1]

    keys = {
        rank: (reversed_bits(rank_index), reversed_bits(host_index), reversed_bits(pod_index))
        for pod_index, pod in enumerate(topology.pods)
        for host_index, host in enumerate(pod)
        for rank_index, rank in enumerate(host)
    }
    return tuple(sorted(keys, key=keys.__getitem__))


def group_sizes(topology: Topology, level: Level) -> set[int]:
    """The numbers of members that the level's algorithm runs on, somewhere in the topology."""
    groups = (topology.hosts, topology.pods, [topology.pods])[level]
    return {len(group) for group in groups}


def compose(topology: Topology, rank: int, algorithms: Sequence[Algorithm]) -> list[Phase]:
    """The phases of `rank`, with `algorithms[level]` running at each level."""
    pod = topology.pods[topology.pod_index(rank)]
    units_by_level: dict[Level, Sequence[Unit]] = {
        Level.CLUSTER: [tuple(r for host in hosts for r in host) for hosts in topology.pods],
        Level.POD: pod,
        Level.HOST: [(peer,) for peer in topology.host_of(rank)],
    }
    # From the top down, each level tells the one below which rank must end up with which blocks.
    wanted = {block: [position] for position, block in enumerate(block_order(topology))}
    phases: list[Phase] = []
    for level, units in units_by_level.items():
        algorithm = algorithms[level]
        merges: list[list[RankMerge]] = []
        if len(units) > 1:
            merges, wanted = _run_level(algorithm, units, rank, wanted)
        count = max(
            (len(algorithm(size, 0)) for size in group_sizes(topology, level) if size > 1),
            default=0,
        )
        merges += [[] for _ in range(count - len(merges))]
        alone = frozenset(unit[0] for unit in units if len(unit) == 1)
        phases[:0] = [Phase(level, phase, alone) for phase in merges]
    return phases


def _run_level(
    algorithm: Algorithm, units: Sequence[Unit], rank: int, wanted: dict[int, list[int]]
) -> tuple[list[list[RankMerge]], dict[int, list[int]]]:
    """The merges of `rank` that leave each owner with the positions `wanted[owner]`.

    Also returns what the level below must leave with each rank of this rank's unit.
    """
    owners = [(index, owner) for index, unit in enumerate(units) for owner in unit]
    starts: dict[int, int] = {}
    for turn, (index, _) in enumerate(owners):
        starts.setdefault(index, turn)
    member = next(index for index, owner in owners if owner == rank)

    def leader(index: int, turn: int) -> int:
        return units[index][(turn - starts[index]) % len(units[index])]

    # A team is one leader from each unit. With equal units, a rank is in just one.
    period = math.lcm(*map(len, units))
    parts_by_team: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    unit_positions: dict[int, list[int]] = defaultdict(list)
    for turn, (index, owner) in enumerate(owners):
        own_leader = leader(member, turn)
        unit_positions[own_leader] += wanted[owner]
        if own_leader == rank:
            parts_by_team[turn % period][index] += wanted[owner]

    abstract = algorithm(len(units), member)
    phases: list[list[RankMerge]] = [[] for _ in abstract]
    for turn, parts in parts_by_team.items():
        team = [leader(index, turn) for index in range(len(units))]
        ranks_of: dict[Sequence[int], tuple[int, ...]] = {}
        for phase, merges in zip(phases, abstract, strict=True):
            for merge in merges:
                positions = sorted(p for part in merge.parts for p in parts.get(part, ()))
                if not positions:
                    continue
                if merge.members not in ranks_of:
                    ranks_of[merge.members] = tuple(team[index] for index in merge.members)
                combined = tuple(team[index] for index in merge.combined)
                ranks = ranks_of[merge.members]
                phase.append(RankMerge(positions, ranks, team[merge.keeper], combined))
    return phases, unit_positions
