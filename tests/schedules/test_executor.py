"""Whatever the verifier accepts must give right results in the backend's own executor."""

import itertools
import json
import os
import random
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from expected import contributions, promised_sum
from layouts import ALL_TO_ALL, every_layout, every_recipe, rank_table, uneven_layout
from mutants import MUTATIONS, drop, mutants
from ring import ring

from torch_ext._compat.collectives import all_gather_single, reduce_scatter_single
from torch_ext._extension import build_info
from torch_ext.distributed import planner
from torch_ext.distributed.algorithms import ALGORITHMS
from torch_ext.distributed.launch import run_ranks
from torch_ext.distributed.planner import Recipe, build
from torch_ext.distributed.runtime.shared_tensors import empty
from torch_ext.distributed.schedule import Choice, Collective
from torch_ext.distributed.topology import Topology
from torch_ext.distributed.verifier import ScheduleFault, verify

pytestmark = pytest.mark.skipif("comm" not in build_info.families, reason="built without comm")

CHUNK = 4


@pytest.fixture
def run_cases(tmp_path):
    def run_cases(cases, check):
        """For each (topology, schedules), calls `check` on every rank of a group that runs them."""
        for index, (topology, _) in enumerate(cases):
            (tmp_path / f"{index}.json").write_text(json.dumps(rank_table(topology.pods)))

        def main():
            rank = int(os.environ["RANK"])
            for index, (topology, schedules) in enumerate(cases):
                if rank < topology.size:
                    os.environ["TORCH_EXT_TOPOLOGY"] = str(tmp_path / f"{index}.json")
                    store = dist.FileStore(str(tmp_path / f"{index}.store"), topology.size)
                    join_with(schedules[rank], store, rank, topology.size)
                    check(topology, schedules[rank], random.Random(index))
                    dist.destroy_process_group()

        run_ranks(max(topology.size for topology, _ in cases), main, backend=None, timeout=400)

    return run_cases


def join_with(schedule, store, rank, size):
    def plan(*arguments, usual=planner.plan):
        choice = Choice(0, replace(schedule, chunk_bytes=4 * CHUNK))
        return usual(*arguments) | {(schedule.collective, schedule.shared): [choice]}

    with mock.patch.object(planner, "plan", plan):
        dist.init_process_group("torch_ext", None, timedelta(seconds=200), size, rank, store)


def run(topology, schedule, counts, dtype):
    """Returns this rank's output, and what it should be."""
    rank, collective = dist.get_rank(), schedule.collective
    rows = contributions(topology.size, sum(counts), dtype)
    source, wanted = rows[rank], promised_sum(topology.pods, rows)
    if collective is Collective.ALL_GATHER:
        source = wanted.split(counts)[rank]
    elif collective is Collective.REDUCE_SCATTER:
        wanted = wanted.split(counts)[rank]
    elif collective is Collective.ALL_TO_ALL:
        # Each rank cuts its input in its own way.
        cuts = [counts[sender:] + counts[:sender] for sender in range(topology.size)]
        arriving = [row.split(cut)[rank] for row, cut in zip(rows, cuts, strict=True)]
        wanted = torch.cat(arriving)
    source = (empty if schedule.shared else torch.empty)(len(source), dtype=dtype).copy_(source)
    output = torch.full_like(wanted, torch.nan)

    if collective is Collective.ALL_REDUCE:
        dist.all_reduce(output := source)
    elif collective is Collective.ALL_TO_ALL:
        dist.all_to_all_single(output, source, list(map(len, arriving)), cuts[rank])
    elif len(set(counts)) == 1:
        single = reduce_scatter_single if collective.reduces else all_gather_single
        single(output, source)
    elif collective.reduces:
        dist.reduce_scatter(output, list(source.split(counts)))
    else:
        dist.all_gather(list(output.split(counts)), source)
    return output, wanted


def assert_runs_right(topology, schedule, rng):
    # One round; just enough to reuse staging; and many, with uneven and empty blocks.
    reuse = CHUNK * (schedule.depth + 1)
    uneven = [rng.choice([0, 1, 9, 50, 61]) for _ in range(topology.size)]
    for counts in ([3] * topology.size, [reuse] * topology.size, uneven):
        dtype = rng.choice([torch.float32, torch.bfloat16])
        assert torch.equal(*run(topology, schedule, counts, dtype)), (topology, counts, schedule)


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.__name__)
def test_accepted_mutants_give_right_results(run_cases, mutation):
    def is_accepted(mutant):
        try:
            verify(*mutant)
        except ScheduleFault:
            return False
        return True

    accepted = list(itertools.islice(filter(is_accepted, mutants(mutation, 1, 1200)), 40))
    # A shipped schedule has hardly a step to spare.
    assert 0 < len(accepted) < 12 if mutation is drop else len(accepted) == 40
    run_cases(accepted, assert_runs_right)


def test_every_shipped_form_gives_the_promised_bits(run_cases):
    # With at most two members on a level the algorithms coincide, so many forms are the same.
    cases = {
        (topology, tuple(replace(each, algorithm="") for each in build(topology, recipe))): None
        for topology in (*every_layout(3), uneven_layout(5, 7))
        for recipe in (*every_recipe(topology), ALL_TO_ALL)
    }
    run_cases(list(cases), assert_runs_right)


def test_the_rejected_ring_gives_nearly_the_sum_but_other_bits(run_cases, monkeypatch):
    def check(topology, schedule, rng):
        output, wanted = run(topology, schedule, [50] * 4, torch.float32)
        torch.testing.assert_close(output, wanted, rtol=1e-5, atol=1e-4)
        assert not torch.equal(output, wanted)

    monkeypatch.setitem(ALGORITHMS, "ring", ring)
    topology = Topology.even(1, 4, 1)
    schedules = build(topology, Recipe(Collective.REDUCE_SCATTER, ("ring",) * 3))
    run_cases([(topology, schedules)], check)
