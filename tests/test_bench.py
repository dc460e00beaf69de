"""The benchmark itself: it survives a failed case, and no seed makes one fail."""

import json
import sys

import pytest

from bench import __main__ as command
from bench import gcd, harness, scan_batches, scans, sweep
from torch_ext._extension import build_info

needs_ops = pytest.mark.skipif(
    not {"gcd", "scan"} <= set(build_info.families), reason="the sweep draws every op"
)


def test_a_failure_is_reported_and_the_run_goes_on(tmp_path, monkeypatch, capsys):
    def cases(group, settings, rng):
        for divisor in (1, 0, 2):
            with settings.case(f"by {divisor}"):
                yield harness.Result(group, f"by {divisor}", 1 / divisor, {"peer": 1})

    def broken(*arguments):
        raise OSError("no peer\nat all")

    groups = {"broken": broken, "division": cases}
    suites = {"first": broken, "second": lambda settings: harness.run_groups(settings, groups)}
    monkeypatch.setattr(command, "find_suites", lambda: suites)
    monkeypatch.setattr(sys, "argv", ["bench", "--seed=7", f"--output={tmp_path}"])
    with pytest.raises(SystemExit, match="With seed 7, these failed"):
        command.main()

    record = json.loads((tmp_path / "results.json").read_text())
    assert [result["case"] for result in record["results"]] == ["by 1", "by 2"]
    assert record["failures"] == [
        "the rest of the first suite: OSError: no peer",
        "the rest of broken: OSError: no peer",
        "by 0: ZeroDivisionError: division by zero",
    ]
    assert "| division | 2 |" in capsys.readouterr().out
    assert (tmp_path / "chart.png").exists()


def call_once(calls):
    for call in calls.values():
        call()
    return dict.fromkeys(calls, 1.0)


@needs_ops
@pytest.mark.parametrize("seed", range(40))
def test_the_sweep_passes_on_any_seed(seed, monkeypatch):
    for module in (harness, sweep):
        monkeypatch.setattr(module, "time_interleaved", call_once)
    settings = harness.Settings(seed, quick=True, tiny=True)
    assert len(list(sweep.run(settings))) > 40
    assert settings.failures == []


@needs_ops
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("suite", [gcd, scans, scan_batches], ids=lambda suite: suite.__name__)
def test_the_op_suites_pass_on_any_seed(suite, seed, monkeypatch):
    monkeypatch.setattr(harness, "time_interleaved", call_once)
    settings = harness.Settings(seed, quick=True, tiny=True)
    assert len(list(suite.run(settings))) > 20
    assert settings.failures == []
