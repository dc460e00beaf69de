"""The promises about a GPU's float32 loop: its error bound, its range and its bits.

They hold on every device. The references are scans in extended precision.
"""

import math

import numpy as np
import pytest
import scan_reference as ref
import torch

import torch_ext

NARROW = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
NAMES = [*ref.ACCUMULATING, "linear_scan"]
LENGTH = 30_000


def assert_within_bound(got, exact, scale):
    """The bound of docs/gpu.md, which does not grow with the length."""
    info = torch.finfo(got.dtype)
    bound = 2.0**-16 if got.dtype == torch.float32 else 2.0**-15
    allowed = info.eps * abs(exact) + bound * scale + info.tiny * info.eps
    error = abs(ref.widened(got) - exact)
    assert np.all((error <= allowed) | (abs(exact) > info.max))


def lines(*rows, dtype):
    return torch.stack([torch.as_tensor(row).double().expand(LENGTH) for row in rows], 1).to(dtype)


# A constant makes every rounding err the same way, which is the worst case for a long line.
@NARROW
def test_a_sum_is_within_the_bound(dtype, device):
    wild = torch.randn(LENGTH) * 10 ** (6 * torch.rand(LENGTH) - 4)
    x = lines(0.1, 1 / 3, torch.rand(LENGTH), torch.randn(LENGTH), wild, dtype=dtype)
    wide = ref.widened(x)
    assert_within_bound(torch_ext.cumsum(x.to(device), 0), wide.cumsum(0), abs(wide).cumsum(0))


