"""gcd and lcm are exact, at the edges of every dtype and of every stage of the algorithm."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from gcd_reference import (
    INTEGERS,
    SIGNED,
    assert_exact,
    bounds,
    name_of,
    random_tensor,
    skip_where_overflow_asserts,
    tensor,
)

import torch_ext

every_dtype = pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
# The kernel changes its method at 22, 32 and 51 bits.
WIDTHS = [1, 7, 8, 15, 16, 21, 22, 23, 24, 31, 32, 33, 50, 51, 52, 53, 63, 64]


def widths_of(dtype):
    return [bits for bits in WIDTHS if bits <= 8 * dtype.itemsize]


def edges(dtype, bits=64):
    low, high = bounds(dtype)
    near = {sign * (2**k + step) for k in WIDTHS for step in (-2, -1, 0, 1) for sign in (1, -1)} | {
        2**k * 2 // 3 for k in WIDTHS
    }
    return sorted(v for v in near | {6} if low <= v <= high and abs(v) < 2**bits)


def columns(pairs, dtype, device):
    return tuple(tensor(column, dtype, device) for column in zip(*pairs, strict=True))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=name_of)
def test_every_pair_of_bytes(dtype, device):
    low, high = bounds(dtype)
    values = tensor(range(low, high + 1), dtype, device)
    assert_exact("gcd", values[:, None], values)
    assert_exact("lcm", values[:, None], values, dtype=torch.uint16)


@every_dtype
def test_every_pair_of_edge_values(dtype, device):
    # Neighbours decide a pair's method, so each method also gets its own tensor.
    for bits in {min(bits, 8 * dtype.itemsize) for bits in (22, 32, 51, 64)}:
        values = tensor(edges(dtype, bits), dtype, device)
        assert_exact("gcd", values[:, None], values)


@pytest.mark.parametrize("bits", [(51, 13), (42, 22), (33, 31), (51, 22), (52, 12)], ids=str)
def test_edge_values_of_a_wide_and_a_narrow_operand(bits, device):
    wide, narrow = (tensor(edges(torch.uint64, n), torch.uint64, device) for n in bits)
    for name in ("gcd", "lcm") if sum(bits) <= 64 else ("gcd",):
        assert_exact(name, wide[:, None], narrow)
        assert_exact(name, narrow[:, None], wide)


@every_dtype
def test_random_values_of_every_two_widths(dtype, device):
    generator = np.random.default_rng(1)
    pairs = list(itertools.product(widths_of(dtype), repeat=2))
    a, b = (
        np.stack([random_tensor(generator, 200, dtype, pair[side]).numpy() for pair in pairs])
        for side in (0, 1)
    )
    assert_exact("gcd", tensor(a, dtype, device), tensor(b, dtype, device))


@every_dtype
def test_common_factors_of_every_width(dtype, device):
    draw, high = random.Random(2), bounds(dtype)[1]
    pairs = []
    for bits, _ in itertools.product(range(1, high.bit_length() + 1), range(130)):
        factor = draw.randrange(2 ** (bits - 1), 2**bits)
        pairs.append([factor * draw.randint(1, high // factor) for _ in range(2)])
    assert_exact("gcd", *columns(pairs, dtype, device))
    draw.shuffle(pairs)
    assert_exact("gcd", *columns(pairs, dtype, device))


@every_dtype
def test_the_longest_chains_of_remainders(dtype, device):
    # Quotients of 1 are the worst case for rounding down, and 2 for rounding to nearest. Large
    # ones are the worst for an estimate.
    pairs = []
    for quotient in (1, 2, 3, 10, 21, 1000, 2**20, 2**31):
        a, b = 1, 0
        while a <= bounds(dtype)[1]:
            pairs += [(a, b), (b, a), (a, a - b), (a, a - 1)]
            a, b = quotient * a + b, a
    assert_exact("gcd", *columns(pairs, dtype, device))


@pytest.mark.parametrize("position", [0, 47, 48, 767, 768, 3071, 3072, 9999])
def test_one_wide_value_among_small_ones(position, device):
    a = torch.arange(10_000, device=device)
    b = a.flip(0)
    a[position], b[position] = 3 * 2**59, -(2**61)
    assert_exact("gcd", a, b)


@every_dtype
def test_lcm_up_to_the_largest_value(dtype, device):
    draw, high = random.Random(3), bounds(dtype)[1]
    pairs = list(itertools.product(edges(dtype), repeat=2))
    for bits, _ in itertools.product(range(1, high.bit_length() + 1), range(50)):
        factor = draw.randrange(2 ** (bits - 1), 2**bits)
        a = draw.randint(1, high // factor) >> draw.randrange(64) % bits or 1
        pairs.append((factor * a, factor * (high // factor // a)))
    pairs = [pair for pair in pairs if math.lcm(*pair) <= high]
    for bits in (16, 22, 32, 64):
        narrow = [pair for pair in pairs if max(map(abs, pair)) < 2**bits]
        assert_exact("lcm", *columns(narrow, dtype, device))


@every_dtype
def test_lcm_raises_for_every_result_too_large(dtype, device):
    skip_where_overflow_asserts(device)
    high = bounds(dtype)[1]
    pairs = [(a, high // a + 1) for a in edges(dtype) if a > 1]
    pairs += random.Random(4).choices(list(itertools.product(edges(dtype), repeat=2)), k=300)
    for a, b in pairs:
        if math.lcm(a, b) > high:
            with pytest.raises(OverflowError, match=f"does not fit {name_of(dtype)}"):
                torch_ext.lcm(tensor([1, a], dtype, device), tensor([1, b], dtype, device))


@pytest.mark.parametrize("position", [0, 20_000, 49_999])
def test_lcm_raises_from_any_thread(position, device):
    skip_where_overflow_asserts(device)
    a = torch.ones(50_000, dtype=torch.int32, device=device)
    a[position] = 65537
    with pytest.raises(OverflowError):
        torch_ext.lcm(a, 65539)


@pytest.mark.parametrize("dtype", SIGNED, ids=name_of)
def test_the_most_negative_value(dtype, device):
    low = bounds(dtype)[0]
    a, b = tensor([low] * 4, dtype, device), tensor([6, -1, 0, low], dtype, device)
    assert torch_ext.gcd(a, b).tolist() == [2, 1, low, low]
    assert torch_ext.gcd(a, b, dtype=torch.uint64).tolist() == [2, 1, -low, -low]
    out = torch.empty(4, dtype=torch.uint64, device=device)
    assert torch_ext.gcd(a, b, out=out).tolist() == [2, 1, -low, -low]


@pytest.mark.parametrize(
    ("a", "b", "lcm"),
    [(-(2**31), 7, 15032385536), (65537, 65539, 4295229443), (-(2**31), 1, 2**31)],
)
def test_lcm_that_needs_int64(a, b, lcm, device):
    a, b = tensor([a], torch.int32, device), tensor([b], torch.int32, device)
    assert torch_ext.lcm(a, b, dtype=torch.int64).tolist() == [lcm]
    assert torch_ext.lcm(a, b, out=a.long()).tolist() == [lcm]
    if a.is_cpu:
        with pytest.raises(OverflowError):
            torch_ext.lcm(a, b)


@every_dtype
def test_a_python_int_on_either_side(dtype, device):
    values = tensor(edges(dtype), dtype, device)
    for number in (*bounds(dtype), 0, 1, 6):
        assert assert_exact("gcd", values, number).dtype == dtype
        assert assert_exact("gcd", number, values).dtype == dtype
    assert_exact("lcm", 6, tensor([0, 4, 9], dtype, device))


@pytest.mark.parametrize("bits", [20, 32, 64])
def test_an_operand_of_zeros_or_ones(bits, device):
    a = random_tensor(np.random.default_rng(6), 2000, torch.uint64, bits, device)
    for name, value in itertools.product(["gcd", "lcm"], [0, 1]):
        b = tensor([value] * 2000, torch.uint8, device)
        assert_exact(name, a, b)
        assert_exact(name, b, a)


@pytest.mark.parametrize("bits", [10, 30, 63])
@pytest.mark.parametrize("share", [0.01, 0.3, 0.7])
def test_operands_that_are_mostly_zeros(bits, share, device):
    rng = np.random.default_rng(7)
    a, b = (random_tensor(rng, 2500, torch.int64, bits, device) for _ in range(2))
    a, b = (x * torch.tensor(rng.random(2500) < share, device=device) for x in (a, b))
    assert_exact("gcd", a, b)
    assert_exact("lcm", a % 2**30, b % 2**30)


def test_every_pair_of_dtypes(device):
    generator = np.random.default_rng(5)
    for first, second in itertools.product([torch.bool, *INTEGERS], INTEGERS):
        a = random_tensor(generator, 70, first, device=device)
        b = random_tensor(generator, 70, second, device=device)
        promoted = np.promote_types(name_of(first), name_of(second))
        if promoted.kind == "f":
            assert_exact("gcd", a, b, dtype=torch.uint64)
        else:
            assert name_of(assert_exact("gcd", a, b).dtype) == promoted.name
            assert name_of(assert_exact("gcd", b, a).dtype) == promoted.name


@pytest.mark.parametrize("narrow", INTEGERS[:3] + INTEGERS[4:7], ids=name_of)
def test_a_narrower_result_never_wraps(narrow, device):
    high = bounds(narrow)[1]
    a = torch.tensor([high, 2**40], device=device)
    out = torch.empty(2, dtype=narrow, device=device)
    assert torch_ext.gcd(a, high, out=out).tolist() == [high, 1]
    if a.is_cpu:
        for options in ({"out": out}, {"dtype": narrow}):
            with pytest.raises(OverflowError, match=f"does not fit {name_of(narrow)}"):
                torch_ext.gcd(a[:1].expand(2) + 1, torch.zeros(2, dtype=narrow), **options)
