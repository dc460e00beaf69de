import json
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import torch_ext
from torch_ext._compat.version import TORCH
from torch_ext._extension import build_info


class EveryOp(torch.nn.Module):
    def forward(self, x, lengths):
        offsets = torch_ext.lengths_to_offsets(lengths)
        return (
            torch_ext.cumsum(x, 1, exclusive=True, offsets=offsets, dtype=torch.float64),
            torch_ext.cumprod(x, 0, reverse=True),
            torch_ext.logcumsumexp(x, -1),
            *torch_ext.cummax(x, 1, offsets=offsets),
            *torch_ext.cummin(x, 0),
            torch_ext.linear_scan(0.9, x, 1, offsets=offsets),
            *torch_ext.cumsum(
                x, 0, reset=x > 1, initial=0.5, return_final=True, dtype=torch.float64
            ),
            *torch_ext.linear_scan(
                x, x, 1, offsets=offsets, return_final=True, dtype=torch.float64
            ),
            torch_ext.gcd(12, lengths),
            torch_ext.lcm(lengths, offsets[1:], dtype=torch.int64),
        )


def inputs(rows, *lengths):
    return torch.randn(rows, sum(lengths)), torch.tensor(lengths, dtype=torch.int32)


@pytest.fixture(scope="module")
def program():
    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    return torch.export.export(EveryOp(), inputs(3, 2, 0, 5), dynamic_shapes=sizes)


def test_a_saved_program_runs_at_other_sizes(program, tmp_path):
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    other = inputs(5, 4, 30, 0, 1, 8)
    for form in (loaded, loaded.run_decompositions()):
        assert form.graph_module.code.count("torch.ops.torch_ext.") == 11
        assert_close(form.module()(*other), EveryOp()(*other), rtol=0, atol=0)


@pytest.mark.skipif("comm" not in build_info.families, reason="it holds reduce_ranks too")
def test_a_program_exported_with_release_0_2_0_gives_its_results():
    stored = {"results.json": ""}
    program = torch.export.load(
        Path(__file__).with_name("released") / "0_2_0.pt2", extra_files=stored
    )
    expected = [
        torch.tensor(values, dtype=getattr(torch, dtype.removeprefix("torch.")))
        for dtype, values in json.loads(stored["results.json"])
    ]
    for form in (program, program.run_decompositions()):
        assert_close(list(form.module()(*program.example_inputs[0])), expected)


@pytest.mark.slow
def test_an_aot_inductor_package_runs_at_other_sizes(program, tmp_path):
    path = torch._inductor.aoti_compile_and_package(
        program,
        package_path=str(tmp_path / "model.pt2"),
        inductor_configs={"aot_inductor.compile_wrapper_opt_level": "O0"},
    )
    other = inputs(5, 4, 30, 0, 1, 8)
    results = torch._inductor.aoti_load_package(path)(*other)
    assert_close(tuple(results), EveryOp()(*other), rtol=0, atol=0)
    if TORCH >= (2, 13):
        with pytest.raises(RuntimeError, match="lengths must not be negative"):
            torch._inductor.aoti_load_package(path)(other[0], -other[1])