@NARROW
def test_a_product_is_within_the_bound(dtype, device):
    noise = torch.randn(LENGTH // 2).mul(0.3).exp()
    returning = torch.stack([noise, 1 / noise.roll(20)], 1).flatten()
    x = lines(0.9993, 1.0011, -0.99951, returning, torch.rand(LENGTH), dtype=dtype)
    exact = ref.widened(x).cumprod(0)
    assert_within_bound(torch_ext.cumprod(x.to(device), 0), exact, abs(exact))


@NARROW
def test_a_log_sum_is_within_the_bound(dtype, device):
    ramp = torch.arange(LENGTH) / LENGTH
    x = lines(-9.1, ramp - 10, -40 * ramp, torch.randn(LENGTH) * 5 - 20, dtype=dtype)
    exact = ref.accumulated("logcumsumexp", ref.widened(x), 0)
    assert_within_bound(torch_ext.logcumsumexp(x.to(device), 0), exact, 1)


@NARROW
def test_a_recurrence_is_within_the_bound(dtype, device):
    rand = torch.rand(LENGTH)
    a = lines(0.9993, 1.0001, 1, rand, (-30 * rand).exp(), rand > 0.1, dtype=dtype)
    b = lines(0.1, 0, 1 / 3, *torch.randn(3, LENGTH), dtype=dtype)
    initial = np.ones((1, 6))
    got = torch_ext.linear_scan(a.to(device), b.to(device), 0, initial=1.0)
    a, b = ref.widened(a), ref.widened(b)
    assert_within_bound(got, *(ref.recurrence(a, x, 0, initial) for x in (b, abs(b))))


@pytest.mark.parametrize("gate", [0.99999, 1 - 2e-8, 1e-60])
def test_a_gate_that_is_a_number_keeps_its_precision(gate, device):
    got = torch_ext.linear_scan(gate, torch.zeros(LENGTH, device=device), 0, initial=1e30)
    exact = 1e30 * np.longdouble(gate) ** np.arange(1, LENGTH + 1)
    assert_within_bound(got, exact, exact)


@pytest.mark.parametrize("name", [*NAMES, "cummax"])
def test_gradients_are_within_a_few_times_the_bound(name, device):
    x = (1 + torch.randn(3, 5000, device=device) / 100).requires_grad_()
    weights, exact = torch.rand(x.shape, device=device), x.detach().double().requires_grad_()
    ref.call(name, x, 1).backward(weights)
    ref.call(name, exact, 1).backward(weights.double())
    torch.testing.assert_close(x.grad.double(), exact.grad, rtol=2.0**-15, atol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_with_boundaries_and_states_match_those_in_float64(name, dtype, device):
    x = (1 + torch.randn(4, 400, device=device) / 50).to(dtype)
    weights, reset = torch.rand_like(x), torch.rand(x.shape, device=device) < 0.01
    offsets, initial = torch.tensor([0, 3, 3, 250, 400], device=device), x[:, :4].double()
    for options in [{}, {"reverse": True}, {"exclusive": True}][: 2 + (name != "linear_scan")]:
        gradients = []
        for one in (x, x.double()):
            inputs = [one.clone().requires_grad_(), initial.clone().requires_grad_()]
            stream = {"initial": inputs[1], "return_final": True, "dtype": one.dtype}
            y, final = ref.call(
                name, inputs[0], 1, reset=reset, offsets=offsets, **stream, **options
            )
            loss = (y * weights).nan_to_num(neginf=0).sum() + final.sum()
            gradients.append([g.double() for g in torch.autograd.grad(loss, inputs)])
        tolerance = max(2.0**-15, 4 * torch.finfo(dtype).eps)
        torch.testing.assert_close(*gradients, rtol=tolerance, atol=0)


@pytest.mark.parametrize("factor", [2.0**-149, 2.0**-120, 2.0**-20, 0.5, 2.0**20, 2.0**120])
@pytest.mark.parametrize("count", [1, 7, 40, 300])
def test_a_state_comes_back_from_beyond_the_range_of_floats(factor, count, device):
    back = [1 / math.sqrt(factor)] * 2 if factor > 2.0**-149 else [2.0**49, 2.0**100]
    back = back if factor != 0.5 else [2]
    x = torch.tensor([3] + [1] * 20 + [factor] * count + back * count + [1] * 40, device=device)
    exact = np.float32(3 * np.exp2(np.log2(ref.widened(x[1:])).cumsum().clip(-200, 126)))
    first = torch.zeros_like(x)
    first[0] = 3
    for y in (torch_ext.cumprod(x, 0), torch_ext.linear_scan(x, first, 0)):
        assert np.array_equal(y[1:].clamp(0, 3 * 2.0**126).cpu().numpy(), exact)


UNUSUAL = [math.nan, math.inf, -math.inf, 3e38, 1e-42]


@NARROW
@pytest.mark.parametrize("name", NAMES)
def test_an_unusual_value_changes_no_bit_before_it_nor_in_other_segments(name, dtype, device):
    places = torch.arange(140, device=device)
    x = (1 + torch.randn(200, device=device) / 10).to(dtype).expand(len(places), -1)
    positions = torch.arange(200, device=device)
    reset = positions == places[:, None] + 5
    for exclusive in [False] if name == "linear_scan" else [False, True]:
        options = {"exclusive": True} if exclusive else {}
        clean = ref.call(name, x, 1, reset=reset, **options)
        unaffected = (positions < places[:, None] + exclusive) | (positions >= places[:, None] + 5)
        for value in UNUSUAL:
            spoiled = torch.where(positions == places[:, None], x.new_tensor(value), x)
            got = ref.call(name, spoiled, 1, reset=reset, **options)
            ref.assert_same_bits(got[unaffected], clean[unaffected])


@NARROW
@pytest.mark.parametrize("name", NAMES)
def test_bits_depend_on_neither_the_length_nor_the_final_state(name, dtype, device):
    x = (1 + torch.randn(3000, device=device) / 50).to(dtype)
    whole = ref.call(name, x, 0)
    for length in (1, 10, 11, 12, 34, 56, 70, 111, 2000):
        ref.assert_same_bits(ref.call(name, x[:length], 0), whole[:length])
    offsets = torch.tensor([0, 5, 33, 66, 110, 111, 1000, 3000], device=device)
    with_final, _ = ref.call(name, x, 0, offsets=offsets, return_final=True)
    ref.assert_same_bits(with_final, ref.call(name, x, 0, offsets=offsets))


@pytest.mark.parametrize("source", [torch.bool, torch.int16, torch.half, torch.double], ids=str)
def test_bits_do_not_depend_on_the_dtype_that_values_came_in(source, device):
    x, b = (2 * torch.rand(500, device=device)).to(source), torch.randn(500, device=device)
    for name in ref.ACCUMULATING:
        scan = getattr(torch_ext, name)
        ref.assert_same_bits(scan(x, 0, dtype=torch.float32), scan(x.float(), 0))
    if source != torch.double:
        ref.assert_same_bits(*(torch_ext.linear_scan(a, b, 0) for a in (x, x.float())))


@pytest.mark.parametrize("level", [-1e30, -1e9, -300.0, 1e4])
def test_the_log_sum_gradient_of_equal_large_values_over_many_runs(level, device):
    x = torch.full((500,), level, device=device, requires_grad=True)
    torch_ext.logcumsumexp(x, 0).sum().backward()
    exact = (1 / torch.arange(500, 0, -1.0, dtype=torch.float64)).cumsum(0).flip(0)
    torch.testing.assert_close(x.grad.cpu().double(), exact, rtol=2.0**-15, atol=0)
