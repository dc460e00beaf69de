"""Random shapes, strides, dtypes and flags, against sequential references."""

import functools

import numpy as np
import pytest
import scan_reference as ref
import torch

import torch_ext


def cases(names):
    return [pytest.param(n, d, id=f"{n}-{d}") for n in names for d in ref.DTYPES[n]]


def draw_options(rng, length, device):
    offsets = ref.draw_offsets(rng, length, device) if rng.random() < 0.4 else None
    return {"reverse": rng.random() < 0.5, "offsets": offsets}


def check_accumulated(name, got, x, dim, options):
    exact = ref.accumulated(name, ref.widened(x), dim, **options)
    if not (got.is_floating_point() or got.is_complex()):
        assert np.array_equal(got.cpu().numpy(), exact.astype(got.cpu().numpy().dtype))
    elif name == "cumsum":
        ref.assert_rounds(got, exact, ref.accumulated(name, abs(ref.widened(x)), dim, **options))
    elif name == "cumprod":
        ref.assert_rounds(got, exact, abs(exact) * (1 + x.size(dim) / 64))
    else:
        with np.errstate(all="ignore"):
            condition = np.exp(
                ref.accumulated(name, ref.widened(x).real, dim, **options) - exact.real
            )
            if x.is_complex():  # The angle is defined up to whole turns.
                turns = np.round((ref.widened(got).imag - exact.imag) / (2 * np.pi))
                exact = exact + 2j * np.pi * turns
        ref.assert_rounds(got, exact, condition)


@pytest.mark.parametrize(("name", "dtype"), cases(ref.ACCUMULATING))
def test_accumulating_scans_match_the_reference(name, dtype, device):
    for rng in ref.draws(name, dtype, 25):
        shape, dim = ref.draw_shape(rng)
        x, _ = ref.scattered(rng, ref.draw_values(shape, dtype, device))
        options = {"exclusive": rng.random() < 0.5, **draw_options(rng, shape[dim], device)}
        got = getattr(torch_ext, name)(x, dim, **options)
        assert got.is_contiguous()
        assert got.dtype == (dtype if dtype in ref.FLOATS + ref.COMPLEX else torch.int64)
        check_accumulated(name, got, x, dim, options)


@pytest.mark.parametrize(("name", "dtype"), cases(ref.ACCUMULATING))
def test_out_gets_the_result_and_nothing_around_it_changes(name, dtype, device):
    if dtype == torch.bool:
        dtype = torch.uint8
    for rng in ref.draws(name, dtype, 8):
        shape, dim = ref.draw_shape(rng)
        values = ref.draw_values(shape, dtype, device)
        options = {"exclusive": rng.random() < 0.5, **draw_options(rng, shape[dim], device)}
        out, storage = ref.scattered(rng, values)
        x = out if rng.random() < 0.5 else ref.scattered(rng, values)[0]
        assert getattr(torch_ext, name)(x, dim, out=out, **options) is out
        check_accumulated(name, out, values, dim, options)
        out.copy_(torch.ones(shape, dtype=dtype))
        ref.assert_same_bits(storage, torch.ones_like(storage))


@pytest.mark.filterwarnings("ignore:Casting complex values to real")
@pytest.mark.parametrize("name", ["cumprod", "logcumsumexp"])
def test_dtype_casts_the_input_of_the_other_scans_first(name, device):
    for rng in ref.draws(name, "cast", 30):
        source, target = rng.choice(ref.DTYPES["cumprod"]), rng.choice(ref.DTYPES[name][1:])
        shape, dim = ref.draw_shape(rng)
        x, _ = ref.scattered(rng, (0.5 + torch.rand(shape)).to(source).to(device))
        got = getattr(torch_ext, name)(x, dim, dtype=target)
        assert got.dtype == target
        check_accumulated(name, got, x.cpu().to(target), dim, {})


