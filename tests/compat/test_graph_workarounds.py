"""What _compat holds for torch_ext.graph and torch_ext.onnx is still right, and still needed."""

import pytest
import torch

from torch_ext._compat.schemas import OpOverload, named_arguments
from torch_ext._compat.tracing import is_plain, is_tracing, untraced, unwrapped
from torch_ext._compat.version import TORCH

recent = pytest.mark.skipif(TORCH < (2, 11), reason="the feature needs torch 2.11")


def test_schemas():
    cumsum = torch.ops.aten.cumsum.default
    assert isinstance(cumsum, OpOverload)
    assert named_arguments(cumsum, ["x"], {"dim": 1}) == {"self": "x", "dim": 1, "dtype": None}
    assert not hasattr(cumsum, "schema")  # A public name would replace ours.


def test_tracing():
    x, seen = torch.ones(2, 3), []
    torch.vmap(lambda row: seen.append(unwrapped(row)) or row)(x)
    assert seen[0] is x

    def backend(module, inputs):
        fake = next(iter(module.graph.nodes)).meta["example_value"]
        with fake.fake_mode, untraced():
            seen[:] = is_tracing(), is_plain(fake), type(torch.ones(1))
        return module

    torch.compile(lambda x: x + 1, backend=backend)(x)
    assert seen == [True, True, torch.Tensor]
    assert not is_tracing()


@recent
def test_implicit_replication():
    from torch.distributed.tensor.experimental import implicit_replication

    from torch_ext._compat.implicit_replication import replicates_implicitly

    with implicit_replication():
        assert replicates_implicitly()
    assert not replicates_implicitly()


def test_jagged():
    from torch_ext._compat.jagged import NestedTensor, jagged_like, ragged_dim

    x = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged)
    x = x.transpose(1, 2)
    y = jagged_like(x, x.values() * 2)
    assert (type(y), y.shape, ragged_dim(y), y._maybe_max_seqlen) == (NestedTensor, x.shape, 2, 3)
    assert not is_plain(y)


@recent
def test_the_onnx_exporter_still_marks_a_model_with_cumprod_as_opset_18():
    values = pytest.importorskip("onnxscript.values")

    def cumprod(x):
        return values.Opset("", 26).CumProd(x, 0)

    table = {torch.ops.aten.relu.default: cumprod}
    options = {"opset_version": 26, "custom_translation_table": table, "verbose": False}
    program = torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(1),), **options)
    assert program.model.opset_imports[""] == 18


@recent
def test_the_onnx_exporter_still_rounds_a_float():
    pytest.importorskip("onnxruntime")

    class Model(torch.nn.Module):
        def forward(self, x):
            return x * torch.scalar_tensor(0.9, dtype=torch.float64)

    x = torch.ones(1, dtype=torch.float64)
    assert torch.onnx.export(Model().eval(), (x,), verbose=False)(x)[0].item() != 0.9
