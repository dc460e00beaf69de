"""Whatever the verifier accepts must give right results in the backend's own executor."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from expected import contributions, promised_sum
from layouts import every_layout, every_recipe, uneven_layout
from mutants import MUTATIONS, drop, mutants
from ring import ring
from threads import run_on_threads

from torch_ext._extension import build_info
from torch_ext.distributed.algorithms import ALGORITHMS
from torch_ext.distributed.planner import Recipe, build
from torch_ext.distributed.schedule import Collective
from torch_ext.distributed.topology import Topology
from torch_ext.distributed.verifier import ScheduleFault, verify

pytestmark = pytest.mark.skipif("comm" not in build_info.families, reason="built without comm")

CHUNK = 4


def run(topology, schedules, counts, dtype):
    """Returns each rank's output, and what it should be."""
    schedules = [replace(schedule, chunk_bytes=4 * CHUNK) for schedule in schedules]
    rows = contributions(topology.size, sum(counts), dtype)
    total = promised_sum(topology.pods, rows)
    inputs, wanted = list(rows), [total] * topology.size
    if schedules[0].collective is Collective.REDUCE_SCATTER:
        wanted = total.split(counts)
    elif schedules[0].collective is Collective.ALL_GATHER:
        inputs = [block.clone() for block in total.split(counts)]
    outputs = [torch.full_like(each, torch.nan) for each in wanted]
    run_on_threads(topology, schedules, inputs, outputs, counts, timeout=20)
    return torch.cat(outputs), torch.cat(wanted)


def assert_runs_right(topology, schedules, rng):
    # One round; just enough to reuse staging; and many, with uneven and empty blocks.
    reuse = CHUNK * (schedules[0].depth + 1)
    uneven = [rng.choice([0, 1, 9, 50, 61]) for _ in range(topology.size)]
    for counts in ([3] * topology.size, [reuse] * topology.size, uneven):
        dtype = rng.choice([torch.float32, torch.bfloat16])
        assert torch.equal(*run(topology, schedules, counts, dtype)), (topology, counts, schedules)


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.__name__)
def test_accepted_mutants_give_right_results(mutation):
    def is_accepted(mutant):
        try:
            verify(*mutant)
        except ScheduleFault:
            return False
        return True

    rng = random.Random(0)
    accepted = list(itertools.islice(filter(is_accepted, mutants(mutation, 1, 1200)), 100))
    for topology, schedules in accepted:
        assert_runs_right(topology, schedules, rng)
    # A shipped schedule has hardly a step to spare.
    assert len(accepted) < 12 if mutation is drop else len(accepted) >= 50


@pytest.mark.parametrize(
    "topology", [*every_layout(3), Topology.even(2, 3, 2), uneven_layout(5, 13)], ids=str
)
def test_every_shipped_form_gives_the_promised_bits(topology):
    rng = random.Random(0)
    for recipe in every_recipe(topology):
        assert_runs_right(topology, build(topology, recipe), rng)


def test_the_ring_that_the_verifier_rejects_gives_nearly_the_sum_but_other_bits(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "ring", ring)
    topology = Topology.even(1, 4, 1)
    schedules = build(topology, Recipe(Collective.REDUCE_SCATTER, ("ring",) * 3))
    output, wanted = run(topology, schedules, [50] * 4, torch.float32)
    torch.testing.assert_close(output, wanted, rtol=1e-5, atol=1e-4)
    assert not torch.equal(output, wanted)
