"""Inputs on which the usual ways to write these scans go wrong."""

import math

import numpy as np
import pytest
import scan_reference as ref
import torch
from torch import inf, nan

import torch_ext


def assert_equal(got, expected):
    expected = torch.as_tensor(expected, dtype=got.dtype)
    torch.testing.assert_close(got.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        ([1, 1e9, 1], {"exclusive": True}, [0, 1, 1e9]),
        ([1, inf], {"exclusive": True}, [0, 1]),
        ([1e9, 1, 1], {"reverse": True}, [1e9, 2, 1]),
        ([1, 2, 3, 4, 5], {"exclusive": True}, [0, 1, 3, 6, 10]),
        ([1, 2, 3, 4, 5], {"reverse": True}, [15, 14, 12, 9, 5]),
        ([1, 2, 3, 4, 5], {"exclusive": True, "reverse": True}, [14, 12, 9, 5, 0]),
    ],
)
def test_flags_are_computed_directly(x, options, expected, device):
    x = torch.tensor(x, dtype=torch.float32, device=device)
    assert_equal(torch_ext.cumsum(x, 0, **options), expected)


def test_a_segment_does_not_cancel_against_the_one_before(device):
    x, offsets = torch.tensor([1e9, 1, 1, 1], device=device), torch.tensor([0, 1, 4], device=device)
    assert_equal(torch_ext.cumsum(x, 0, offsets=offsets), [1e9, 1, 2, 3])


def test_int32_lengths_give_int32_offsets(device):
    offsets = torch_ext.lengths_to_offsets(
        torch.tensor([3, 0, 2], dtype=torch.int32, device=device)
    )
    assert offsets.dtype == torch.int32 and offsets.tolist() == [0, 3, 3, 5]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_lengths_may_reach_the_limit_but_not_pass_it(dtype):
    top = torch.iinfo(dtype).max
    assert torch_ext.lengths_to_offsets(torch.tensor([top - 1, 1], dtype=dtype))[-1] == top
    for lengths in ([top, 1], [top] * 4 + [4], [0] * 5000 + [top] * 300):
        with pytest.raises(OverflowError, match="does not fit"):
            torch_ext.lengths_to_offsets(torch.tensor(lengths, dtype=dtype))
    with pytest.raises(RuntimeError, match="must not be negative, but one is -1"):
        torch_ext.lengths_to_offsets(torch.tensor([5] * 700 + [-1, 5], dtype=dtype))


def test_a_long_discounted_return_stays_finite(device):
    returns = torch_ext.linear_scan(0.9, torch.ones(2000, device=device), 0, reverse=True)
    assert abs(returns[0] - 10) < 1e-5 and returns[-1] == 1 and returns.isfinite().all()


@pytest.mark.parametrize("dtype", ref.FLOATS + ref.COMPLEX, ids=str)
def test_zero_times_a_huge_product_is_zero(dtype, device):
    x = torch.full((100_001,), 10, dtype=dtype, device=device)
    assert not torch_ext.linear_scan(x, torch.zeros_like(x), 0).any()
    assert not torch_ext.linear_scan(10, torch.zeros_like(x), 0).any()
    x[0] = 0
    assert not torch_ext.cumprod(x, 0).any()


@pytest.mark.parametrize("factor", [2.0**40, 2.0**-40, 2.0, 2.0**-1023])
def test_a_product_comes_back_from_beyond_the_range_of_doubles(factor, device):
    x = torch.tensor([factor] * 3000 + [1 / factor] * 3000, dtype=torch.float64, device=device)
    first = torch.zeros_like(x)
    first[0] = factor
    for y in (torch_ext.cumprod(x, 0), torch_ext.linear_scan(x, first, 0)):
        assert y[2999] == (inf if factor > 1 else 0)
        assert y[-2:].tolist() == [factor, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_regrouping_a_sum_does_not_overflow(dtype, device):
    top = torch.finfo(dtype).max
    x = torch.tensor([-top, 0, top, top, 0, -top, -top, top] * 200, dtype=dtype, device=device)
    assert_equal(torch_ext.cumsum(x, 0), [-top, -top, 0, top, top, 0, -top, 0] * 200)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(100_000,), (100_000, 2)], ids=str)
