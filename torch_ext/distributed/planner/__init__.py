"""Picks an algorithm for each level and message size, and builds the schedules."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from torch_ext.distributed.algorithms import ALGORITHMS
from torch_ext.distributed.planner.all_to_all import all_to_all
from torch_ext.distributed.planner.composition import compose, group_sizes
from torch_ext.distributed.planner.cost import Estimate, Machine
from torch_ext.distributed.planner.lowering import lower
from torch_ext.distributed.schedule import STAGING_BYTES, Buffer, Choice, Collective, Schedule
from torch_ext.distributed.topology import Level, Topology

Needs = Sequence[int]
"""The STAGE slots, PARTIAL slots and depth that one rank's steps need."""

_SIZES = (0, *(1 << power for power in range(8, 32)))


@dataclass(frozen=True)
class Recipe:
    """All that decides a schedule, beside the topology."""

    collective: Collective
    algorithms: tuple[str, ...]
    """One name for each Level."""
    replicated: bool = False
    """Whether an all-reduce runs its last merge on every member, to save a phase."""
    shared: bool = False

    def name(self, topology: Topology) -> str:
        names = [self.algorithms[level] for level in _busy_levels(topology)] or self.algorithms
        text = names[0] if len(set(names)) == 1 else ",".join(self.algorithms)
        return text + " (replicated)" * self.replicated


def plan(
    topology: Topology,
    rank: int,
    gather: Callable[[list[Needs]], Sequence[Sequence[Needs]]],
    algorithm: str | None = None,
) -> dict[tuple[Collective, bool], list[Choice]]:
    """The choices of `rank` for every collective, on plain (False) and shared (True) tensors.

    Across uneven hosts, ranks need different amounts of staging memory but must cut their chunks
    alike. So with more than one host, each rank calls `gather` once, with a JSON value, and must
    get the values of all ranks.
    """
    table = _plan_alone(topology, rank, algorithm)
    if len(topology.hosts) == 1:
        return table
    own = [_needs(choice.schedule) for choices in table.values() for choice in choices]
    greatest = map(_greatest, zip(*gather(own), strict=True))
    return {
        key: [Choice(each.from_bytes, _fit(each.schedule, next(greatest))) for each in choices]
        for key, choices in table.items()
    }


# A job may create hundreds of groups, with few shapes among them.
@lru_cache(maxsize=32)
def _plan_alone(
    topology: Topology, rank: int, algorithm: str | None
) -> dict[tuple[Collective, bool], list[Choice]]:
    draft = lru_cache(lambda recipe: _draft(topology, rank, recipe))
    return {
        (collective, shared): [
            Choice(size, draft(recipe))
            for size, recipe in pick(topology, collective, algorithm, shared=shared)
        ]
        for collective in Collective
        for shared in (False, True)
    }


def build(topology: Topology, recipe: Recipe, ranks: Iterable[int] | None = None) -> list[Schedule]:
    """Every rank's schedule, as `plan` gives it. `ranks` may wrap the range to show progress."""
    drafts = [_draft(topology, rank, recipe) for rank in ranks or range(topology.size)]
    greatest = _greatest(map(_needs, drafts))
    return [_fit(draft, greatest) for draft in drafts]


def pick(
    topology: Topology,
    collective: Collective,
    algorithm: str | None = None,
    *,
    shared: bool = False,
) -> list[tuple[int, Recipe]]:
    """The fastest recipe from each message size on. All recipes give the same bits."""
    candidates = _candidates(topology, algorithm)
    if collective is Collective.ALL_TO_ALL:
        return [(0, Recipe(collective, ("direct",) * len(Level)))]
    may_replicate = collective is Collective.ALL_REDUCE and topology.size > 1
    estimates = {}
    for names in candidates:
        for replicated in (False, True)[: 1 + may_replicate]:
            # A replicated merge would overwrite, in place, input that its peers are still reading.
            in_place = shared and not (replicated and len(topology.hosts) == 1)
            if collective is Collective.ALL_GATHER and len(topology.hosts) > 1:
                in_place = False
            algorithms = [ALGORITHMS[name] for name in names]
            estimate = Estimate(topology, collective, algorithms, replicated, Machine())
            estimates[Recipe(collective, names, replicated, in_place)] = estimate

    round_bytes = min(topology.size * (128 << 10), STAGING_BYTES // 4)
    ranges: list[tuple[int, Recipe]] = []
    for size in _SIZES:
        best = min(estimates, key=lambda recipe: estimates[recipe].seconds(size, round_bytes))
        if not ranges or ranges[-1][1] != best:
            ranges.append((size, best))
    return ranges


def recipe_for(
    topology: Topology, collective: Collective, message_bytes: int, algorithm: str | None = None
) -> Recipe:
    """What the backend runs on plain tensors with this many bytes in all blocks together."""
    ranges = pick(topology, collective, algorithm)
    return next(recipe for size, recipe in reversed(ranges) if size <= message_bytes)


def _candidates(topology: Topology, algorithm: str | None) -> Iterable[tuple[str, ...]]:
    if not algorithm:
        # With one or two members the algorithms coincide, so only the first is tried.
        choices = (
            list(ALGORITHMS)[: None if max(group_sizes(topology, level)) > 2 else 1]
            for level in Level
        )
        return itertools.product(*choices)
    names = tuple(name.strip().lower() for name in algorithm.split(","))
    if len(names) not in (1, len(Level)) or not ALGORITHMS.keys() >= set(names):
        raise ValueError(
            f"unknown algorithm {algorithm!r}: choose from {', '.join(ALGORITHMS)}, "
            "or give three of them, as HOST,POD,CLUSTER"
        )
    return [names * (len(Level) // len(names))]


def _busy_levels(topology: Topology) -> list[Level]:
    return [level for level in Level if max(group_sizes(topology, level)) > 1]


def _draft(topology: Topology, rank: int, recipe: Recipe) -> Schedule:
    if recipe.collective is Collective.ALL_TO_ALL:
        steps, staging = all_to_all(topology, rank)
    else:
        phases = compose(topology, rank, [ALGORITHMS[name] for name in recipe.algorithms])
        steps, staging = lower(
            topology, rank, recipe.collective, phases, recipe.shared, recipe.replicated
        )
    return Schedule(
        recipe.collective,
        recipe.name(topology),
        tuple(steps),
        stage_slots=staging.slots[Buffer.STAGE],
        partial_slots=staging.slots[Buffer.PARTIAL],
        depth=staging.depth,
        chunk_bytes=_chunk_bytes(topology, recipe),
        shared=recipe.shared,
    )


def _chunk_bytes(topology: Topology, recipe: Recipe) -> int:
    if len(topology.hosts) > 1:
        # An all-to-all has no phases to overlap, and each message costs a handshake.
        return 1 << 20 if recipe.collective is Collective.ALL_TO_ALL else 128 << 10
    if recipe.shared or topology.size == 1:
        return 1 << 20
    if recipe.collective is Collective.ALL_GATHER:
        return 256 << 10
    # What a rank stages in one round should still be in its cache when it is read.
    return min(max((1 << 20) >> (topology.size - 1).bit_length(), 16 << 10), 128 << 10)


def _needs(schedule: Schedule) -> Needs:
    return [schedule.stage_slots, schedule.partial_slots, schedule.depth]


def _greatest(needs: Iterable[Needs]) -> Needs:
    return [max(column) for column in zip(*needs, strict=True)]


def _fit(schedule: Schedule, needs: Needs) -> Schedule:
    stage_slots, partial_slots, depth = needs
    return replace(schedule, stage_slots=stage_slots, partial_slots=partial_slots, depth=depth)
