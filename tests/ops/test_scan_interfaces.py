"""The ways into a scan other than a plain call."""

import pytest
import scan_reference as ref
import torch
from torch.testing import assert_close

import torch_ext
from torch_ext._compat.version import TORCH

pytestmark = pytest.mark.once

ops = torch.ops.torch_ext
SCANS = pytest.mark.parametrize("name", list(ref.DTYPES))


def samples(device):
    def draw(*shape):
        return torch.rand(shape, device=device, requires_grad=True)

    offsets = torch.tensor([0, 2, 5], device=device)
    indices = torch.tensor([0, 0, 2, 3, 3], device=device)
    flags = {"reverse": True, "offsets": offsets}
    stream = {"reset": draw(5, 3) < 0.3, "return_final": True, **flags}
    return {
        "cumsum": (ops.cumsum.default, (draw(5, 3).t(), 1), {"exclusive": True, **flags}),
        "cumsum of integers": (ops.cumsum.default, (offsets.int(), 0), {}),
        "cumprod": (ops.cumprod.default, (draw(5, 3), 0), {"dtype": torch.float64, **flags}),
        "logcumsumexp": (ops.logcumsumexp.default, (draw(5), 0), flags),
        "cummax": (ops.cummax.default, (draw(5, 3), 0), flags),
        "cummin": (ops.cummin.default, (draw(5), -1), {}),
        "linear_scan": (ops.linear_scan.default, (draw(3), draw(5, 3), 0, draw(2, 3)), flags),
        "linear_scan by a number": (ops.linear_scan.Scalar, (0.5, draw(5), 0), {}),
        "a stream": (ops.cumprod.final, (draw(5, 3), 0), {"initial": draw(3), **stream}),
        "linear_scan's stream": (ops.linear_scan.final, (draw(3), draw(5, 3), 0, draw(3)), stream),
        "_softmax_correction": (
            ops._softmax_correction.default,
            (
                draw(5),
                draw(5).detach() + 40,
                draw(5).detach() + 40,
                0,
                False,
                True,
                None,
                None,
                None,
            ),
            {},
        ),
        "lengths_to_offsets": (ops.lengths_to_offsets.default, (offsets,), {}),
        "out": (ops.cumsum.out, (draw(5).detach(), 0), {"out": draw(5).detach()}),
        "_recurrence": (
            ops._recurrence.default,
            (draw(5), draw(5), 0, None, draw(5), 2, True, None),
            {},
        ),
        "_softmax_sum": (
            ops._softmax_sum.default,
            (draw(5), draw(5), draw(5), 0, True, True, None),
            {},
        ),
        "_wide_cumprod": (ops._wide_cumprod.default, (draw(5), 0, True, False, *[None] * 3), {}),
        "_record_sum": (ops._record_sum.default, (draw(5), indices, 0, True, None), {}),
    }


