"""What a result's bits may and may not depend on."""

import itertools

import pytest
import scan_reference as ref
import torch
from scan_reference import assert_same_bits, call

import torch_ext

# Doubles, whose outputs hide no change in the order of operations.
ROUNDING = pytest.mark.parametrize(
    ("name", "dtype"),
    list(itertools.product([*ref.ACCUMULATING, "linear_scan"], [torch.float64, torch.complex128])),
    ids=str,
)


def values(shape, dtype, device="cpu"):
    """Magnitudes near one keep products in range; outliers take the operators' slow paths."""
    x = torch.randn(shape, dtype=dtype)
    x = x / x.abs() * (1 + torch.randn(shape, dtype=torch.float64) / 50)
    outliers = torch.rand(shape)
    return torch.where(outliers < 0.002, x * 1e-9, torch.where(outliers > 0.993, x * 300, x)).to(
        device
    )


@ROUNDING
def test_a_row_has_the_same_bits_alone_and_in_a_batch(name, dtype, device):
    for rows, length in [(2, 9000), (40, 700), (900, 21)]:
        batch = values((rows, length), dtype, device)
        assert_same_bits(call(name, batch[-1:], 1), call(name, batch, 1)[-1:])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_a_subnormal_gradient_has_the_same_bits_beside_a_huge_one(dtype, device):
    x = values((2, 300), dtype, device)
    x = x / x.abs() * (1 + torch.randn(300, dtype=torch.float64, device=device) / 100)
    x[:, 0] *= 2.0**-1023
    x.requires_grad_()
    grad = values((2, 300), dtype, device) / 8
    beside_huge = grad * torch.tensor([[1], [2.0**500]], dtype=torch.float64, device=device)
    gradients = [torch.autograd.grad(call("cumprod", x, 1), x, g)[0] for g in (grad, beside_huge)]
    assert_same_bits(gradients[0][0], gradients[1][0])


@ROUNDING
def test_an_output_does_not_depend_on_what_follows(name, dtype, device):
    x = values((20_000,), dtype, device)
    whole = call(name, x, 0)
    for length in (1, 5, 8, 100, 256, 300, 4097, 17_000):
        assert_same_bits(call(name, x[:length], 0), whole[:length])


@ROUNDING
def test_two_runs_give_the_same_bits(name, dtype, device):
    x = values((100_000,), dtype, device)
    assert_same_bits(call(name, x, 0), call(name, x, 0))


@pytest.mark.cpu_only
@ROUNDING
def test_bits_do_not_depend_on_strides_axis_or_direction(name, dtype):
    for rng in ref.draws(name, dtype, 12):
        shape, dim = ref.draw_shape(rng)
        x = values(shape, dtype)
        options = {"exclusive": True} if name != "linear_scan" and rng.random() < 0.5 else {}
        expected = call(name, x.movedim(dim, -1).contiguous(), -1, **options).movedim(-1, dim)
        assert_same_bits(call(name, ref.scattered(rng, x)[0], dim, **options), expected)
        assert_same_bits(call(name, x.flip(dim), dim, reverse=True, **options).flip(dim), expected)


@pytest.mark.cpu_only
@ROUNDING
@pytest.mark.parametrize("shape", [(100_001,), (30_000, 3), (700, 200), (320, 1100)], ids=str)
def test_bits_do_not_depend_on_threads(name, dtype, shape, threads):
    x = values(shape, dtype)
    offsets = torch.tensor([0, 3, 3, 301, shape[0] - 5, shape[0]])
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append(
            torch.stack([call(name, x, 0), call(name, x, 0, reverse=True, offsets=offsets)])
        )
    assert_same_bits(results[0], results[1])
    assert_same_bits(results[0], results[2])


@pytest.mark.cpu_only
@ROUNDING
@pytest.mark.parametrize("shape", [(6000,), (6000, 5)], ids=str)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_segment_has_the_bits_that_it_has_alone(name, dtype, shape, reverse):
    x = values(shape, dtype)
    bounds = [0, 0, 1, 14, 14, 270, 271, 900, 5003, 6000, 6000]
    alone = [call(name, x[a:b], 0, reverse=reverse) for a, b in itertools.pairwise(bounds)]
    assert_same_bits(
        call(name, x, 0, reverse=reverse, offsets=torch.tensor(bounds)), torch.cat(alone)
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", ref.FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(100_000,), (3000, 11)], ids=str)
def test_sums_never_decrease_and_a_zero_repeats_the_output(dtype, shape):
    x = (torch.rand(shape, dtype=torch.float64) ** 8 * (torch.rand(shape) < 0.7)).to(dtype)
    y = torch_ext.cumsum(x, 0)
    assert (y[1:] >= y[:-1]).all()
    assert (y[1:] == y[:-1])[x[1:] == 0].all()
    assert_same_bits(torch_ext.cumsum(x, 0, exclusive=True)[1:], y[:-1])


@pytest.mark.cpu_only
def test_every_thread_treats_denormals_as_the_caller_does(threads):
    threads(2)
    x = torch.full((64, 2000), 1e-42)
    assert torch_ext.cumsum(x, 1).all()  # This also starts the threads, before the setting changes.
    if not torch.set_flush_denormal(True):
        pytest.skip("torch cannot flush denormals on this processor")
    try:
        flushed = torch_ext.cumsum(x, 1)
    finally:
        torch.set_flush_denormal(False)
    assert not flushed.any()
    assert torch_ext.cumsum(x, 1).all()


@pytest.mark.cpu_only
def test_sums_follow_the_documented_order_on_every_instruction_set():
    x = torch.randn(4096, dtype=torch.float64)
    expected = [0.0]
    for tile in x.view(-1, 32).tolist():
        prefix = expected[-1]
        expected += [prefix + total for total in itertools.accumulate(tile)]
    assert torch_ext.cumsum(x, 0).tolist() == expected[1:]
