from dataclasses import replace

import pytest
from mutants import MUTATIONS, drop, mutants
from ring import ring

from torch_ext.distributed.algorithms import ALGORITHMS
from torch_ext.distributed.planner import Recipe, build
from torch_ext.distributed.schedule import (
    Buffer,
    Collective,
    Copy,
    Finish,
    Place,
    Receive,
    Reduce,
    Schedule,
    Send,
    Signal,
    Wait,
)
from torch_ext.distributed.topology import Topology
from torch_ext.distributed.verifier import ScheduleFault, verify

INPUT, OUTPUT = Place(Buffer.INPUT), Place(Buffer.OUTPUT)
ONE_HOST, TWO_HOSTS = Topology.even(1, 1, 2), Topology.even(1, 2, 1)


def stage(slot=0, rank=None):
    return Place(Buffer.STAGE, slot, rank)


def in_rank_order(rank, mine, theirs):
    return (mine, theirs) if rank == 0 else (theirs, mine)


def through_memory(rank):
    """A right reduce-scatter for ONE_HOST."""
    peer = 1 - rank
    return {
        "copy": Copy([peer], stage(), INPUT),
        "signal": Signal(0),
        "wait": Wait([peer], 0),
        "reduce": Reduce([rank], OUTPUT, in_rank_order(rank, INPUT, stage(0, peer))),
    }


def through_network(rank):
    """A right reduce-scatter for TWO_HOSTS."""
    peer = 1 - rank
    return {
        "receive": Receive(peer, 0, [rank], stage(1)),
        "copy": Copy([peer], stage(), INPUT),
        "send": Send(peer, 0, [peer], stage()),
        "finish": Finish(0),
        "reduce": Reduce([rank], OUTPUT, in_rank_order(rank, INPUT, stage(1))),
    }


def check(steps_of, order=None, *, ranks=(0,), fields=None, **changes):
    """Verifies `steps_of(rank)`, with the steps of `ranks` changed or put in another `order`."""
    schedules = []
    for rank in range(2):
        steps = steps_of(rank)
        names = list(steps)
        if rank in ranks:
            for name, change in changes.items():
                steps[name] = replace(steps[name], **change) if isinstance(change, dict) else change
            names = order.split() if order else names
        plain = Schedule(Collective.REDUCE_SCATTER, "test", tuple(map(steps.get, names)), 2, 1)
        schedules.append(replace(plain, **fields or {}))
    verify(TWO_HOSTS if steps_of is through_network else ONE_HOST, schedules)


