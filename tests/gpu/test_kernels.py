"""The edges of the GPU's tiles, and the promises that are stronger there. For every device."""

import itertools
import random

import pytest
import torch

import torch_ext
from torch_ext._extension import build_info

pytestmark = pytest.mark.skipif(len(build_info.families) < 4, reason="this build leaves out ops")

# With the length of a thread's run.
SUMS = {torch.float32: 55, torch.bfloat16: 110, torch.int32: 55, torch.int64: 33, torch.int8: 110}


def placed(x, skipped):
    """A copy that starts `skipped` elements into its storage and ends with it."""
    return x.new_empty(skipped + x.numel())[skipped:].view(x.shape).copy_(x)


def assert_exact_sum(x, dim, reverse=False, out=None):
    flipped = [dim] if reverse else []
    expected = x.cpu().long().flip(flipped).cumsum(dim).flip(flipped).to(x.dtype)
    got = torch_ext.cumsum(x, dim, reverse=reverse, dtype=x.dtype, out=out)
    assert torch.equal(got.cpu(), expected), (x.shape, x.stride(), x.storage_offset(), reverse)


@pytest.mark.parametrize("dtype", SUMS, ids=str)
def test_lengths_around_runs_and_tiles(dtype, device):
    rng = random.Random(0)
    for runs, more, inner in itertools.product([1, 2, 3, 8, 64, 256, 512], [-1, 0, 1], [1, 3, 40]):
        length = runs * SUMS[dtype] + more
        if length * inner <= 40_000:
            outer = rng.randint(1, 40_000 // (length * inner))
            x = torch.randint(-9, 10, (outer, length, inner)).to(device, dtype)
            assert_exact_sum(x, 1, reverse=rng.random() < 0.5)


@pytest.mark.parametrize("dtype", SUMS, ids=str)
@pytest.mark.parametrize("shape", [(1, 700, 1), (9, 301, 1), (70, 3, 1), (1, 9, 1101)], ids=str)
def test_every_misalignment_of_input_and_output(shape, dtype, device):
    x = torch.randint(-9, 10, shape).to(device, dtype)
    skips = range(16 // dtype.itemsize)
    for first, second in [*zip(skips, skips, strict=True), *zip(skips, skips[::-1], strict=True)]:
        storage = x.new_full((second + x.numel() + 16,), 77)
        out = storage[second:-16].view(shape)
        assert_exact_sum(placed(x, first), 1, reverse=first % 3 == 0, out=out)
        assert (storage[:second] == 77).all() and (storage[-16:] == 77).all()


def test_many_dimensions_that_do_not_merge(device):
    x = torch.randint(-9, 10, (3, 4, 3, 5, 3, 40), device=device)[1:, 1:, 1:, 1:, 1:, 1:]
    for dim in range(x.dim()):
        assert_exact_sum(x.permute(3, 0, 5, 1, 4, 2), dim)


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp"])
@pytest.mark.parametrize("shape", [(9000, 3), (700, 45), (12, 900)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_bits_do_not_depend_on_axis_alignment_or_direction(name, shape, dtype, device):
    scan = getattr(torch_ext, name)
    x = (1 + torch.randn(shape, dtype=dtype) / 50).to(device)
    expected = scan(x, 0)
    assert torch.equal(scan(placed(x, 1), 0), expected)
    assert torch.equal(scan(x.t(), 1).t(), expected)
    assert torch.equal(scan(x.t().contiguous(), 1).t(), expected)
    assert torch.equal(scan(x[:, 1], 0), expected[:, 1])
    assert torch.equal(scan(x.flip(0), 0, reverse=True).flip(0), expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_long_stretches_of_empty_segments(reverse, device):
    counts = torch.tensor([3000, 1, 5000, 2, 4000])
    offsets = torch.tensor([0, 5, 6, 40, 100]).repeat_interleave(counts).to(device)
    initial = torch.arange(len(offsets) - 1.0, device=device)
    zeros = torch.zeros(100, device=device)
    h = torch_ext.linear_scan(1, zeros, 0, initial=initial, reverse=reverse, offsets=offsets)
    assert torch.equal(h, initial.repeat_interleave(offsets.diff()))


def tree(combine, leaves):
    while len(leaves) > 1:
        pairs = [combine(*leaves[i : i + 2]) for i in range(0, len(leaves) - 1, 2)]
        leaves = pairs + leaves[2 * len(pairs) :]
    return leaves[0]


COMBINE = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
RANKS_AND_COUNTS = [(1, 5), (2, 1), (3, 1100), (4, 7), (7, 64), (13, 33), (64, 8), (71, 3)]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int64], ids=str)
def test_integers_reduce_across_ranks(dtype, device):
    for shape, (op, combine) in itertools.product(RANKS_AND_COUNTS, (COMBINE | BITWISE).items()):
        x = torch.randint(-(2**62), 2**62, shape).to(dtype)
        got = torch.ops.torch_ext.reduce_ranks(placed(x.to(device), shape[0] % 3), op)
        assert torch.equal(got.cpu(), tree(combine, list(x)))


@pytest.mark.parametrize("ranks", [16, 17, 32_767, 32_768])
def test_the_stack_of_subtrees_holds_any_number_of_ranks(ranks, device):
    x = torch.randint(1000, (ranks, 5))
    assert torch.equal(torch.ops.torch_ext.reduce_ranks(x.to(device)).cpu(), x.sum(0))


@pytest.mark.parametrize("bits", [31, 32, 33])
def test_int64_gcd_and_lcm_on_either_side_of_32_bits(bits, device):
    factor = torch.randint(1, 2**12, (2000,))
    a, b = (torch.randint(2 ** (bits - 1), 2**bits, (2000,)) // factor * factor for _ in range(2))
    a[:4], b[:4] = torch.tensor([0, 1, -1, 1]) * (2**bits - 1), torch.tensor([0, 0, 1, 2**20])
    gcd = torch.gcd(a, b)
    assert torch.equal(torch_ext.gcd(a.to(device), b.to(device)).cpu(), gcd)
    b //= 16
    assert torch.equal(torch_ext.lcm(a.to(device), b.to(device)).cpu()[1:], torch.lcm(a, b)[1:])


@pytest.mark.parametrize(
    "dtype",
    [torch.float8_e4m3fn, torch.float8_e5m2, torch.half, torch.bfloat16, torch.float, torch.double],
    ids=str,
)
def test_floats_reduce_across_ranks_in_the_fixed_tree(dtype, device):
    for shape, op in itertools.product(RANKS_AND_COUNTS, [*COMBINE, "AVG", "PREMUL_SUM"]):
        x = torch.where(torch.rand(shape) < 0.003, torch.nan, torch.randn(shape).double() / 3)
        x, factor = x.to(dtype), 0.3 if op == "PREMUL_SUM" else 1.0
        wide = (x if dtype.itemsize == 8 else x.float()) * factor
        total = tree(COMBINE.get(op, torch.add), list(wide)) / (shape[0] if op == "AVG" else 1)
        got = torch.ops.torch_ext.reduce_ranks(placed(x.to(device), shape[0] % 3), op, factor).cpu()
        is_nan = total.isnan()
        assert torch.equal(got.double().isnan(), is_nan)
        assert torch.equal(got.double()[~is_nan], total.to(dtype).double()[~is_nan])
        if dtype.itemsize == 2:
            nan_bits = 0x7E00 if dtype == torch.half else 0x7FC0
            assert (got.view(torch.int16)[is_nan] == nan_bits).all()
