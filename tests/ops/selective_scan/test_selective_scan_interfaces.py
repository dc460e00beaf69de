"""selective_scan under torch's transforms and tracers, and its errors."""

import io

import pytest
import torch
import torch.distributed as dist
from selective_scan_reference import assert_same_bits, gradients, operands, scan

import torch_ext

pytestmark = pytest.mark.once
OPS = torch.ops.torch_ext


def packed(**sizes):
    arguments = operands(**sizes)
    batch, length = arguments["x"].shape[:2]
    offsets = torch.tensor([0, 4, length])
    return arguments | {"offsets": offsets, "reset": torch.rand(batch, length) < 0.2}


def test_opcheck():
    arguments = [t.requires_grad_(t.is_floating_point()) for t in packed(per_state=True).values()]
    torch.library.opcheck(OPS.selective_scan.default, arguments[:5])
    torch.library.opcheck(OPS.selective_scan.final, arguments, {"return_final": True})
    plain = [tensor.detach() for tensor in arguments]
    torch.library.opcheck(OPS._selective_scan_backward.default, [*plain, plain[0]])


def test_meta_tensors():
    y, final = scan({name: tensor.to("meta") for name, tensor in packed().items()})
    assert (y.shape, final.shape, final.is_meta) == ((2, 9, 4, 3), (2, 2, 4, 3, 5), True)


def test_autocast_casts_nothing():
    arguments = operands()
    with torch.autocast("cpu"):
        result = scan(arguments)
    assert_same_bits(result, scan(arguments))


def test_a_lazily_negated_view():
    arguments = operands()
    x = torch.complex(arguments["x"], -arguments["x"]).conj().imag
    assert_same_bits(scan(arguments, x=x), scan(arguments))


@pytest.mark.parametrize("name", ["x", "dt", "A", "B", "C", "D", "initial", "offsets", "reset"])
def test_vmap_over_any_argument(name):
    arguments, samples = packed(), [packed()[name] for _ in range(3)]
    if name == "offsets":
        samples = [torch.tensor([0, cut, 9]) for cut in (0, 3, 8)]
    got = torch.vmap(lambda t: scan(arguments, **{name: t}), -1)(torch.stack(samples, -1))
    each = [scan(arguments, **{name: sample}) for sample in samples]
    assert_same_bits(got, tuple(map(torch.stack, zip(*each, strict=True))))


@pytest.mark.parametrize("name", ["x", "A"])
def test_vmap_over_no_samples(name):
    arguments = operands()
    none = arguments[name].expand(0, *arguments[name].shape)
    assert torch.vmap(lambda t: scan(arguments, **{name: t})[0])(none).shape == (0, 2, 9, 4, 3)


def test_per_sample_gradients():
    arguments, samples = packed(), torch.randn(3, 2, 9, 4, 3)
    gradient = torch.func.grad(lambda A, x: scan(arguments, A=A, x=x)[0].sum())
    got = torch.vmap(gradient, (None, 0))(arguments["A"], samples)
    each = [gradients(scan, arguments | {"x": x}, [1, None])["A"] for x in samples]
    assert_same_bits(got, torch.stack(each))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_one_compiled_graph_serves_every_batch_and_length(backend):
    torch.compiler.reset()
    compiled = torch.compile(scan, backend=backend, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, length in [(6, 9), (7, 40)]:
            arguments = packed(batch=batch, length=length)
            assert_same_bits(
                gradients(compiled, arguments, [1, 1]), gradients(scan, arguments, [1, 1])
            )


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="older compiled autograd takes no C++ nodes")
def test_compiled_autograd():
    arguments = packed()
    expected = gradients(scan, arguments, [1, 1])
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        assert_same_bits(gradients(scan, arguments, [1, 1]), expected)


class Layer(torch.nn.Module):
    def forward(self, x, dt, A, B, C):
        return torch_ext.selective_scan(x, dt, A, B, C, return_final=True)