def test_half_types_do_not_stall(dtype, shape, device):
    x = torch.full(shape, 0.1, dtype=dtype, device=device)
    exact = ref.accumulated("cumsum", ref.widened(x), 0)
    ref.assert_rounds(torch_ext.cumsum(x, 0), exact, 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_value_survives_and_rounds_as_in_torch(dtype, device):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).to(device)
    pairs = torch.stack([every, every.roll(3)])
    assert_equal(torch_ext.cumsum(pairs, 0), pairs.cpu().float().cumsum(0))


@pytest.mark.parametrize("name", list(ref.DTYPES))
@pytest.mark.parametrize("place", [0, 5, 8, 255, 256, 4100])
def test_a_nan_affects_only_what_follows(name, place, device):
    x = torch.rand(5000, device=device) + 0.5
    clean = ref.call(name, x, 0)
    x[place] = nan
    got = ref.call(name, x, 0)
    ref.assert_same_bits(got[:place], clean[:place])
    assert got[place:].isnan().all()


@pytest.mark.parametrize("name", ref.ACCUMULATING + ref.EXTREMA)
def test_special_values_behave_as_in_torch(name, device):
    specials = torch.tensor([0.0, -0.0, 1, -2, inf, -inf, nan, 1e30, -1e30], dtype=torch.float64)
    x = torch.cartesian_prod(specials, specials, specials)
    got = getattr(torch_ext, name)(x.to(device), 1)
    torch.testing.assert_close(got, getattr(torch, name)(x, 1), equal_nan=True, check_device=False)


def test_log_sums_of_masked_and_huge_values(device):
    low, high = torch.finfo(torch.float64).min, torch.finfo(torch.float64).max
    x = torch.tensor([-inf, low, -1e9, -1e9, 127.9, 128.1, 1e17, high], dtype=torch.float64)
    got = torch_ext.logcumsumexp(x.to(device), 0).cpu()
    torch.testing.assert_close(got, torch.logcumsumexp(x, 0), rtol=1e-15, atol=0)


def test_the_log_sum_gradient_is_zero_at_minus_infinity(device):
    x = torch.tensor([-inf, 0, 1], device=device, requires_grad=True)
    y = torch_ext.logcumsumexp(x, 0)
    share = 1 / (1 + math.e)
    (last,) = torch.autograd.grad(y[-1], x, retain_graph=True)
    (every,) = torch.autograd.grad(y, x, torch.ones_like(y))
    torch.testing.assert_close(last.cpu(), torch.tensor([0, share, 1 - share]))
    torch.testing.assert_close(every.cpu(), torch.tensor([0, 1 + share, 1 - share]))


def test_the_product_gradient_after_a_zero_is_zero_however_large_the_rest(device):
    x = torch.full((1000,), 10.0, device=device)
    x[1] = 0
    torch_ext.cumprod(x.requires_grad_(), 0).sum().backward()
    assert_equal(x.grad, [1, inf] + [0] * 998)


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float16, 2.0**14), (torch.float32, 2.0**100)], ids=str
)
@pytest.mark.parametrize("power", [1, -1])
def test_the_product_gradient_survives_an_output_out_of_range(dtype, factor, power, device):
    values = [factor**power] * 2 + [factor**-power] * 2
    x = torch.tensor(values, dtype=dtype, device=device, requires_grad=True)
    torch_ext.cumprod(x, 0)[-1].backward()
    assert x.grad.tolist() == [1 / value for value in values]


def test_a_term_counts_beside_a_huge_state_that_tiny_gates_have_shrunk(device):
    a, b = torch.ones(96), torch.zeros(96)
    b[0], b[70] = 1, 2.0**100
    a[1:10], a[32:34], a[64:68], a[68:71], a[71] = 2.0**120, 2.0**-120, 2.0**-79, 2.0**-149, 0
    for lines in (1, 16):
        h = torch_ext.linear_scan(a.to(device), b.repeat(lines, 1).to(device), 1)
        assert (h[:, 70] == 2.0 ** (1080 - 240 - 316 - 447) + 2.0**100).all()


def test_a_complex_product_keeps_its_smaller_part_through_small_factors(device):
    x = torch.ones(64, 4, dtype=torch.complex128)
    x[0], x[1:8], x[8:15] = complex(1, 1e-230), 2.0**-45, 2.0**45
    assert torch_ext.cumprod(x.to(device), 0)[20].tolist() == [complex(1, 1e-230)] * 4