def fault(*args, **kwargs):
    with pytest.raises(ScheduleFault) as caught:
        check(*args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize("steps_of", [through_memory, through_network])
def test_the_unchanged_schedules_are_accepted(steps_of):
    check(steps_of)


def test_a_deadlock_names_its_cycle():
    assert fault(through_memory, "copy wait signal reduce", ranks=(0, 1)) == (
        "rank 0, step 1 (Wait): deadlock: it waits for rank 1, step 2 (Signal), which comes after "
        "step 1 there, which waits for rank 0, step 2 (Signal), which comes after step 1 there"
    )


def test_a_send_blocks_until_its_receive_has_started():
    order = "copy send finish receive finish reduce"
    assert "(Finish): deadlock" in fault(through_network, order, ranks=(0, 1))


def test_a_deadlock_that_needs_a_second_round_is_found():
    # The Wait of round 0 needs a Signal that comes after the Wait of round 1, and that one needs a
    # Signal that comes after the first.
    def steps_of(rank):
        if rank == 0:
            return {**through_memory(0), "late": Signal(1, lag=1)}
        return {"early": Wait([0], 1, lag=1), **through_memory(1)}

    assert "(Wait): deadlock" in fault(steps_of)


def test_staging_with_one_copy_is_reused_too_early():
    assert fault(through_memory, fields={"depth": 1}) == (
        "rank 0, step 0 (Copy): race: in round r + 1 it reuses STAGE slot 0, "
        "which rank 1, step 3 (Reduce) of round r may still use"
    )


def test_waiting_for_the_readers_makes_one_copy_enough():
    def steps_of(rank):
        return {"free": Wait([1 - rank], 1, lag=1), **through_memory(rank), "done": Signal(1)}

    check(steps_of, fields={"depth": 1})


@pytest.mark.parametrize("lag", [1, 2, 3])
def test_a_pipeline_needs_more_copies_than_its_lag(lag):
    late = {"finish": {"lag": lag}, "reduce": {"lag": lag}, "ranks": (0, 1)}
    check(through_network, fields={"depth": lag + 1}, **late)
    assert "it reuses STAGE slot" in fault(through_network, fields={"depth": lag}, **late)


def test_an_order_that_only_a_later_round_provides_does_not_count():
    # The next round's Wait would put the Reduce after the Copy, but the last round has no next.
    changes = {"ranks": (0, 1), "reduce": {"lag": 1}, "fields": {"depth": 8}}
    check(through_memory, "copy signal wait reduce", **changes)
    assert "(Reduce): reads rank 1's STAGE slot 0, which may still be unwritten" in fault(
        through_memory, "signal copy wait reduce", **changes
    )


def test_an_all_reduce_in_place_must_wait_for_its_input_to_be_read():
    def steps_of(rank):
        sources = in_rank_order(rank, INPUT, Place(Buffer.INPUT, rank=1 - rank))
        return {"reduce": Reduce([0, 1], OUTPUT, sources)}

    message = fault(steps_of, fields={"collective": Collective.ALL_REDUCE, "shared": True})
    assert "INPUT block 0" in message and "if OUTPUT is in place" in message


PARTIAL = Place(Buffer.PARTIAL)
MEMORY_FAULTS = {
    "rank 1, step 2 (Wait): deadlock: rank 0 has no Signal": {"order": "copy wait reduce"},
    "rank 0, step 2 (Signal): is the second": {"order": "copy signal signal wait reduce"},
    "rank 0, step 2 (Reduce): reads rank 1's STAGE slot 0, which may still be unwritten": {
        "order": "copy signal reduce"
    },
    "rank 1, step 3 (Reduce): race: reads rank 0's STAGE slot 0 as rank 0, step 1 (Copy) writes": {
        "order": "signal copy wait reduce"
    },
    "rank 0: no step writes OUTPUT block 0": {"order": "copy signal wait"},
    "rank 0, step 0 (Copy): writes to INPUT": {"copy": {"target": INPUT, "source": stage()}},
    "rank 0, step 0 (Copy): writes to a buffer of rank 1": {"copy": {"target": stage(0, 1)}},
    "rank 0, step 0 (Copy): out of bounds: slots 2 to 2": {"copy": {"target": stage(2)}},
    "rank 0, step 0 (Copy): out of bounds: slots -1 to -1": {"copy": {"target": stage(-1)}},
    "rank 0, step 0 (Copy): out of bounds: blocks [1] of rank 0's OUTPUT": {
        "copy": {"target": OUTPUT}
    },
    "rank 0, step 0 (Copy): needs blocks from 0 to 1": {"copy": {"blocks": [2]}},
    "rank 0, step 0 (Copy): copies between PARTIAL and": {"copy": {"target": PARTIAL}},
    "rank 1, step 3 (Reduce): wrong offset: takes rank 0's STAGE slot 0 for block 1": {
        "copy": {"blocks": [0]}
    },
    "rank 0, step 3 (Reduce): the result for block 0 lacks the input of rank 1": {
        "reduce": {"sources": (INPUT,)}
    },
    "rank 0, step 3 (Reduce): the result for block 0 holds the input of rank 0 more than once": {
        "reduce": {"sources": (INPUT, stage(0, 1), INPUT)}
    },
    "rank 0, step 3 (Reduce): reads rank 1's INPUT, which is not shared": {
        "reduce": {"sources": (INPUT, Place(Buffer.INPUT, rank=1))}
    },
    "rank 0, step 3 (Copy): leaves rank 0's input, unreduced": {"reduce": Copy([0], OUTPUT, INPUT)},
    "rank 0, step 4 (Reduce): reads rank 0's INPUT block 0, which rank 0, step 3 (Reduce) over": {
        "order": "copy signal wait reduce reduce"
    },
    "rank 0, step 4 (Reduce): reduces block 0 again after it was rounded": {
        "order": "copy signal wait reduce again",
        "again": Reduce([0], OUTPUT, (OUTPUT,)),
    },
}
NETWORK_FAULTS = {
    "rank 1, step 2 (Send): rank 0 has no Receive": {"order": "copy send finish"},
    "rank 1, step 0 (Receive): rank 0 has no Send": {"order": "receive copy finish reduce"},
    "rank 0, step 0 (Receive): no Finish": {"order": "receive copy send reduce"},
    "rank 0, step 2 (Send): rank 0 is not a rank on another host": {"send": {"peer": 0}},
    "rank 0, step 2 (Send): the network reaches only": {"send": {"source": stage(0, 1)}},
    "rank 1, step 0 (Receive): has blocks [1] in STAGE, but rank 0, step 2 (Send) has blocks [0]": {
        "send": {"blocks": [0]}
    },
    "rank 0, step 3 (Reduce): race: reads rank 0's STAGE slot 1 as rank 0, step 0 (Receive)": {
        "order": "receive copy send reduce finish"
    },
    "rank 0, step 3 (Copy): race: writes rank 0's STAGE slot 0 as rank 0, step 2 (Send) uses it": {
        "order": "receive copy send copy finish reduce"
    },
    "rank 0, step 4 (Reduce): reads the memory of rank 1, which is not on this host": {
        "reduce": {"sources": (INPUT, stage(0, 1))}
    },
}


@pytest.mark.parametrize("message", MEMORY_FAULTS)
def test_a_fault_within_a_host_names_rank_step_and_cause(message):
    assert fault(through_memory, **MEMORY_FAULTS[message]).startswith(message)


@pytest.mark.parametrize("message", NETWORK_FAULTS)
def test_a_fault_between_hosts_names_rank_step_and_cause(message):
    assert fault(through_network, **NETWORK_FAULTS[message]).startswith(message)


def test_ranks_must_cut_their_chunks_alike():
    schedules = build(ONE_HOST, Recipe(Collective.ALL_GATHER, ("direct",) * 3))
    schedules[1] = replace(schedules[1], stage_slots=9)
    with pytest.raises(ScheduleFault, match="rank 1: has stage_slots=9, but rank 0 has 2"):
        verify(ONE_HOST, schedules)


@pytest.mark.parametrize("hosts", [3, 4, 8])
def test_a_ring_sums_rightly_in_the_wrong_order(monkeypatch, hosts):
    monkeypatch.setitem(ALGORITHMS, "ring", ring)
    topology = Topology.even(1, hosts, 2)
    schedules = build(topology, Recipe(Collective.REDUCE_SCATTER, ("direct", "ring", "direct")))
    with pytest.raises(ScheduleFault, match="holds every input once, but in the wrong order"):
        verify(topology, schedules)


def test_a_flat_tree_is_wrong_for_two_hosts_of_three():
    flat = build(Topology.even(1, 6, 1), Recipe(Collective.REDUCE_SCATTER, ("direct",) * 3))
    with pytest.raises(ScheduleFault, match="wrong order: it combines rank 2 with rank 3"):
        verify(Topology.even(2, 3, 1), flat)


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.__name__)
def test_mutants_get_a_verdict_that_names_a_real_step(mutation):
    rejected = 0
    for topology, schedules in mutants(mutation, seed=0, count=400):
        try:
            verify(topology, schedules)
        except ScheduleFault as fault:
            rejected += 1
            assert fault.step is None or 0 <= fault.step < len(schedules[fault.rank].steps)
    # Some changes are harmless. test_executor.py runs those.
    assert rejected >= (390 if mutation is drop else 150)
