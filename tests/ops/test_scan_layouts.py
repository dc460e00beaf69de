"""Every small shape, at which vectors have spare lanes or steps, and every way to share a line."""

import itertools

import pytest
import scan_reference as ref
import torch
from scan_reference import assert_same_bits

import torch_ext

pytestmark = pytest.mark.cpu_only
SIZES = (*range(1, 10), 13, 17)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.float32, *ref.COMPLEX], ids=str)
def test_small_shapes_write_their_output_and_nothing_else(dtype, reverse):
    for outer, length, inner in itertools.product([1, 3, 11], (*SIZES, 35), SIZES):
        x = torch.randint(-9, 10, (outer, length, inner)).to(dtype)
        expected = (x.flip(1).cumsum(1).flip(1) if reverse else x.cumsum(1)).to(dtype)
        for in_place in (False, True):
            storage = torch.full((x.numel() + 32,), 1000, dtype=dtype)
            out = storage[16:-16].view_as(x)
            torch_ext.cumsum(out.copy_(x) if in_place else x, 1, reverse=reverse, out=out)
            assert torch.equal(out, expected), x.shape
            assert (storage == 1000).sum() == 32, x.shape


@pytest.mark.parametrize("name", list(ref.DTYPES))
@pytest.mark.parametrize("reverse", [False, True])
def test_each_of_many_small_matrices_has_the_bits_that_it_has_alone(name, reverse):
    for shape in [(700, 5, 3), (300, 9, 10), (40, 37, 8)]:
        x = torch.randn(shape, dtype=torch.float64)
        for offsets in (None, torch.tensor([0, 2, 2, shape[1]])):
            batch = ref.call(name, x, 1, reverse=reverse, offsets=offsets)
            for i in (0, shape[0] // 2, -1):
                assert_same_bits(
                    batch[i], ref.call(name, x[i], 0, reverse=reverse, offsets=offsets)
                )


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(150_003,), (40_001, 3)], ids=str)
def test_threads_that_share_a_line_find_their_segments(shape, reverse, count, threads):
    threads(count)
    x = torch.randint(-50, 51, shape).cumsum(0)
    for cuts in (0, 3, 40, 700):
        inner = torch.randint(shape[0], (cuts,)).sort().values.tolist()
        options = {"reverse": reverse, "offsets": torch.tensor([0, *inner, shape[0]])}
        sums = ref.accumulated("cumsum", x.numpy(), 0, exclusive=True, **options)
        assert (torch_ext.cumsum(x, 0, exclusive=True, **options).numpy() == sums).all()
        indices = ref.extremum_indices("cummax", x.numpy(), 0, **options)
        assert (torch_ext.cummax(x.float(), 0, **options).indices.numpy() == indices).all()