@pytest.mark.filterwarnings("ignore:Casting complex values to real")
@pytest.mark.parametrize("source", ref.DTYPES["cumsum"], ids=str)
def test_dtype_casts_the_input_first(source, device):
    for rng in ref.draws("cast", source, 1):
        for target in ref.DTYPES["cumsum"][1:]:
            shape, dim = ref.draw_shape(rng)
            x, _ = ref.scattered(rng, (torch.rand(shape) * 100).to(source).to(device))
            got = torch_ext.cumsum(x, dim, dtype=target)
            assert got.dtype == target
            check_accumulated("cumsum", got, x.cpu().to(target), dim, {})


@pytest.mark.parametrize("name", ref.ACCUMULATING)
def test_random_overlaps_are_right_or_refused(name, device):
    for rng in ref.draws(name, "overlaps", 150):
        memory, shape = torch.rand(64, device=device), [rng.randint(1, 3) for _ in range(2)]
        views = [([rng.randrange(9) for _ in shape], rng.randrange(20)) for _ in range(2)]
        x, out = (memory.as_strided(shape, *view) for view in views)
        read, written = (torch.arange(64).as_strided(shape, *v).flatten().tolist() for v in views)
        scan, before, dim = getattr(torch_ext, name), x.clone(), rng.randrange(2)
        if len(set(written)) == out.numel() and (read == written or not {*read} & {*written}):
            check_accumulated(name, scan(x, dim, out=out), before, dim, {})
        else:
            with pytest.raises(RuntimeError, match=r"partly overlaps|share one memory location"):
                scan(x, dim, out=out)


@pytest.mark.parametrize(("name", "dtype"), cases(ref.EXTREMA))
def test_extrema_match_the_reference(name, dtype, device):
    for rng in ref.draws(name, dtype, 15):
        shape, dim = ref.draw_shape(rng)
        x = ref.draw_values(shape, dtype, "cpu")
        if rng.random() < 0.5:  # Many ties, and records that keep coming.
            x = torch.randint(-1, 2, shape).cumsum(dim).to(dtype)
        if dtype.is_floating_point:
            for special in (torch.nan, torch.inf, -torch.inf):
                x[torch.rand(shape) < rng.choice([0, 0.002, 0.3])] = special
        options = draw_options(rng, shape[dim], device)
        got = getattr(torch_ext, name)(ref.scattered(rng, x.to(device))[0], dim, **options)
        indices = ref.extremum_indices(name, ref.widened(x), dim, **options)
        assert got.values.dtype == dtype
        np.testing.assert_array_equal(got.indices.cpu().numpy(), indices)
        np.testing.assert_array_equal(
            ref.widened(got.values), np.take_along_axis(ref.widened(x), indices, dim)
        )


@pytest.mark.parametrize("dtype", ref.DTYPES["linear_scan"], ids=str)
def test_linear_scan_matches_a_loop(dtype, device):
    for rng in ref.draws("linear_scan", dtype, 25):
        shape, dim = ref.draw_shape(rng)
        options = draw_options(rng, shape[dim], device)
        b, _ = ref.scattered(rng, ref.draw_values(shape, dtype, device))
        gates = ref.draw_values([rng.choice([1, size, size]) for size in shape], dtype, device)
        a = rng.choice(
            [0.99, -0.5, 0, gates > 0 if not dtype.is_complex else 0.6 + 0.7j, *[None] * 4]
        )
        if a is None:
            a, _ = ref.scattered(rng, gates / (gates.abs() + 0.1))
        initial = per_segment = None
        if rng.random() < 0.6:
            sizes = list(shape)
            sizes[dim] = 1 if options["offsets"] is None else len(options["offsets"]) - 1
            initial = per_segment = ref.draw_values(sizes, dtype, device)
            if rng.random() < 0.5:
                initial = per_segment.select(dim, 0)
                per_segment = initial.unsqueeze(dim).expand(sizes)
            per_segment = ref.widened(per_segment)

        got = torch_ext.linear_scan(a, b, dim, initial=initial, **options)
        a, b = ref.widened(a) if torch.is_tensor(a) else np.array(a), ref.widened(b)
        sizes = None if initial is None else abs(per_segment)
        assert got.dtype == dtype
        ref.assert_rounds(
            got,
            ref.recurrence(a, b, dim, per_segment, **options),
            ref.recurrence(abs(a), abs(b), dim, sizes, **options),
        )


