"""`reset`: boundaries that differ from line to line."""

import itertools
import math

import pytest
import scan_reference as ref
import torch
from torch.testing import assert_close

import torch_ext

SCANS = pytest.mark.parametrize("name", list(ref.DTYPES))


def draw_reset(rng, shape, device):
    """Any density, sometimes broadcast, with any strides."""
    shape = [size if rng.random() < 0.8 else 1 for size in shape][rng.random() < 0.2 :]
    mask = torch.rand(shape) < rng.choice([0, 0.003, 0.02, 0.3, 1])
    return ref.scattered(rng, mask.to(device))[0] if shape else mask.to(device)


def as_offsets(mask, reverse, offsets):
    """The boundaries of one line."""
    cuts = (mask.nonzero().flatten() + reverse).tolist() + offsets
    return torch.tensor(sorted({0, *cuts, len(mask)}), device=mask.device)


def compare_with_offsets(name, device, assert_same):
    """Offsets are tested against sequential references, and have the bits of a segment alone."""
    for rng in ref.draws(name, "reset", 40):
        shape, dim = ref.draw_shape(rng)
        dtype = rng.choice([torch.float32, torch.float64, rng.choice(ref.DTYPES[name])])
        x = ref.scattered(rng, ref.draw_values(shape, dtype, device))[0]
        reset, reverse = draw_reset(rng, shape, device), rng.random() < 0.5
        offsets = ref.draw_offsets(rng, shape[dim], device) if rng.random() < 0.3 else None
        options = {"reverse": reverse}
        if name in ref.ACCUMULATING:
            options["exclusive"] = rng.random() < 0.4
        got = ref.call(name, x, dim, reset=reset, offsets=offsets, **options)

        got, x, reset = (
            t.expand(shape).movedim(dim, -1).reshape(-1, shape[dim]) for t in (got, x, reset)
        )
        for line in {0, len(x) - 1, *rng.choices(range(len(x)), k=4)}:
            cuts = as_offsets(reset[line], reverse, [] if offsets is None else offsets.tolist())
            assert_same(got[line], ref.call(name, x[line], 0, offsets=cuts, **options))


@SCANS
@pytest.mark.cpu_only
def test_a_segment_has_the_bits_that_it_has_alone(name):
    compare_with_offsets(
        name, "cpu", lambda a, b: assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    )


@SCANS
def test_each_line_is_cut_where_its_mask_says(name, device):
    def assert_same(got, expected):
        is_exact = not (got.is_floating_point() or got.is_complex())
        tolerance = 0 if is_exact else 64 * torch.finfo(got.dtype).eps
        assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)

    compare_with_offsets(name, device, assert_same)


@pytest.mark.parametrize("name", ref.EXTREMA)
def test_indices_still_count_from_the_start(name, device):
    x = torch.randn(5, 300, device=device)
    reset = torch.rand(x.shape, device=device) < 0.05
    values, indices = getattr(torch_ext, name)(x, 1, reset=reset)
    positions = torch.arange(300, device=device).expand(5, -1)
    assert torch.equal(x.gather(1, indices), values)
    assert (indices >= (positions * reset).cummax(1).values).all()


@SCANS
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(3, 700), (40, 90)], ids=str)
def test_a_nan_stays_in_its_segment_in_values_and_gradients(name, reverse, shape, device):
    x = (0.5 + torch.rand(shape, device=device) / 2).requires_grad_()
    reset = torch.rand(shape, device=device) < 0.03
    segment = torch_ext.cumsum(reset, 1, reverse=reverse)
    spot = torch.zeros_like(reset).scatter_(
        1, torch.randint(shape[1], (shape[0], 1)).to(device), True
    )
    elsewhere = segment != segment[spot][:, None]

    def run(x, weights):
        y = ref.call(name, x, 1, reverse=reverse, reset=reset)
        return y[elsewhere], torch.autograd.grad(y, x, weights)[0][elsewhere]

    weights = torch.rand(shape, device=device)
    spoiled = x.detach().masked_fill(spot, math.nan).requires_grad_()
    assert_close(run(spoiled, weights.masked_fill(spot, math.nan)), run(x, weights))


def test_the_gate_at_a_reset_is_ignored_and_so_is_the_initial_state(device):
    a = torch.tensor([math.nan, 2, math.inf, 2], device=device, requires_grad=True)
    b = torch.tensor([1.0, 1, 5, 1], device=device, requires_grad=True)
    initial = torch.tensor(math.nan, device=device, requires_grad=True)
    reset = torch.tensor([True, False, True, False], device=device)
    h = torch_ext.linear_scan(a, b, 0, initial=initial, reset=reset)
    assert h.tolist() == [1, 3, 5, 11]
    h.backward(torch.tensor([1, 1, math.inf, 1], device=device))
    assert a.grad.tolist() == [0, 1, 0, 5]
    assert b.grad.tolist() == [3, 1, math.inf, 1]
    assert initial.grad == 0


@SCANS
@pytest.mark.once
def test_derivatives(name, device):
    reset = torch.tensor([[1, 0, 0, 1, 0], [0, 0, 1, 0, 1]], device=device).bool()
    for reverse, offsets in itertools.product([False, True], [None, [0, 2, 2, 5]]):
        options = {"reverse": reverse, "offsets": offsets and torch.tensor(offsets, device=device)}
        x = torch.rand(2, 5, dtype=torch.float64, device=device)
        ref.check_derivatives(lambda x, o=options: ref.call(name, x, 1, reset=reset, **o), x)


@SCANS
@pytest.mark.once
def test_vmap_over_the_mask_alone_or_with_the_values(name, device):
    def scan(x, reset):
        return ref.call(name, x, 0, reset=reset)

    x, reset = torch.rand(4, 6, 3, device=device), torch.rand(4, 6, 1, device=device) < 0.4
    assert_close(torch.vmap(scan)(x, reset), torch.stack(list(map(scan, x, reset))))
    for masks in (reset, reset[:, 0, 0]):
        expected = torch.stack([scan(x[0], mask) for mask in masks])
        assert_close(torch.vmap(scan, (None, 0))(x[0], masks), expected)


@SCANS
@pytest.mark.once
@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 1)], ids=str)
def test_edge_shapes(name, shape, device):
    x = torch.rand(shape, device=device, requires_grad=True)
    y = ref.call(name, x, -1, reset=torch.tensor(True))
    assert_close(y, x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.ones_like(x))
