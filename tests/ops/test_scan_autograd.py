import itertools

import pytest
import scan_reference as ref
import torch
from torch.autograd import gradgradcheck

import torch_ext
from torch_ext._compat.version import TORCH

pytestmark = pytest.mark.once

OFFSETS = [None, [0, 0, 1, 4, 4]]
DOUBLES = [torch.float64, torch.complex128]


def as_tensor(offsets, device):
    return None if offsets is None else torch.tensor(offsets, device=device)


@pytest.mark.parametrize("name", ref.ACCUMULATING)
@pytest.mark.parametrize("dtype", DOUBLES, ids=str)
def test_accumulating_scans(name, dtype, device):
    for exclusive, reverse, offsets in itertools.product([False, True], [False, True], OFFSETS):
        options = {
            "exclusive": exclusive,
            "reverse": reverse,
            "offsets": as_tensor(offsets, device),
        }

        def scan(x, options=options):
            y = getattr(torch_ext, name)(x, 0, **options)
            return y.masked_fill(y.isinf(), 0)  # An exclusive log-sum starts at -inf.

        ref.check_derivatives(scan, torch.randn(4, 2, dtype=dtype, device=device))


@pytest.mark.parametrize("exclusive", [False, True])
def test_products_with_zeros(exclusive, device):
    x = torch.tensor(
        [[2, 0, 3, 4], [0, 2, 0, 3], [2, 3, 0, 0.0]], dtype=torch.float64, device=device
    )
    ref.check_derivatives(lambda x: torch_ext.cumprod(x, 1, exclusive=exclusive), x)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64], ids=str
)
@pytest.mark.parametrize("low", [-1e30, -1e9, -1e4, -300])
def test_equal_terms_share_a_gradient_however_far_from_zero(low, dtype, device):
    x = torch.tensor([low, low, 0], dtype=dtype, device=device, requires_grad=True)
    ones = torch.ones_like(x)
    expected = torch.tensor([1.5, 0.5, 1], dtype=dtype, device=device)
    for options in ({}, {"initial": -torch.inf}):

        def scan(x, options=options):
            return torch_ext.logcumsumexp(x, 0, **options)

        torch.testing.assert_close(torch.autograd.grad(scan(x), x, ones)[0], expected)
        torch.testing.assert_close(torch.func.jvp(scan, (x,), (ones,))[1], ones)


def test_a_long_padded_row_has_the_gradient_that_it_has_alone(device):
    x = torch.randn(3, 20_000, device=device)
    x[0, :100] = -1e9
    x.requires_grad_()
    (together,) = torch.autograd.grad(torch_ext.logcumsumexp(x, 1).sum(), x)
    torch.testing.assert_close(together[0, :100].sum().item(), 100.0)
    assert torch.equal(
        together[1], torch.autograd.grad(torch_ext.logcumsumexp(x[1], 0).sum(), x)[0][1]
    )


@pytest.mark.parametrize("name", ref.EXTREMA)
def test_extrema(name, device):
    for reverse, offsets in itertools.product([False, True], OFFSETS):
        options = {"reverse": reverse, "offsets": as_tensor(offsets, device)}
        x = torch.randn(3, 4, dtype=torch.float64, device=device)
        ref.check_derivatives(lambda x, options=options: ref.call(name, x, 1, **options), x)


@pytest.mark.parametrize("dtype", DOUBLES, ids=str)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("a", "b", "initial", "offsets"),
    [
        ((4, 2), (4, 2), (2,), None),
        ((2,), (4, 2), (), OFFSETS[1]),
        ((4, 1), (2,), (4, 2), OFFSETS[1]),
        ((), (4, 2), (1, 1), None),
    ],
    ids=str,
)
def test_linear_scan(a, b, initial, offsets, reverse, dtype, device):
    def scan(a, b, initial):
        options = {"reverse": reverse, "offsets": as_tensor(offsets, device)}
        return torch_ext.linear_scan(a, b, 0, initial=initial, **options)

    inputs = [torch.randn(shape, dtype=dtype, device=device) for shape in (a, b, initial)]
    inputs[0].view(-1)[-1] *= len(a) < 2  # A zero gate.
    ref.check_derivatives(scan, *inputs)


def test_real_and_complex_operands_mix(device):
    real = torch.randn(5, dtype=torch.float64, device=device)
    other = torch.randn(5, dtype=torch.complex128, device=device)
    ref.check_derivatives(lambda a, b: torch_ext.linear_scan(a, b, 0), real, other)
    ref.check_derivatives(lambda a, b: torch_ext.linear_scan(a, b, 0), other, real)
    ref.check_derivatives(lambda b: torch_ext.linear_scan(0.5j, b, 0), real)
    ref.check_derivatives(lambda x: torch_ext.cumprod(x, 0, dtype=torch.complex128), real)


