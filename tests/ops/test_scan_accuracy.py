"""Values on which a scan must do as well as torch, or as a plain loop."""

import itertools
import math

import numpy as np
import pytest
import scan_reference as ref
import torch
from torch import inf, nan

import torch_ext


def assert_equal(got, expected):
    torch.testing.assert_close(got.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ref.FLOATS + ref.COMPLEX, ids=str)
def test_the_log_sum_of_one_element_is_that_element(dtype, device):
    sizes = 10.0 ** torch.linspace(-320, 308, 2000, dtype=torch.float64)
    x = torch.cat([sizes, -sizes, torch.tensor([0.1, -1e-20, 0, inf, -inf], dtype=torch.float64)])
    x = (torch.complex(x, 10 * torch.randn_like(x)) if dtype.is_complex else x).to(dtype).to(device)
    assert_equal(torch_ext.logcumsumexp(x[:, None], 1), x[:, None])
    x = x[x.real > -inf]
    padded = torch.stack([torch.full_like(x, -inf), x, torch.full_like(x, -inf)])
    assert_equal(torch_ext.logcumsumexp(padded, 0)[2], x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("largest", [0, 1e-30, -1e-200])
def test_a_log_sum_near_zero_keeps_its_relative_precision(dtype, largest, device):
    x = -torch.linspace(20, 800, 157, dtype=torch.float64) - torch.rand(100, 1, dtype=torch.float64)
    x[40] = largest
    x = x.to(dtype)
    terms = np.exp(ref.widened(x.real))
    terms[40] = 0
    exact = ref.widened(x.real[40]) + np.log1p(terms.cumsum(0)[40:])
    got = torch_ext.logcumsumexp(x.to(device), 0)[40:]
    # A subnormal term has fewer digits, as in torch.
    ref.assert_rounds(got, exact, abs(exact) + abs(largest) + 4 * torch.finfo(dtype).tiny)


def test_log_sums_of_probabilities_are_no_less_accurate_than_those_of_torch(device):
    x = torch.randn(64, 500, dtype=torch.float64).mul(3).log_softmax(1)
    exact = ref.accumulated("logcumsumexp", ref.widened(x), 1)
    ours, theirs = torch_ext.logcumsumexp(x.to(device), 1), torch.logcumsumexp(x, 1)
    assert abs(ref.widened(ours) - exact).max() <= abs(ref.widened(theirs) - exact).max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("place", [0, 1, 29, 30, 31, 32, 64, 197])
def test_infinite_gates_give_what_a_loop_gives(dtype, place, device):
    gates, terms = [inf, -inf, -2, 0, 1], [1, -3, inf]
    cases = torch.tensor(list(itertools.product([1, -1, 0], *[gates, terms] * 2, gates)))
    a, b = torch.ones(len(cases), 200), torch.zeros(len(cases), 200)
    a[:, place : place + 3], b[:, place : place + 2] = cases[:, 1::2], cases[:, 2::2]
    a, b, initial = a.to(dtype), b.to(dtype), cases[:, 0].to(dtype)
    with np.errstate(invalid="ignore"):
        loop = ref.recurrence(a.numpy(), b.numpy(), 1, initial[:, None].numpy())
    a, b, initial = a.to(device), b.to(device), initial.to(device)
    assert_equal(torch_ext.linear_scan(a, b, 1, initial=initial), torch.from_numpy(loop))
    for row in range(0, len(cases), 97):
        alone = torch_ext.linear_scan(a[row], b[row], 0, initial=initial[row])
        assert_equal(alone, torch.from_numpy(loop[row]))


def test_gradients_pass_an_infinite_gate_as_in_a_loop(device):
    a = torch.ones(100, device=device)
    a[67] = -inf
    b = torch.ones_like(a, requires_grad=True)
    torch_ext.linear_scan(a, b, 0).sum().backward()
    assert b.grad.tolist() == [-inf] * 67 + list(range(33, 0, -1))
    a[3] = nan
    assert torch_ext.linear_scan(a, b, 0)[3:].isnan().all()


@pytest.mark.parametrize("z", [1e200 + 1e-200j, 1e-300 - 1e300j, 1 + 5e-324j, 1e-320 + 1e308j])
def test_complex_products_keep_parts_of_very_different_sizes(z, device):
    x = torch.ones(100, 3, dtype=torch.complex128)
    x[0], x[10], x[40], x[41], x[70] = z, 2.0**-900, 1j, -1j, 2.0**900
    x = x.to(device)
    first = torch.zeros_like(x)
    first[0] = z
    for y in (torch_ext.cumprod(x, 0), torch_ext.linear_scan(x, first, 0)):
        assert y[0].tolist() == y[-1].tolist() == [z] * 3


def test_complex_step_differentiation_works_through_a_product(device):
    x = torch.tensor([1e100 + 1e-250j, 1e100, 3], dtype=torch.complex128, device=device)
    assert math.isclose(torch_ext.cumprod(x, 0)[-1].imag.item() / 1e-250, 3e100, rel_tol=1e-15)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ref.EXTREMA)
@pytest.mark.parametrize("dtype", ref.FLOATS, ids=str)
def test_extrema_are_not_flushed_to_zero(name, dtype, threads):
    threads(2)
    x = (torch.randn(40, 3000, dtype=torch.float64) * torch.finfo(dtype).tiny / 8).to(dtype)
    expected = getattr(torch, name)(x, 1)
    if not torch.set_flush_denormal(True):
        pytest.skip("torch cannot flush denormals on this processor")
    try:
        values, indices = getattr(torch_ext, name)(x, 1)
    finally:
        torch.set_flush_denormal(False)
    ref.assert_same_bits(values, x.gather(1, indices))
    assert torch.equal(values, expected.values)
