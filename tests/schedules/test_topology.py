import pytest

from torch_ext.distributed.rank_table import read_topology
from torch_ext.distributed.topology import Level, Topology, TopologyError


def test_a_shape_nests_consecutive_ranks():
    assert read_topology("2x2x2").pods == (((0, 1), (2, 3)), ((4, 5), (6, 7)))


@pytest.mark.parametrize("text", ["1x4x16", " 1x4x16\n", "1X4X16", "1 x 4 x 16", "01x04x16"])
def test_a_shape_may_be_typed_loosely(text):
    assert str(read_topology(text)) == "1x4x16"


@pytest.mark.parametrize("text", ["", "4x16", "1x4x16x2", "1x-4x16", "1x4x1.5", "missing.json"])
def test_anything_else_must_be_a_file(text):
    with pytest.raises(TopologyError, match="neither PODSxHOSTSxRANKS.*nor the path"):
        read_topology(text)


def test_an_empty_shape_is_refused():
    with pytest.raises(TopologyError, match="at least one rank"):
        read_topology("1x0x16")


@pytest.mark.parametrize("text", ["1x1x4097", "1000000x1000000x1000000"])
def test_too_many_ranks_are_refused_before_they_are_listed(text):
    with pytest.raises(TopologyError, match="at most 4096 ranks"):
        read_topology(text)


def test_the_largest_topology_is_accepted():
    assert read_topology("16x16x16").size == 4096


def test_hosts_and_pods_are_ordered_by_their_lowest_rank():
    labels = [("z", "b"), ("y", "c"), ("z", "a"), ("z", "b"), ("y", "c")]
    topology = Topology.from_labels(labels)
    assert topology.pods == (((0, 3), (2,)), ((1, 4),))
    assert str(topology) == "[0,3 | 2] [1,4]"
    assert [topology.level_between(0, peer) for peer in (3, 2, 1)] == list(Level)
    assert topology.host_of(4) == (1, 4)


def test_a_host_label_is_local_to_its_pod():
    assert Topology.from_labels([(0, "a"), (1, "a")]) == Topology.even(2, 1, 1)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([4, 5, 6, 7], "1x1x4"),
        ([1, 5], "1x2x1"),
        ([3, 11], "2x1x1"),
        ([9, 0, 8, 4], "[0,2] [1 | 3]"),
    ],
)
def test_a_subgroup_has_its_own_topology(ranks, expected):
    assert str(Topology.even(2, 2, 4).subgroup(ranks)) == expected


def test_a_subgroup_cannot_reach_past_the_topology():
    with pytest.raises(TopologyError, match="rank 4 is not in a topology of 4 ranks"):
        Topology.even(1, 2, 2).subgroup([0, 4])
