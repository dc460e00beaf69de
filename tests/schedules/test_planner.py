import json

import cpp_constants
import pytest
from layouts import every_recipe, uneven_layout

from torch_ext.distributed.planner import build, pick, plan, recipe_for
from torch_ext.distributed.planner.cost import Machine
from torch_ext.distributed.schedule import Collective
from torch_ext.distributed.simulator.timing import predict
from torch_ext.distributed.simulator.traffic import Message
from torch_ext.distributed.topology import Topology
from torch_ext.distributed.verifier import verify


def plan_every_rank(topology, algorithm=None):
    """As a group does it: each rank plans alone, and the ranks exchange one JSON value."""
    values = []

    def offer(value):
        values.append(json.loads(json.dumps(value)))
        return [value]

    for rank in range(topology.size):
        plan(topology, rank, offer, algorithm)
    return [plan(topology, rank, lambda _: values, algorithm) for rank in range(topology.size)]


@pytest.mark.parametrize("algorithm", [None, "halving"])
@pytest.mark.parametrize(
    "topology", [Topology.even(1, 1, 1), Topology.even(1, 1, 7), uneven_layout(3, 11)], ids=str
)
def test_ranks_that_plan_alone_get_the_schedules_that_are_proved(topology, algorithm):
    plans = plan_every_rank(topology, algorithm)
    for collective, shared in plans[0]:
        ranges = pick(topology, collective, algorithm, shared=shared)
        assert ranges[0][0] == 0
        for index, (size, recipe) in enumerate(ranges):
            choices = [each[collective, shared][index] for each in plans]
            assert {choice.from_bytes for choice in choices} == {size}
            schedules = [choice.schedule for choice in choices]
            assert schedules == build(topology, recipe)
            assert shared or not schedules[0].shared
            verify(topology, schedules)


def test_an_algorithm_can_be_forced_for_all_levels_or_for_each():
    topology = Topology.even(4, 4, 4)
    for text, names in [(" Halving", ["halving"] * 3), ("direct, halving,direct", None)]:
        forced = {recipe.algorithms for _, recipe in pick(topology, Collective.ALL_REDUCE, text)}
        assert forced == {tuple(names or ["direct", "halving", "direct"])}


@pytest.mark.parametrize("text", ["ring", "direct,halving", "direct,ring,direct"])
def test_an_unknown_algorithm_lists_the_known(text):
    with pytest.raises(ValueError, match="unknown algorithm .* choose from direct, halving"):
        pick(Topology.even(1, 1, 2), Collective.ALL_REDUCE, text)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_a_large_all_reduce_divides_the_work_and_reads_shared_tensors_in_place(ranks):
    _, recipe = pick(Topology.even(1, 1, ranks), Collective.ALL_REDUCE, shared=True)[-1]
    assert recipe.shared and not recipe.replicated


@pytest.mark.parametrize("count", [4, 4096, 100_000])
@pytest.mark.parametrize("shape", [(1, 1, 8), (1, 16, 1), (2, 4, 2)])
def test_the_models_pick_is_near_the_simulators_best(shape, count):
    topology, message = Topology.even(*shape), Message(count, 4, 4)

    def seconds(recipe):
        programs = verify(topology, build(topology, recipe))
        return predict(topology, programs, message, Machine()).seconds

    rivals = [r for r in every_recipe(topology) if r.collective is Collective.ALL_REDUCE]
    best = min(seconds(recipe) for recipe in rivals if not recipe.shared)
    picked = recipe_for(topology, Collective.ALL_REDUCE, 4 * count * topology.size)
    assert seconds(picked) <= 1.25 * best


def test_the_executor_has_the_constants_of_the_planner():
    current = cpp_constants.HEADER.read_text() == cpp_constants.header_text()
    assert current, "run tests/schedules/cpp_constants.py"