def test_an_exported_program_loads_and_takes_any_length():
    time = {1: torch.export.Dim("length")}
    program = torch.export.export(
        Layer(), tuple(operands().values())[:5], dynamic_shapes=(time, time, None, time, time)
    )
    torch.export.save(program, saved := io.BytesIO())
    saved.seek(0)
    longer = tuple(operands(length=50).values())[:5]
    assert_same_bits(torch.export.load(saved).module()(*longer), Layer()(*longer))


X = "x has shape [2, 9, 4, 3]"
MISFITS = [
    ("x", (2, 9, 12), "x has shape [2, 9, 12] but must be [batch, length, heads, width]"),
    ("B", (2, 9, 5), "B has shape [2, 9, 5] but must be [batch, length, groups, state]"),
    (
        "dt",
        (2, 4, 9),
        f"dt has shape [2, 4, 9] but {X}, so dt must be [batch=2, length=9, heads=4]",
    ),
    ("B", (2, 8, 2, 5), f"B has shape [2, 8, 2, 5] but {X}"),
    ("C", (2, 9, 1, 5), "C has shape [2, 9, 1, 5] but B has shape [2, 9, 2, 5]"),
    ("A", (3,), f"A has shape [3] but {X}, so A must be [heads=4] or [heads=4, state=5]"),
    ("A", (4, 3), "A has shape [4, 3] but B has shape [2, 9, 2, 5]"),
    ("D", (4, 5), f"D has shape [4, 5] but {X}"),
    ("initial", (2, 4, 3, 6), "initial has shape [2, 4, 3, 6] but B has shape [2, 9, 2, 5]"),
    ("initial", (2, 3, 4, 3, 5), "initial has shape [2, 3, 4, 3, 5] but offsets has shape [3]"),
    ("reset", (2, 8), f"reset has shape [2, 8] but {X}"),
    ("offsets", (0,), "offsets is empty"),
]


@pytest.mark.parametrize(("name", "shape", "words"), MISFITS)
def test_shapes_that_do_not_fit_name_both_operands(name, shape, words):
    arguments = packed()
    with pytest.raises(RuntimeError) as error:
        scan(arguments, **{name: arguments[name].new_zeros(shape)})
    assert str(error.value).startswith(f"selective_scan: {words}")


@pytest.mark.parametrize(
    ("sizes", "changes", "kind", "words"),
    [
        ({"groups": 3}, {}, RuntimeError, "4 heads do not divide into 3 groups"),
        ({"groups": 0}, {}, RuntimeError, "4 heads do not divide into 0 groups"),
        ({"state": 257}, {}, RuntimeError, "the state size must be from 1 to 256"),
        ({"state": 0}, {}, RuntimeError, "the state size must be from 1 to 256"),
        ({}, {"A": torch.ones(4).long()}, TypeError, "A must be float16, .* not int64"),
        ({}, {"A": -1.0}, TypeError, "A must be a tensor, not float"),
        ({}, {"dt": None}, TypeError, "dt must be a tensor, not None"),
        ({}, {"reset": torch.ones(2, 9)}, TypeError, "reset must be bool, not float32"),
        ({}, {"offsets": torch.tensor([0, 8])}, RuntimeError, "offsets must run from 0 to 9"),
        ({}, {"offsets": torch.tensor([0, 5, 4, 9])}, RuntimeError, "offsets must not decrease"),
        ({}, {"D": torch.ones(4, device="meta")}, RuntimeError, "D is on meta but x is on cpu"),
    ],
)
def test_other_bad_arguments(sizes, changes, kind, words):
    with pytest.raises(kind, match=f"selective_scan: .*{words}"):
        scan(operands(**sizes), **changes)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="ONNX export needs torch 2.11")
def test_onnx_export_names_the_op():
    with pytest.raises(torch.onnx.OnnxExporterError, match="torch_ext.selective_scan"):
        torch.onnx.export(Layer().eval(), tuple(operands().values())[:5], dynamo=True)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="DTensor needs torch 2.11")
def test_dtensor_names_the_op(monkeypatch):
    from torch.distributed.tensor import DeviceMesh, DTensor

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = DeviceMesh("cpu", [0])
        with pytest.raises(NotImplementedError, match="torch_ext.selective_scan"):
            scan({name: DTensor.from_local(t, mesh) for name, t in operands().items()})
    finally:
        dist.destroy_process_group()