@pytest.mark.slow
@pytest.mark.parametrize("sample", list(samples("cpu")))
def test_opcheck(sample, device):
    assert set(torch.library.opcheck(*samples(device)[sample]).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_one_compiled_graph_serves_every_shape_forward_and_backward(device):
    def model(x, lengths):
        offsets = torch_ext.lengths_to_offsets(lengths)
        y = torch_ext.cumsum(x, 1, exclusive=True, offsets=offsets)
        y = y + torch_ext.cumprod(x, 0, reverse=True) + torch_ext.logcumsumexp(x, -1)
        y = y + torch_ext.cummax(x, 1).values + torch_ext.cummin(x, 0)[0]
        y = torch_ext.linear_scan(x, y, 1, initial=x[:, 0], offsets=offsets)
        return torch_ext.linear_scan(0.5, y, 0, initial=2.0), ops.cumsum(x, 0, reverse=True)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows, lengths in [(3, [2, 0, 4, 1, 1]), (6, [1, 9])]:
        x = torch.rand(rows, sum(lengths), device=device, requires_grad=True)
        lengths = torch.tensor(lengths, device=device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            got, expected = compiled(x, lengths), model(x, lengths)
        assert_close(got, expected)
        assert_close(*(torch.autograd.grad(sum(y).sum(), x) for y in (got, expected)))


@pytest.mark.slow
def test_out_compiles(device):
    def model(x, out):
        ops.cumsum(x, 0, reverse=True, out=out)
        return torch_ext.cumsum(x, 0, out=x)

    x, out = torch.ones(4, device=device), torch.empty(4, dtype=torch.float64, device=device)
    torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")(x, out)
    assert x.tolist() == [1, 2, 3, 4] and out.tolist() == [4, 3, 2, 1]


def test_dim_may_be_a_tensor(device):
    x = torch.rand(3, 4, device=device)
    for dim in (torch.tensor(1), torch.tensor([-1], dtype=torch.int32, device=device)):
        assert_close(torch_ext.cumsum(x, dim), x.cumsum(1))
        assert_close(ops.cumsum(x, dim), x.cumsum(1))


@pytest.mark.slow
@pytest.mark.skipif(TORCH < (2, 11), reason="older torch does not trace item()")
def test_a_tensor_dim_compiles():
    compiled = torch.compile(torch_ext.cumsum, fullgraph=True, backend="aot_eager")
    x = torch.rand(3, 4)
    for dim in (0, 1):
        assert_close(compiled(x, torch.tensor(dim)), x.cumsum(dim))


@SCANS
def test_vmap_matches_a_loop(name, device):
    x = torch.rand(4, 3, 5, device=device)
    offsets = torch.tensor([[0, 1, 4], [0, 4, 4], [0, 2, 4]], device=device)

    def scan(x, dim, offsets=None):
        return ref.call(name, x, dim, reverse=True, offsets=offsets)

    for dim in (0, -1):
        assert_close(
            torch.vmap(scan, (1, None))(x, dim), torch.stack([scan(s, dim) for s in x.unbind(1)])
        )
    assert_close(torch.vmap(scan, (0, None))(x[0, 0], 0), x[0, 0])
    expected = [scan(x[:, i], 0, offsets[i]) for i in range(3)]
    assert_close(torch.vmap(scan, (1, None, 0))(x, 0, offsets), torch.stack(expected))
    with pytest.raises(IndexError, match="dim must be from -2 to 1, not -3"):
        torch.vmap(scan, (0, None))(x, -3)


@pytest.mark.parametrize("batched", range(3))
@pytest.mark.parametrize("initial", [(), (5,), (1, 5)], ids=str)
def test_vmap_over_any_operand_of_linear_scan(batched, initial, device):
    def scan(a, b, initial):
        return torch_ext.linear_scan(a, b, 0, initial=initial)

    inputs = [torch.rand(s, device=device) for s in [(), (4, 5), initial]]
    inputs[0] = inputs[0].double()
    batch = torch.stack([inputs[batched], inputs[batched] * 2])
    expected = [scan(*inputs[:batched], x, *inputs[batched + 1 :]) for x in batch]
    inputs[batched] = batch
    dims = tuple(0 if i == batched else None for i in range(3))
    assert_close(torch.vmap(scan, dims)(*inputs), torch.stack(expected))


def test_vmap_does_not_round_a_gate_with_no_dimensions(device):
    def scan(a):
        return torch_ext.linear_scan(a, torch.ones(2000, dtype=torch.bfloat16, device=device), 0)

    gates = torch.tensor([0.999, 0.9], device=device)
    assert_close(torch.vmap(scan)(gates), torch.stack([scan(a) for a in gates]))


def test_vmap_rounds_a_term_with_no_dimensions_as_a_sample_does(device):
    def scan(b):
        return torch_ext.linear_scan(torch.ones(50, dtype=torch.bfloat16, device=device), b, 0)

    terms = torch.rand(8, device=device)
    ref.assert_same_bits(torch.vmap(scan)(terms), torch.stack([scan(b) for b in terms]))


def test_vmap_over_a_narrow_gate_keeps_the_precision_of_a_sample(device):
    def scan(a):
        return torch_ext.linear_scan(a, torch.arange(50, device=device), 0, initial=0.1)

    gates = torch.rand(8, device=device).half()
    assert_close(torch.vmap(scan)(gates), torch.stack([scan(a) for a in gates]))


def test_vmap_passes_by_a_scan_of_an_outer_batch(device):
    def outer(scan, x):
        def loss(weight):
            return torch.vmap(lambda w: w * scan(x * weight, 0) + scan(x, 0))(x).sum()

        return torch.func.grad(loss)(x)

    x = torch.rand(3, 4, device=device)
    assert_close(*(torch.vmap(outer, (None, 0))(m.cumprod, x) for m in (torch_ext, torch)))


def test_vmap_over_no_offsets_at_all():
    scan = torch.vmap(lambda offsets: torch_ext.cumsum(torch.ones(5), 0, offsets=offsets))
    assert scan(torch.zeros(0, 3, dtype=torch.int64)).shape == (0, 5)


def test_vmap_of_the_other_forms(device):
    x = torch.randint(0, 9, (3, 4), device=device)
    assert_close(
        torch.vmap(torch_ext.lengths_to_offsets, 1)(x), torch_ext.lengths_to_offsets(x.t())
    )
    by_number = torch.vmap(lambda b: torch_ext.linear_scan(1.0, b, 0, initial=2))
    assert_close(by_number(x), x.cumsum(1) + 2.0)
    in_place = torch.vmap(lambda x: torch_ext.cumsum(x, 0, out=x))
    assert_close(in_place(x.clone()), x.cumsum(1))


def test_conjugate_and_negative_views(device):
    z = torch.randn(6, dtype=torch.complex64, device=device)
    for x in (z.conj(), z.conj().imag):
        expected = x.cumsum(0)
        assert_close(torch_ext.cumsum(x, 0), expected)
        assert_close(torch_ext.cumsum(x, 0, out=torch.empty_like(expected)), expected)
    for out in (torch.empty_like(z).conj(), torch.empty_like(z).conj().imag):
        x = z if out.is_complex() else z.real
        torch_ext.cumsum(x, 0, out=out)
        assert_close(out, x.cumsum(0))


def test_subclasses_and_modes_see_the_call():
    class Tagged(torch.Tensor):
        pass

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    x, seen = torch.ones(3), []
    assert type(torch_ext.cumsum(x.as_subclass(Tagged), 0)) is Tagged
    assert type(torch_ext.cumsum(torch.nn.Parameter(x), 0)) is torch.Tensor
    with Recorder():
        torch_ext.cumsum(x, 0)
    assert seen == [ops.cumsum.default]


def test_inference_mode(device):
    with torch.inference_mode():
        x = torch.ones(3, device=device)
        assert torch_ext.linear_scan(2, torch_ext.cumsum(x, 0, out=x), 0).tolist() == [1, 4, 11]
    with pytest.raises(RuntimeError, match="inference tensor"):
        torch_ext.cumsum(x, 0, out=x)


def test_meta_tensors_give_shapes_and_dtypes():
    x = torch.empty(3, 4, dtype=torch.int8, device="meta")
    assert torch_ext.cumsum(x, 0).dtype == torch.int64
    assert torch_ext.cummax(x, 0).indices.shape == (3, 4)
    assert torch_ext.linear_scan(0.5, x, 0).is_meta


def test_an_empty_out_is_resized_and_an_interleaved_one_is_no_overlap(device):
    x = torch.ones(4, 2, device=device)
    assert torch_ext.cumsum(x, 0, out=torch.empty(0, device=device)).shape == (4, 2)
    torch_ext.cumsum(x[:, 0], 0, out=x[:, 1])
    assert x.t().tolist() == [[1, 1, 1, 1], [1, 2, 3, 4]]


@SCANS
def test_the_output_is_the_only_allocation(name):
    x = torch.rand(300, 400)
    for view, dim, reverse in [(x, 0, False), (x, 1, True), (x.t(), 0, True), (x.t(), 1, False)]:
        arguments = (view, view, dim) if name == "linear_scan" else (view, dim)
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            result = getattr(torch_ext, name)(*arguments, reverse=reverse)
        allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.function_events)
        assert allocated == sum(y.nbytes for y in (result if name in ref.EXTREMA else [result]))
