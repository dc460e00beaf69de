"""The docs' Python examples run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from torch_ext._extension import build_info

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.skipif(len(build_info.families) < 4, reason="the docs describe a whole build")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    # Examples that start a process group are written for torchrun.
    launchers = {False: [], True: ["-m", "torch.distributed.run", "--standalone"]}
    launchers[True] += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    for number, example in enumerate(examples(page)):
        script = tmp_path / f"example_{number}.py"
        script.write_text(example)
        command = [sys.executable, *launchers["init_process_group" in example], script]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, example + result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
