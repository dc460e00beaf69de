"""What importing the package changes in torch, and that it breaks nothing there."""

import logging
import subprocess
import sys

import pytest

from torch_ext.graph.after_import import after_import

LIGHT_IMPORT = """
import sys, torch
before = torch._C._dispatch_dump("aten::cumsum")
import torch_ext
heavy = {"torch._dynamo", "torch._inductor", "torch.distributed.tensor", "onnx", "sympy"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
assert torch._C._dispatch_dump("aten::cumsum") == before
"""
MAKE_A_DTENSOR = """
import os, pytest, torch, torch.distributed as dist, torch.distributed.fsdp
from torch.distributed.tensor import DTensor
import torch_ext
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
x = DTensor.from_local(torch.ones(3), dist.init_device_mesh("cpu", (1,)))
"""
HAS_RULES = """
assert torch_ext.cumsum(x, 0).to_local().tolist() == [1, 2, 3]
torch_ext.override()  # The process must still exit cleanly.
assert x.cumsum(0).to_local().tolist() == [1, 2, 3]
assert "torch_ext" in torch._inductor.config.unsafe_marked_cacheable_functions
"""
# A None in sys.modules makes an import fail, as a private name that has gone would.
SAYS_SO_WHEN_USED = """
import sys
sys.modules["torch_ext._compat.implicit_replication"] = None
sys.modules["torch_ext._compat.inductor"] = None
assert x.cumsum(0).to_local().tolist() == [1, 2, 3]
with pytest.raises(NotImplementedError, match="cumsum: torch_ext's dtensor rule does not load"):
    torch_ext.cumsum(x, 0)
with pytest.raises(ImportError, match="compile backend needs torch"):
    torch.compile(lambda x: x, backend="torch_ext")
"""


@pytest.mark.parametrize(
    "program",
    [
        LIGHT_IMPORT + MAKE_A_DTENSOR + "import torch._dynamo" + HAS_RULES,
        "import torch._dynamo" + MAKE_A_DTENSOR + HAS_RULES,
        "import torch_ext" + MAKE_A_DTENSOR + SAYS_SO_WHEN_USED,
    ],
    ids=["torch_ext first", "torch's parts first", "a private name has gone"],
)
def test_in_a_fresh_process(program):
    subprocess.run([sys.executable, "-c", program + "dist.destroy_process_group()"], check=True)


def test_a_step_that_fails_does_not_break_the_import(tmp_path, monkeypatch, caplog):
    (tmp_path / "watched.py").write_text("loaded = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    steps = []
    after_import("watched", lambda: steps.append(sys.modules["watched"].loaded))
    after_import("watched", lambda: sys.gone)
    with caplog.at_level(logging.WARNING, "torch_ext"):
        import watched  # noqa: F401
    del sys.modules["watched"]
    assert steps == [True]
    assert "has no attribute 'gone'" in caplog.text
