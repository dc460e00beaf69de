import itertools
import random

import pytest
from layouts import every_layout, every_recipe, uneven_layout

from torch_ext.distributed.algorithms import ALGORITHMS
from torch_ext.distributed.planner import Recipe, build
from torch_ext.distributed.schedule import STAGING_BYTES, Collective, Send
from torch_ext.distributed.simulator.traffic import Message, lower_bound, traffic
from torch_ext.distributed.topology import Level, Topology
from torch_ext.distributed.verifier import ScheduleFault, verify


def prove(topology, recipes):
    for recipe in recipes:
        try:
            verify(topology, build(topology, recipe))
        except ScheduleFault as fault:
            pytest.fail(f"{recipe} on {topology}: {fault}")


@pytest.mark.parametrize("ranks", range(1, 6))
def test_every_form_is_proved_on_every_small_layout(ranks):
    for topology in every_layout(ranks):
        prove(topology, every_recipe(topology))


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("ranks", [6, 7, 8])
def test_every_algorithm_is_proved_on_every_layout_up_to_eight_ranks(name, ranks):
    # An all-reduce runs the phases both forwards and backwards. The other forms are sampled.
    rng = random.Random(ranks)
    for topology in every_layout(ranks):
        prove(topology, [Recipe(Collective.ALL_REDUCE, (name,) * 3)])
        if rng.random() < 0.15:
            prove(topology, [rng.choice(list(every_recipe(topology, (name,) * 3)))])


@pytest.mark.parametrize(
    "shape", [(1, 1, 13), (1, 4, 16), (1, 11, 1), (3, 3, 3), (2, 5, 4), (7, 1, 2)]
)
def test_even_layouts_are_proved(shape):
    topology = Topology.even(*shape)
    prove(topology, every_recipe(topology))


@pytest.mark.parametrize("ranks", [9, 12, 17, 23, 31, 40, 52, 64])
def test_uneven_interleaved_layouts_are_proved_with_any_mix_of_algorithms(ranks):
    topology, rng = uneven_layout(ranks, ranks), random.Random(ranks)
    for names in itertools.product(ALGORITHMS, repeat=len(Level)):
        prove(topology, [rng.choice(list(every_recipe(topology, names)))])


LAYOUTS = [
    Topology.even(1, 2, 2),
    Topology.even(2, 3, 4),
    *(uneven_layout(s, 14) for s in range(4)),
]


@pytest.mark.parametrize("topology", LAYOUTS, ids=str)
def test_float32_moves_the_fewest_bytes_on_every_level(topology):
    message = Message(count=10, element_bytes=4, partial_bytes=4)
    for recipe in every_recipe(topology):
        if not recipe.replicated:
            moved = traffic(topology, build(topology, recipe), message)
            assert moved == lower_bound(topology, recipe.collective, message), recipe


def test_the_lower_bound_of_two_hosts():
    # Of 4 blocks of 10 bfloat16, each host sends the other's 2 as float32 partial sums.
    topology, message = Topology.even(1, 2, 2), Message(10, 2, 4)
    assert lower_bound(topology, Collective.REDUCE_SCATTER, message) == [160, 160, 0]
    assert lower_bound(topology, Collective.ALL_GATHER, message) == [160, 80, 0]
    assert lower_bound(topology, Collective.ALL_REDUCE, message) == [320, 240, 0]


@pytest.mark.parametrize(("name", "messages"), [("direct", 15), ("halving", 4)])
def test_messages_per_rank_across_sixteen_hosts(name, messages):
    for schedule in build(Topology.even(1, 16, 2), Recipe(Collective.REDUCE_SCATTER, (name,) * 3)):
        assert sum(isinstance(step, Send) for step in schedule.steps) == messages


def test_a_large_host_spreads_its_traffic_over_its_ranks():
    topology = Topology.from_labels([(0, max(rank, 3)) for rank in range(12)])
    schedules = build(topology, Recipe(Collective.REDUCE_SCATTER, ("direct",) * 3))
    sends = [[step for step in s.steps if isinstance(step, Send)] for s in schedules[:4]]
    assert [sum(len(send.blocks) for send in each) for each in sends] == [2, 2, 2, 2]


@pytest.mark.parametrize("topology", LAYOUTS, ids=str)
def test_staging_memory_is_bounded_at_any_size(topology):
    for recipe in every_recipe(topology):
        schedule = build(topology, recipe)[0]
        chunk = schedule.chunk_length(1 << 40, 2, 4)
        slots = 2 * schedule.stage_slots + 4 * schedule.partial_slots
        assert schedule.depth * chunk * slots <= STAGING_BYTES
