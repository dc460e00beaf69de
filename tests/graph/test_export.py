import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import torch_ext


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
        assert form.graph_module.code.count("torch.ops.torch_ext.") == 9
        assert_close(form.module()(*other), EveryOp()(*other), rtol=0, atol=0)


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