def test_linear_scan_promotes_mixed_dtypes(device):
    for rng in ref.draws("linear_scan", "mixed", 30):
        shape, dim = ref.draw_shape(rng)
        dtypes = [rng.choice(ref.FLOATS + ref.COMPLEX), *rng.sample(ref.DTYPES["cumprod"], 2)]
        rng.shuffle(dtypes)
        starts = [1 if d == dim % len(shape) else size for d, size in enumerate(shape)]
        a, b, initial = (
            ref.scattered(rng, (1.2 * torch.rand(sizes)).to(dtype).to(device))[0]
            for sizes, dtype in zip((shape, shape, starts), dtypes, strict=True)
        )
        got = torch_ext.linear_scan(a, b, dim, initial=initial)
        assert got.dtype == functools.reduce(torch.promote_types, dtypes)
        a, b, initial = (ref.widened(x.to(torch.complex128)) for x in (a, b, initial))
        exact = ref.recurrence(a, b, dim, initial)
        ref.assert_rounds(got, exact, abs(exact))


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "linear_scan"])
@pytest.mark.parametrize("shape", [(3000,), (600, 9)], ids=str)
def test_values_of_any_magnitude_match_the_reference(name, shape, device):
    x = torch.randn(shape, dtype=torch.float64)
    wild = torch.rand(shape) < 0.05
    if name == "logcumsumexp":
        x = torch.where(wild, x * 900, x + torch.linspace(-3000, 3000, x.numel()).view(shape))
        exact = ref.accumulated(name, ref.widened(x), 0)
        ref.assert_rounds(torch_ext.logcumsumexp(x.to(device), 0), exact, 1)
        return
    steps = torch.where(wild, torch.randint(-150, 150, shape), 0)
    x = x.sign() * (1 + x.abs() / 100) * 10.0 ** (steps - steps.roll(40, 0)).double()
    if name == "linear_scan":
        a, b = x.abs(), x.flip(0).abs()
        exact = ref.recurrence(ref.widened(a), ref.widened(b), 0)
        ref.assert_rounds(torch_ext.linear_scan(a.to(device), b.to(device), 0), exact, 50 * exact)
    else:
        check_accumulated(name, getattr(torch_ext, name)(x.to(device), 0), x, 0, {})


@pytest.mark.parametrize(
    "shape", [(300_001,), (3, 100_003), (70_001, 3), (5000, 70), (300, 1100)], ids=str
)
@pytest.mark.parametrize("segmented", [False, True])
def test_inputs_large_enough_to_share_out_match_the_reference(shape, segmented, device):
    for rng in ref.draws("large", shape, 2):
        dim = shape.index(max(shape)) if shape[-1] < 1000 else rng.choice([0, -1])
        x = torch.randn(shape, device=device)
        offsets = ref.draw_offsets(rng, shape[dim] // 50, device) * 50 if segmented else None
        if segmented:
            offsets[-1] = shape[dim]
        options = {"reverse": rng.random() < 0.5, "offsets": offsets}
        check_accumulated("cumsum", torch_ext.cumsum(x, dim, **options), x, dim, options)
        indices = torch_ext.cummax(x, dim, **options).indices.cpu().numpy()
        assert np.array_equal(
            indices, ref.extremum_indices("cummax", x.cpu().numpy(), dim, **options)
        )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    "shape", [(0,), (1,), (1000,), (100_000,), (3, 40), (0, 4), (2, 0)], ids=str
)
def test_lengths_become_offsets(shape, dtype, device):
    lengths = torch.randint(0, 1000, shape, dtype=dtype)
    expected = np.insert(np.cumsum(lengths.numpy(), -1), 0, 0, -1)
    offsets = torch_ext.lengths_to_offsets(lengths.to(device))
    assert offsets.dtype == dtype
    assert np.array_equal(offsets.cpu().numpy(), expected)
