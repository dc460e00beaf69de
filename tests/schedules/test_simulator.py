import itertools
import json
from dataclasses import replace

import pytest
from ring import ring

from torch_ext.distributed.algorithms import ALGORITHMS
from torch_ext.distributed.planner import Recipe, build
from torch_ext.distributed.planner.cost import Link, Machine
from torch_ext.distributed.schedule import Collective
from torch_ext.distributed.simulator import timing
from torch_ext.distributed.simulator.command import main
from torch_ext.distributed.simulator.traffic import Message
from torch_ext.distributed.topology import Topology
from torch_ext.distributed.verifier import verify

FREE = Link(latency=0, bandwidth=float("inf"), overhead=0)


def seconds(shape, count, machine, name="direct", collective=Collective.REDUCE_SCATTER, **changes):
    topology = Topology.even(*shape)
    schedules = [replace(s, **changes) for s in build(topology, Recipe(collective, (name,) * 3))]
    programs = verify(topology, schedules)
    return timing.predict(topology, programs, Message(count, 4, 4), machine).seconds


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("count", [1000, 100_000, 10**9])
def test_with_only_bandwidth_the_time_is_the_bytes_through_one_port(name, count):
    machine = Machine(FREE, replace(FREE, bandwidth=1e8), FREE, call=0)
    sent = 4 * count * 8 * 3 / 4
    assert seconds((1, 4, 2), count, machine, name) == pytest.approx(sent / 1e8, rel=0.01)


@pytest.mark.parametrize(("name", "phases"), [("direct", 1), ("halving", 3)])
def test_with_only_latency_the_time_counts_the_header_and_the_phases(name, phases):
    machine = Machine(FREE, replace(FREE, latency=1), FREE, call=0)
    # Each of the header's 3 messages waits for word of its Receive, and so does the first phase.
    assert seconds((1, 8, 1), 1, machine, name) == 2 * 3 + 1 + phases


def test_the_pipeline_hides_the_work_within_hosts():
    slow_port, slow_memory = replace(FREE, bandwidth=1e8), replace(FREE, bandwidth=1e9)
    port_alone = seconds((1, 2, 2), 10**7, Machine(FREE, slow_port, FREE))
    memory_alone = seconds((1, 2, 2), 10**7, Machine(slow_memory, FREE, FREE))
    assert memory_alone > 0.25 * port_alone
    assert seconds((1, 2, 2), 10**7, Machine(slow_memory, slow_port, FREE)) < 1.01 * port_alone


@pytest.mark.parametrize("collective", Collective)
def test_extrapolation_agrees_with_running_every_round(monkeypatch, collective):
    arguments = ((2, 3, 2), 100_000, Machine(), "halving", collective)
    extrapolated = seconds(*arguments, chunk_bytes=4096)
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 1000)
    assert extrapolated == pytest.approx(seconds(*arguments, chunk_bytes=4096), rel=0.03)


@pytest.fixture
def simulate(capsys):
    def simulate(arguments):
        status = main(arguments.split())
        return (status, *capsys.readouterr())

    return simulate


def test_the_report_has_each_algorithm_beside_the_lower_bound(simulate):
    status, out, _ = simulate("--topology 1x4x16 --count 100 --dtype int32 --op sum")
    rows = {line.split()[0]: line for line in out.splitlines() if line}
    assert status == 0
    # Each of the 64 blocks of 400 bytes leaves 3 of the 4 hosts.
    assert "75.0 KiB (1.00x)" in rows["direct"] and "75.0 KiB (1.00x)" in rows["halving"]
    assert "75.0 KiB" in rows["lower"]
    assert "Proved:" in rows


def test_a_rank_table_gives_the_report_of_its_shape(simulate, tmp_path):
    servers = [{"server_id": h, "device": [{"rank_id": 2 * h + r} for r in (0, 1)]} for h in (0, 1)]
    table = tmp_path / "table.json"
    table.write_text(json.dumps({"status": "completed", "version": "1.2", "server_list": servers}))
    assert simulate(f"--topology {table} --count 9") == simulate("--topology 1x2x2 --count 9")


@pytest.mark.parametrize(
    "arguments",
    [
        "--topology 1x1x1 --count 0",
        *(
            f"--topology 2x2x2 --count 7 --collective {c}"
            for c in ("all-to-all", "gather", "scatter")
        ),
        "--topology 2x2x2 --count 1000000000000 --collective all-reduce --dtype torch.bfloat16",
        "--topology 3x1x1 --count 5 --op AVG --algorithm halving --bandwidth 100 25 --latency 5",
    ],
)
def test_unusual_but_valid_input_is_proved(simulate, arguments):
    assert simulate(arguments)[0] == 0


def test_a_faulty_schedule_exits_with_1(simulate, monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "ring", ring)
    status, out, _ = simulate("--topology 1x4x1 --count 1 --algorithm ring")
    assert status == 1
    assert out.startswith("FAULTY: ring: rank ") and "wrong order" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--topology 4x16 --count 1", "neither PODSxHOSTSxRANKS"),
        ("--topology 64x64x64 --count 1", "at most 4096 ranks"),
        ("--topology 1x1x2", "required: --count"),
        ("--topology 1x1x2 --count -1", "--count must be from 0"),
        ("--topology 1x1x2 --count many", "invalid int value"),
        ("--topology 1x1x2 --count 1 --dtype int3", "invalid choice: 'int3'"),
        ("--topology 1x1x2 --count 1 --op bxor", "bxor is not defined for float32"),
        ("--topology 1x1x2 --count 1 --algorithm ring", "choose from direct, halving"),
        ("--topology 1x1x2 --count 1 --bandwidth nan", "--bandwidth takes one or two numbers"),
        ("--topology 1x1x2 --count 1 --trace /dev/null/trace.json", "Not a directory"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(simulate, arguments, cause):
    status, out, err = simulate(arguments)
    assert (status, out) == (2, "")
    assert cause in err


def test_the_timeline_has_a_track_for_each_rank_and_port(simulate, tmp_path):
    path = tmp_path / "trace.json"
    assert simulate(f"--topology 1x2x2 --count 100000 --trace {path}")[0] == 0
    events = json.loads(path.read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert sorted(tracks.values()) == ["port", "port", "rank 0", "rank 1", "rank 2", "rank 3"]
    for track in tracks:
        spans = [event for event in events if event["tid"] == track and event["ph"] == "X"]
        assert spans
        for before, after in itertools.pairwise(spans):
            assert before["ts"] + before["dur"] <= after["ts"] + 1e-6
