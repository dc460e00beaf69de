import json

import pytest

from torch_ext.distributed.rank_table import MAX_TABLE_BYTES, read_topology
from torch_ext.distributed.topology import Topology, TopologyError

TWO_PODS = (((0, 3), (2,)), ((1,),))


def server(name, *ranks):
    devices = [
        {"device_id": str(index), "device_ip": "192.0.2.1", "rank_id": str(rank)}
        for index, rank in enumerate(ranks)
    ]
    return {"server_id": name, "host_nic_ip": "reserve", "device": devices}


def pod(name, *servers):
    return {"super_pod_id": name, "server_list": [{"server_id": server} for server in servers]}


def table(**changes):
    content = {
        "status": "completed",
        "version": "1.2",
        "server_list": [server("c", 1), server("b", 2), server("a", 3, 0)],
        "super_pod_list": [pod("0", "c"), pod("1", "b", "a")],
    } | changes
    return {key: value for key, value in content.items() if value is not None}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "ranks.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_topology(str(path))

    return read


def test_version_1_0_is_one_pod(read):
    content = table(version="1.0", server_count="3", super_pod_list=None)
    assert read(content).pods == (((0, 3), (1,), (2,)),)


def test_version_1_2_has_pods(read):
    assert read(table()).pods == read(table(server_count="3")).pods == TWO_PODS


@pytest.mark.parametrize("pods", [None, []])
def test_version_1_2_without_pods_is_one_pod(read, pods):
    assert len(read(table(super_pod_list=pods)).pods) == 1


@pytest.mark.parametrize("version", [1, 1.0, 1.2])
def test_numbers_may_be_numbers(read, version):
    servers = [{"server_id": 7, "device": [{"rank_id": 1}, {"rank_id": 0.0}]}]
    pods = [pod(0, "7")] if version == 1.2 else None
    content = table(version=version, server_count=1, server_list=servers, super_pod_list=pods)
    assert read(content) == Topology.even(1, 1, 2)


@pytest.mark.parametrize("status", ["COMPLETED", "Completed", " completed "])
def test_the_status_may_be_in_any_case(read, status):
    assert read(table(status=status)).pods == TWO_PODS


def group(*ranks, **more):
    instances = [
        {"rank_id": str(rank), "server_id": name, "devices": [{"device_id": "0"}]}
        for name, rank in ranks
    ]
    return {"instance_list": instances, **more}


def old_table(*groups, **more):
    return {"status": "completed", "group_list": list(groups), **more}


def test_a_table_without_a_version_has_a_rank_for_each_instance(read):
    assert read(old_table(group(("a", 0)))) == Topology.even(1, 1, 1)
    groups = group(("b", 2), ("a", 3), instance_count="2"), group(("a", 0), ("c", 1))
    hosts = ((0, 3), (1,), (2,))
    assert read(old_table(*groups, group_count=2)).pods == (hosts,)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("sort_keys", [False, True])
def test_how_the_file_was_saved_does_not_matter(read, encoding, newline, sort_keys):
    text = json.dumps(table(note="机房"), indent="\t", sort_keys=sort_keys, ensure_ascii=False)
    assert read(text.replace("\n", newline).encode(encoding)).pods == TWO_PODS


def one_pod(*servers):
    return table(server_list=list(servers), super_pod_list=None)


FAULTS = {
    'status is "initializing"; expected "completed"': table(status="initializing"),
    'the top level has no "status"': table(status=None),
    'version is "2.0"; expected "1.0" or "1.2"': table(version="2.0"),
    "server_count is 2, but server_list has 3": table(server_count="2"),
    'the top level has no "server_count"': table(version="1.0", super_pod_list=None),
    'super_pod_list needs "version": "1.2"': table(version="1.0", server_count=3),
    "server_list[1].device[0] repeats rank 1 of server_list[0].device[1]": one_pod(
        server("a", 0, 1), server("b", 1)
    ),
    "server_list[0].device[1] has rank 3, but rank 1 is missing": one_pod(
        server("a", 0, 3), server("b", 2)
    ),
    'server_list[0].device[0].rank_id is "-1"; expected a whole number': one_pod(server("a", -1)),
    'server_list[0].device[0].rank_id is "0.5"; expected a whole number': one_pod(server("a", 0.5)),
    "server_list[0].device[0].rank_id is false; expected a string or a number": one_pod(
        {"server_id": "a", "device": [{"rank_id": False}]}
    ),
    'server_list[0].device[0] has no "rank_id"': one_pod({"server_id": "a", "device": [{}]}),
    'server_list[1] repeats server_id "a" of server_list[0]': one_pod(
        server("a", 0), server("a", 1)
    ),
    "server_list[1].device is empty": one_pod(server("a", 0), server("b")),
    "server_list is an object; expected a list": table(server_list=server("a", 0)),
    "a topology needs at least one rank": one_pod(),
    "a topology may have at most 4096 ranks, not 4097": one_pod(server("a", *range(4097))),
    'server_list[1] (server "b") is in no pod': table(super_pod_list=[pod("0", "a", "c")]),
    'super_pod_list[0].server_list[3] names server "d", which is not in server_list': table(
        super_pod_list=[pod("0", "a", "b", "c", "d")]
    ),
    'super_pod_list[1].server_list[0] names server "a", which is in super_pod_list[0]': table(
        super_pod_list=[pod("0", "a", "b"), pod("1", "a", "c")]
    ),
    'super_pod_list[1] repeats super_pod_id "0" of super_pod_list[0]': table(
        super_pod_list=[pod("0", "a", "b"), pod("0", "c")]
    ),
    "group_count is 2, but group_list has 1": old_table(group(("a", 0)), group_count="2"),
    "group_list[0].instance_count is 8, but instance_list has 1": old_table(
        group(("a", 0), instance_count=8)
    ),
    "group_list[1].instance_list[0] repeats rank 0 of group_list[0].instance_list[0]": old_table(
        group(("a", 0)), group(("b", 0))
    ),
    'group_list[0].instance_list[0] has no "rank_id"': old_table(
        {"instance_list": [{"server_id": "a"}]}
    ),
    "the top level is a list; expected an object": [],
    "not valid JSON: Expecting value: line 1 column 1": b"",
    "not valid JSON: Expecting value: line 2 column 11": b'{\n"status": ',
    "not valid JSON: an object has the key 'device' twice": b'{"device": [], "device": []}',
    "not valid JSON: 'utf-8' codec can't decode": '{"note": "é"}'.encode("latin-1"),
    "not valid JSON: maximum recursion depth": b"[" * 1_000_000,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_names_the_file_and_the_entry(read, message):
    with pytest.raises(TopologyError) as caught:
        read(FAULTS[message])
    assert f"ranks.json: {message}" in str(caught.value)


def test_a_huge_file_is_refused(read):
    with pytest.raises(TopologyError, match="larger than 32 MiB"):
        read(b" " * (MAX_TABLE_BYTES + 1))


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(TopologyError, match="cannot be read: Is a directory"):
        read_topology(str(tmp_path))
