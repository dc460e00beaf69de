"""The demo, the scan examples and the benchmark command, run as users run them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from torch_ext._extension import build_info

ROOT = Path(__file__).parents[1]
needs_scans = pytest.mark.skipif("scan" not in build_info.families, reason="built without scans")


def run(*arguments, status=0):
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_the_demo_checks_and_times_every_family():
    output = run("-m", "torch_ext")
    for family, name in {"gcd": "lcm", "scan": "linear_scan", "comm": "reduce-scatter"}.items():
        assert bool(re.search(rf"{name}.* ok .*x ", output)) == (family in build_info.families)
    assert re.search(r"(\d+) of \1 results match", output)


def test_the_demo_refuses_an_unknown_command():
    assert "unrecognized arguments: simulat" in run("-m", "torch_ext", "simulat", status=2)


@needs_scans
@pytest.mark.parametrize("name", ["top_p_sampling", "packed_advantages", "position_ids"])
def test_an_example_agrees_with_the_usual_way_and_times_both(name):
    assert re.search(r"usual: \d+ us\nours: \d+ us", run(f"examples/{name}.py"))


@needs_scans
def test_the_benchmark_writes_json_and_a_chart(tmp_path):
    output = run("-m", "bench", "scans", "--quick", "--only", "cummin back", "--output", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert {result["group"] for result in results} == {"cummin backward"}
    assert f"| cummin backward | {len(results)} |" in output
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
