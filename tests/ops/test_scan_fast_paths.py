"""The CPU's shortcuts and ways to divide the work, none of which may show in a result's bits."""

import itertools

import pytest
import scan_reference as ref
import torch
from torch import inf, nan

import torch_ext

pytestmark = pytest.mark.cpu_only
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]
SCANS = pytest.mark.parametrize(
    ("name", "dtype"), list(itertools.product([*ref.ACCUMULATING, "linear_scan"], DTYPES)), ids=str
)


def assert_same(a, b):
    """The same bits, but for those of NaN."""
    a, b = (torch.view_as_real(x) if x.is_complex() else x for x in (a, b))
    ref.assert_same_bits(*(torch.where(x.isnan(), 7, x) for x in (a, b)))


def awkward_values(rng, shape, dtype):
    x = torch.randn(shape, dtype=dtype)
    decades = rng.choice([0, 0, 4, 13, 30])
    if decades:
        x = x.sgn() * 10 ** (-decades * torch.rand(shape))
    tiny, huge = torch.finfo(dtype).tiny, torch.finfo(dtype).max
    for special in rng.sample([0, 0, -0.0, inf, -inf, nan, 200, -900, tiny / 8, huge, 1e30], 2):
        x[torch.rand(shape) < rng.choice([0, 0.0005, 0.02, 0.9 * (special == 0)])] = special
    return x


def scan(name, inputs, dim, **options):
    return getattr(torch_ext, name)(*inputs, dim, return_final=True, **options)


def draw_inputs(rng, name, shape, dtype):
    return [awkward_values(rng, shape, dtype) for _ in range(1 + (name == "linear_scan"))]


@SCANS
def test_a_line_has_the_same_bits_whichever_path_its_neighbours_force(name, dtype):
    for rng in ref.draws(name, dtype, 30):
        lines, length = rng.choice([(90, rng.randint(2, 12)), (16, 100), (6, 300), (3, 2500)])
        inputs = draw_inputs(rng, name, (lines, length), dtype)
        options = {"reverse": rng.random() < 0.3}
        if name != "linear_scan":
            options["exclusive"] = rng.random() < 0.3
        if rng.random() < 0.5:
            options["reset"] = torch.rand(length) < rng.choice([0.001, 0.02, 0.3])
        rows = scan(name, inputs, 1, **options)
        alone = scan(name, [x[-1] for x in inputs], 0, **options)

        # Every other column holds values that no fast path takes.
        wide = torch.promote_types(dtype, torch.float64)
        columns = [
            torch.stack([x.t().to(wide), torch.full(x.t().shape, 1e300, dtype=wide)], 2)
            for x in inputs
        ]
        if "reset" in options:
            options["reset"] = options["reset"][:, None, None]
        general = scan(name, columns, 0, **options)
        assert_same(rows[0], general[0][..., 0].t().to(dtype))
        assert_same(rows[1], general[1][..., 0])
        assert_same(alone[0], rows[0][-1])
        assert_same(alone[1], rows[1][-1])
        if "reset" not in options:
            assert_same(getattr(torch_ext, name)(*inputs, 1, **options), rows[0])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *itertools.product([*ref.ACCUMULATING, "linear_scan"], [torch.float32, torch.complex128]),
        *itertools.product(["cumsum", "cumprod", "cummax"], [torch.int64, torch.float64]),
    ],
    ids=str,
)
def test_a_mask_gives_the_bits_of_offsets_in_any_layout(name, dtype, threads):
    large = [([150_000], 0), ([2, 40_000], 1), ([9000, 7], 0), ([700, 130], 0), ([300, 9, 10], 1)]
    for i, rng in enumerate(ref.draws(name, dtype, 30)):
        threads(rng.choice([1, 2, 3]))
        shape, dim = large[i % 5] if i < 10 else ref.draw_shape(rng)
        x = ref.draw_values(shape, dtype, "cpu")
        if x.is_floating_point() or x.is_complex():
            x = x.sgn() * (1 + torch.rand(shape) / 100)
        mask_shape = [size if rng.random() < 0.8 else 1 for size in shape]
        reset, _ = ref.scattered(rng, torch.rand(mask_shape) < rng.choice([2e-5, 1e-3, 0.02, 0.5]))
        reverse = rng.random() < 0.5
        got = ref.call(name, ref.scattered(rng, x)[0], dim, reset=reset, reverse=reverse)

        got, x, reset = (t.movedim(dim, -1) for t in (got, x, reset.expand(shape)))
        starts = (reset.flip(-1) if reverse else reset).clone(memory_format=torch.contiguous_format)
        starts[..., 0] = True
        offsets = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([x.numel()])])
        line = (x.flip(-1) if reverse else x).flatten()
        expected = ref.call(name, line, 0, offsets=offsets).view(x.shape)
        assert_same(got, expected.flip(-1) if reverse else expected)


@pytest.mark.parametrize("name", list(ref.DTYPES))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_line_of_short_segments_is_right_where_its_rows_overlap(
    name, dtype, reverse, threads
):
    def results(x, **options):
        if name == "linear_scan":
            return [torch_ext.linear_scan(x, x.flip(0), 0, reverse=reverse, **options)]
        result = getattr(torch_ext, name)(x, 0, reverse=reverse, **options)
        return list(result) if name in ref.EXTREMA else [result]

    for count, length, mean in [(1, 4500, 3), (1, 9001, 60), (3, 120_000, 60)]:
        threads(count)
        x, reset = torch.randn(length).to(dtype), torch.rand(length) < 1 / mean
        x[::501] = nan
        offsets = torch.cat(
            [torch.tensor([0, 0]), reset.nonzero()[:, 0], torch.tensor([length] * 2)]
        )
        columns = x[:, None].repeat(1, 2)
        for options, per_row in [
            ({"offsets": offsets},) * 2,
            ({"reset": reset}, {"reset": reset[:, None]}),
        ]:
            for got, expected in zip(
                results(x, **options), results(columns, **per_row), strict=True
            ):
                assert_same(got, expected[:, 0])