@pytest.mark.parametrize("name", list(ref.DTYPES))
def test_third_derivatives(name, device):
    def gradient(x):
        return torch.autograd.grad(ref.call(name, x, 0).sin().sum(), x, create_graph=True)[0]

    x = torch.rand(4, dtype=torch.float64, device=device, requires_grad=True)
    assert gradgradcheck(gradient, [x])


@pytest.mark.parametrize("name", list(ref.DTYPES))
@pytest.mark.parametrize("shape", [(), (0,), (2, 0)], ids=str)
def test_gradients_of_edge_shapes(name, shape, device):
    x = torch.rand(shape, dtype=torch.float64, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(ref.call(name, x, -1).sum(), x)
    assert torch.allclose(gradient, torch.ones_like(x))


@pytest.mark.parametrize("name", ref.ACCUMULATING + ref.EXTREMA)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_long_gradients_match_torch_in_float64(name, dtype, device):
    x = (1 + torch.randn(3, 700) / 20).to(dtype).to(device).requires_grad_()
    exact = x.detach().cpu().double().requires_grad_()
    weights = torch.rand(x.shape).to(dtype)
    ref.call(name, x, 1).backward(weights.to(device))
    expected = getattr(torch, name)(exact, 1)
    (expected[0] if name in ref.EXTREMA else expected).backward(weights.double())
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(x.grad.cpu().double(), exact.grad, rtol=tolerance, atol=0)


@pytest.mark.parametrize("name", ref.ACCUMULATING + ref.EXTREMA)
def test_torch_func_transforms_match_torch(name, device):
    def ours(x):
        return ref.call(name, x, -1).square().sum(0)

    def theirs(x):
        y = getattr(torch, name)(x, -1)
        return (y[0] if name in ref.EXTREMA else y).square().sum(0)

    x = torch.randn(2, 4, dtype=torch.float64, device=device)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(
            transform(ours)(x), torch.autograd.functional.jacobian(theirs, x)
        )
    expected = torch.autograd.functional.hessian(lambda x: theirs(x).sum(), x)
    torch.testing.assert_close(torch.func.hessian(lambda x: ours(x).sum())(x), expected)


def test_per_sample_gradients_of_linear_scan(device):
    def loss(a, b, initial):
        return torch_ext.linear_scan(a, b, 0, initial=initial).square().sum()

    gradient = torch.func.grad(loss, (0, 1, 2))
    a, b, initial = (torch.randn(shape, device=device) for shape in [(3,), (5, 4, 3), (5, 3)])
    got = torch.vmap(gradient, (None, 0, 0))(a, b, initial)
    expected = zip(*[gradient(a, b[i], initial[i]) for i in range(5)], strict=True)
    torch.testing.assert_close(got, tuple(map(torch.stack, expected)))


def test_a_sum_keeps_no_tensor_for_its_backward_and_a_product_notices_a_change():
    x = torch.rand(5, requires_grad=True).clone()
    total, product = torch_ext.cumsum(x, 0), torch_ext.cumprod(x, 0)
    with torch.no_grad():
        torch_ext.cumsum(x, 0, out=x)
    total.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.slow
@pytest.mark.skipif(TORCH < (2, 11), reason="needs a newer compiled autograd")
def test_compiled_autograd_gives_the_same_bits_and_tells_flags_apart(device):
    def gradients(x, initial, reverse):
        options = {"reverse": reverse, "offsets": torch.tensor([0, 1, len(x)], device=device)}
        total = torch_ext.linear_scan(x, x * 1j, 0, initial=initial).abs().sum()
        total = total + sum(ref.call(name, x, 0, **options).sum() for name in ref.DTYPES)
        return torch.autograd.grad(total, (x, initial))

    def compiler(graph):
        graphs.append(graph)
        return torch.compile(graph, backend="aot_eager", fullgraph=True)

    graphs = []
    torch.compiler.reset()
    for reverse in (False, True, False):
        inputs = [torch.rand(s, device=device, requires_grad=True) for s in [(5, 2), (2,)]]
        with torch._dynamo.compiled_autograd._enable(compiler):
            got = gradients(*inputs, reverse)
        torch.testing.assert_close(got, gradients(*inputs, reverse), rtol=0, atol=0)
    assert len(graphs) == 2