@pytest.mark.parametrize(("first", "third"), [(1e200, 1e200), (1e300, 1e10)])
def test_an_overflowing_complex_gradient_has_the_right_signs(first, third, device):
    x = torch.tensor([first * (1 + 2j), 1, third * (1 + 1j), 1], dtype=torch.complex128)
    x = x.to(device).requires_grad_()
    grad = torch.tensor([0, 0, 0, 1 + 0.5j], dtype=x.dtype, device=device)
    # A multiple of conj((1 + 2j) * (1 + 1j)) * (1 + 0.5j), which is 0.5 - 3.5j.
    gradient = torch.autograd.grad(torch_ext.cumprod(x, 0), x, grad)[0][1]
    assert gradient.item() == complex(torch.inf, -torch.inf)


def test_terms_count_again_once_huge_ones_have_cancelled(device):
    huge = [2.0**960, -(2.0**959), -(2.0**959)]
    x = torch.tensor(huge + [1] * 1000, dtype=torch.float64, device=device)
    assert torch_ext.cumsum(x, 0)[-1] == 1000


def test_a_float_is_cast_to_all_of_uint64(device):
    x = torch.tensor([1e19, 5], dtype=torch.float64, device=device)
    assert torch_ext.cumsum(x, 0, dtype=torch.uint64).tolist() == [10**19, 10**19 + 5]


def test_numbers_keep_their_precision_in_linear_scan(device):
    ones, zeros = torch.ones(2, device=device), torch.zeros(2, device=device)
    assert_equal(torch_ext.linear_scan(ones, zeros.half(), 0, initial=1e5), [1e5, 1e5])
    assert_equal(torch_ext.linear_scan(ones / 2.0**100, zeros, 0, initial=2.0**200), [2.0**100, 1])
    assert torch_ext.linear_scan(ones.double(), zeros, 0, initial=0.1).tolist() == [0.1, 0.1]
    assert torch_ext.linear_scan(np.float32(0.5), ones, 0, initial=2j).tolist() == [
        1 + 1j,
        1.5 + 0.5j,
    ]


def test_an_infinite_gradient_reaches_only_its_own_maximum(device):
    x = torch.tensor([1.0, 0, 2, 0, 3], device=device, requires_grad=True)
    torch_ext.cummax(x, 0).values.backward(torch.tensor([1, 2, 3, inf, nan], device=device))
    assert_equal(x.grad, [3, 0, inf, 0, nan])


@pytest.mark.slow
@pytest.mark.once
def test_the_maximum_gradient_tells_positions_apart_that_a_float_cannot(device):
    x = torch.zeros(2**24 + 9, device=device, requires_grad=True)
    torch_ext.cummax(x, 0).values.sum().backward()
    assert (x.grad == 1).all()


@pytest.mark.parametrize("name", ref.EXTREMA)
def test_extremum_gradients_match_a_scatter(name, device):
    for rng in ref.draws(name, "gradient", 12):
        shape, dim = ref.draw_shape(rng)
        x = torch.randint(-1, 2, shape, device=device).cumsum(dim).float().requires_grad_()
        offsets = rng.choice([None, ref.draw_offsets(rng, shape[dim], device)])
        result = getattr(torch_ext, name)(x, dim, reverse=rng.random() < 0.5, offsets=offsets)
        weights = torch.randint(-9, 9, shape, device=device).float()
        result.values.backward(weights)
        assert_equal(x.grad, torch.zeros_like(weights).scatter_add(dim, result.indices, weights))


@pytest.mark.parametrize("name", list(ref.DTYPES))
@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (1, 1), (2,) * 12], ids=str)
def test_edge_shapes(name, shape, device):
    x = torch.rand(shape, device=device).permute(*range(len(shape))[::-1], *[] if shape else [()])
    got = ref.call(name, x, -1)
    assert got.shape == x.shape
    if name != "linear_scan":
        expected = getattr(torch, name)(x, -1)
        torch.testing.assert_close(got, expected[0] if name in ref.EXTREMA else expected)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("shape", [(2**32 + 300,), (2**16 + 1, 2**16)], ids=str)
def test_more_than_four_billion_elements(shape, device):
    ones = torch.ones((), dtype=torch.uint8, device=device).expand(shape)
    y = torch_ext.cumsum(ones, 0, dtype=torch.uint8)
    for row in (0, shape[0] // 2 + 7, shape[0] - 2, shape[0] - 1):
        assert (y[row] == (row + 1) % 256).all()
