"""The one schedule of all-to-all, gather and scatter. test_timings.py runs it on uneven blocks."""

import itertools
from dataclasses import replace

import pytest
from layouts import ALL_TO_ALL, every_layout, uneven_layout

from torch_ext.distributed.planner import build
from torch_ext.distributed.planner.cost import Link, Machine
from torch_ext.distributed.schedule import Buffer, Collective, Copy, Place, Receive, Reduce
from torch_ext.distributed.simulator.timing import predict
from torch_ext.distributed.simulator.traffic import Message, lower_bound, traffic
from torch_ext.distributed.topology import Topology
from torch_ext.distributed.verifier import ScheduleFault, verify

INPUT, OUTPUT = Place(Buffer.INPUT), Place(Buffer.OUTPUT)
ROOTS = [{}, {"sender": 1}, {"receiver": 1}]
NAMES = ["all_to_all", "scatter", "gather"]


def test_it_is_proved_on_every_small_layout_and_on_interleaved_ones():
    layouts = [topology for ranks in range(1, 7) for topology in every_layout(ranks)]
    for topology in [*layouts, *(uneven_layout(ranks, ranks) for ranks in (5, 9, 23, 64))]:
        assert len(verify(topology, build(topology, ALL_TO_ALL))) == topology.size


@pytest.mark.parametrize("root", ROOTS, ids=NAMES)
def test_each_block_crosses_only_the_link_between_its_ranks(root):
    topology, message = uneven_layout(5, 13), Message(10, 2, 4, **root)
    wanted = [0, 0, 0]
    for sender, receiver in itertools.permutations(range(13), 2):
        if root.items() <= {"sender": sender, "receiver": receiver}.items():
            wanted[topology.level_between(sender, receiver)] += 20
    assert traffic(topology, build(topology, ALL_TO_ALL), message) == wanted
    assert lower_bound(topology, Collective.ALL_TO_ALL, message) == wanted


@pytest.mark.parametrize(("root", "blocks"), list(zip(ROOTS, [12, 6, 6], strict=True)), ids=NAMES)
@pytest.mark.parametrize("count", [1000, 10**9])
def test_with_only_bandwidth_the_time_is_the_bytes_through_the_busiest_port(root, blocks, count):
    free = Link(latency=0, bandwidth=float("inf"), overhead=0)
    machine = Machine(free, replace(free, bandwidth=1e8), free, call=0)
    topology = Topology.even(1, 4, 2)
    programs = verify(topology, build(topology, ALL_TO_ALL))
    seconds = predict(topology, programs, Message(count, 4, 4, **root), machine).seconds
    # One round leaves some ports idle while two hosts serve the same one.
    assert 0.99 <= seconds / (blocks * 4 * count / 1e8) <= (1.25 if count == 1000 else 1.01)


@pytest.mark.parametrize(
    ("shape", "index", "step", "message"),
    [
        ((1, 1, 3), 1, Copy([2], OUTPUT, Place(Buffer.STAGE, 1, 2), 1), r"holds block \(2, 1\)"),
        ((1, 1, 3), 1, Copy([2], OUTPUT, INPUT, 1), r"takes rank 0's INPUT for block \(2, 0\)"),
        ((1, 1, 3), 3, Reduce([0], OUTPUT, (INPUT,)), "has nothing to reduce"),
        ((1, 3, 1), 1, Receive(1, 0, [2], Place(Buffer.STAGE, 2)), r"has blocks \[\(2, 0\)\]"),
    ],
)
def test_a_block_that_goes_astray_is_a_fault(shape, index, step, message):
    topology = Topology.even(*shape)
    first, *others = build(topology, ALL_TO_ALL)
    steps = (*first.steps[:index], step, *first.steps[index + 1 :])
    with pytest.raises(ScheduleFault, match=message):
        verify(topology, [replace(first, steps=steps), *others])
