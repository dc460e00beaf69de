"""Accepted mutants under lopsided timings, which real threads would hardly ever hit."""

import random
from collections import defaultdict
from dataclasses import replace

import pytest
from layouts import ALL_TO_ALL, every_recipe, from_cuts
from mutants import MUTATIONS

from torch_ext.distributed.planner import Recipe, build
from torch_ext.distributed.schedule import (
    Buffer,
    Collective,
    Copy,
    Finish,
    Receive,
    Reduce,
    Send,
    Signal,
    Wait,
)
from torch_ext.distributed.topology import Topology
from torch_ext.distributed.verifier import ScheduleFault, verify


def neighbours(values):
    while len(values) > 1:
        pairs = [tuple(values[start : start + 2]) for start in range(0, len(values), 2)]
        values = [pair if len(pair) == 2 else pair[0] for pair in pairs]
    return values[0]


class Interpreter:
    """Ranks and transfers are generators, which yield False while they are blocked."""

    def __init__(self, topology, schedules, rng):
        self.topology, self.schedules, self.rng = topology, schedules, rng
        self.collective = schedules[0].collective
        # The length of each rank's INPUT blocks. Only in an all-to-all do ranks differ.
        self.chunks = [[rng.choice([0, 1, 2, 9, 9]) for _ in schedules] for _ in schedules]
        if self.collective is not Collective.ALL_TO_ALL:
            self.chunks = [self.chunks[0]] * topology.size
        self.in_place = rng.random() < 0.5
        self.memory, self.signals, self.started, self.ended = {}, set(), {}, set()
        self.actors = [self.run_rank(rank) for rank in range(topology.size)]

    def is_right(self):
        ranks, collective = range(self.topology.size), self.collective

        def cells(arriving):
            return [
                (r, b, c) for r in ranks for b in ranks for c in range(self.length(r, b, arriving))
            ]

        for rank, block, chunk in cells(arriving=False):
            if collective is not Collective.ALL_GATHER or block == rank:
                self.memory[rank, Buffer.INPUT, block, chunk] = f"{rank} {block} {chunk}"
        while self.actors:
            # Whoever is first runs on until it blocks, so some get far ahead of the others.
            if self.rng.random() < 0.1:
                self.rng.shuffle(self.actors)
            if not any(self.advance(actor) for actor in list(self.actors)):
                return False
        output = Buffer.INPUT if self.in_place else Buffer.OUTPUT
        return all(
            self.memory.get((rank, output, block, chunk)) == self.wanted(rank, block, chunk)
            for rank, block, chunk in cells(arriving=True)
            if collective is not Collective.REDUCE_SCATTER or block == rank
        )

    def length(self, rank, block, arriving):
        if arriving and self.collective is Collective.ALL_TO_ALL:
            return self.chunks[block][rank]
        return self.chunks[rank][block]

    def wanted(self, rank, block, chunk):
        if self.collective is Collective.ALL_TO_ALL:
            return f"{block} {rank} {chunk}"
        if self.collective is Collective.ALL_GATHER:
            return f"{block} {block} {chunk}"
        pods = [
            neighbours([neighbours([f"{rank} {block} {chunk}" for rank in host]) for host in pod])
            for pod in self.topology.pods
        ]
        return "rounded", neighbours(pods)

    def advance(self, actor):
        moved = next(actor, None)
        if moved is None:
            self.actors.remove(actor)
        return moved is not False

    def addresses(self, rank, place, step, round_):
        owner = rank if place.rank is None else place.rank
        arriving = isinstance(step, Receive) or (
            isinstance(step, Copy) and step.target.buffer is Buffer.OUTPUT
        )
        present = [
            (i, b) for i, b in enumerate(step.blocks) if round_ < self.length(rank, b, arriving)
        ]
        if place.buffer in (Buffer.STAGE, Buffer.PARTIAL):
            copy = round_ % self.schedules[0].depth
            return [(owner, place.buffer, place.slot + i, copy) for i, _ in present]
        buffer = Buffer.INPUT if self.in_place else place.buffer
        return [(owner, buffer, block, round_) for _, block in present]

    def run_rank(self, rank):
        steps, rounds = self.schedules[rank].steps, max(map(max, self.chunks))
        unfinished = defaultdict(list)
        for turn in range(rounds + max(step.lag for step in steps)):
            for step in steps:
                if 0 <= (round_ := turn - step.lag) < rounds:
                    yield from self.run_step(rank, step, round_, unfinished)
                    yield True

    def run_step(self, rank, step, round_, unfinished):
        if isinstance(step, Copy | Reduce):
            sources = [step.source] if isinstance(step, Copy) else step.sources
            rows = [self.addresses(rank, p, step, round_) for p in (step.target, *sources)]
            rounds_off = isinstance(step, Reduce) and step.target.buffer is not Buffer.PARTIAL
            for target, *operands in zip(*rows, strict=True):
                value = neighbours([self.memory.get(address) for address in operands])
                self.memory[target] = ("rounded", value) if rounds_off else value
        elif isinstance(step, Signal):
            self.signals.add((rank, step.tag, round_))
        elif isinstance(step, Wait):
            while any((p, step.tag, round_) not in self.signals for p in step.peers):
                yield False
        elif isinstance(step, Finish):
            while not self.ended.issuperset(unfinished[step.tag, round_]):
                yield False
        elif isinstance(step, Send | Receive):
            sends = isinstance(step, Send)
            place = step.source if sends else step.target
            route = (*((rank, step.peer) if sends else (step.peer, rank)), step.tag, round_)
            if addresses := self.addresses(rank, place, step, round_):
                self.started[sends, route] = addresses
                unfinished[step.tag, round_].append((sends, route))
                if (not sends, route) in self.started:
                    self.actors.insert(self.rng.choice([0, len(self.actors)]), self.carry(route))

    def carry(self, route):
        values = [self.memory.get(address) for address in self.started[True, route]]
        self.ended.add((True, route))
        yield True
        self.memory.update(zip(self.started[False, route], values, strict=True))
        self.ended.add((False, route))


