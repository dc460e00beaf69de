"""Seeded faults in right schedules: steps dropped, duplicated, reordered and retargeted."""

import random
from dataclasses import fields, replace

from layouts import every_recipe, from_cuts

from torch_ext.distributed.planner import build
from torch_ext.distributed.schedule import Buffer, Place


def drop(steps, index, rng, size):
    del steps[index]


def duplicate(steps, index, rng, size):
    steps.insert(rng.randint(index, len(steps)), steps[index])


def reorder(steps, index, rng, size):
    steps.insert(max(0, index + rng.choice([-3, -2, -1, 1, 2, 3])), steps.pop(index))


def retarget(steps, index, rng, size):
    """Changes one field a little: a lag, tag, peer, block, slot, buffer or owner."""

    def changed(value):
        if isinstance(value, Place):
            field = rng.choice(["buffer", "slot", "rank"])
            options = {
                "buffer": list(Buffer),
                "slot": [value.slot - 1, value.slot + 1],
                "rank": [None, *range(size)],
            }
            return replace(value, **{field: rng.choice(options[field])})
        if isinstance(value, int):
            return value + rng.choice([-1, 1])
        if not (items := list(value)):
            return value
        at = rng.randrange(len(items))
        others = [*items[:at], *items[at + 1 :]]
        altered = [*items[:at], changed(items[at]), *items[at + 1 :]]
        return tuple(rng.choice([altered, altered, others, [items[at], *others]]))

    field = rng.choice(fields(steps[index])).name
    steps[index] = replace(steps[index], **{field: changed(getattr(steps[index], field))})


MUTATIONS = (drop, duplicate, reorder, retarget)


def mutants(mutation, seed, count):
    """Yields (topology, schedules), with one rank's steps changed."""
    rng = random.Random(seed)
    while count:
        topology = from_cuts(rng.choices(range(3), [3, 2, 1], k=rng.randint(1, 4)), rng)
        original = build(topology, rng.choice(list(every_recipe(topology))))
        for _ in range(min(count, 8)):
            rank = rng.randrange(topology.size)
            steps = list(original[rank].steps)
            mutation(steps, rng.randrange(len(steps)), rng, topology.size)
            if tuple(steps) != original[rank].steps:
                schedules = list(original)
                schedules[rank] = replace(original[rank], steps=tuple(steps))
                count -= 1
                yield topology, schedules