def walk(topology, schedules, rng, length):
    """Piles up the mutations that the verifier accepts, to reach the edge of its proof."""
    for _ in range(length):
        mutant = list(schedules)
        if rng.random() < 0.1:
            depth = schedules[0].depth + rng.choice([-1, -1, 1])
            mutant = [replace(schedule, depth=depth) for schedule in schedules]
        else:
            rank = rng.randrange(topology.size)
            steps = list(schedules[rank].steps)
            rng.choice(MUTATIONS)(steps, rng.randrange(len(steps)), rng, topology.size)
            mutant[rank] = replace(schedules[rank], steps=tuple(steps))
        try:
            verify(topology, mutant)
        except ScheduleFault:
            continue
        schedules = mutant
        yield schedules


@pytest.mark.parametrize("seed", range(28))
def test_accepted_mutants_are_right_under_any_timing(seed):
    rng = random.Random(seed)
    topology = from_cuts(rng.choices(range(3), [3, 2, 1], k=rng.randint(1, 3)), rng)
    original = build(
        topology, rng.choice(list(every_recipe(topology))) if seed < 20 else ALL_TO_ALL
    )
    accepted = list(walk(topology, original, rng, 150))
    # A mutation can also leave the steps as they were, which would test nothing.
    assert len({tuple(schedules) for schedules in accepted} - {tuple(original)}) >= 10
    for schedules in (original, *accepted):
        assert Interpreter(topology, schedules, rng).is_right(), schedules


@pytest.mark.parametrize("collective", [Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL])
@pytest.mark.parametrize("shape", [(1, 1, 2), (1, 2, 1)])
def test_these_timings_do_expose_staging_that_is_reused_too_early(shape, collective):
    topology, rng = Topology.even(*shape), random.Random(0)
    schedules = build(topology, Recipe(collective, ("direct",) * 3))
    shallow = [replace(schedule, depth=schedule.depth - 1) for schedule in schedules]
    assert not all(Interpreter(topology, shallow, rng).is_right() for _ in range(20))
