"""gcd and lcm read and write any layout, and touch nothing else."""

import math
import random

import numpy as np
import pytest
import torch
from gcd_reference import (
    INTEGERS,
    assert_exact,
    assert_holds,
    bounds,
    exact,
    integers_of,
    name_of,
    random_tensor,
)

import torch_ext

SENTINEL = 77


@pytest.fixture
def draw(device):
    generator = np.random.default_rng(0)
    return lambda *shape, dtype=torch.int32, bits=64: random_tensor(
        generator, shape, dtype, bits, device
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64], ids=name_of)
def test_every_tail_and_misalignment(dtype, draw):
    a, b = draw(3200, dtype=dtype), draw(3200, dtype=dtype)
    expected = torch.from_numpy(np.gcd(a.cpu().numpy(), b.cpu().numpy()))
    for length in (*range(132), 767, 768, 769, 3071, 3072, 3073):
        window = slice(length % 17, length % 17 + length)
        buffer = torch.full_like(a, SENTINEL)
        torch_ext.gcd(a[window], b[window], out=buffer[window])
        wanted = torch.full_like(expected, SENTINEL)
        wanted[window] = expected[window]
        assert torch.equal(buffer.cpu(), wanted)


LAYOUTS = {
    "empty": lambda draw: (draw(3, 0, 2), draw(1, 2)),
    "0-d": lambda draw: (draw(), draw()),
    "outer": lambda draw: (draw(131, 1), draw(101)),
    "short rows": lambda draw: (draw(3001, 3), draw(3)),
    "long rows": lambda draw: (draw(3, 4001)[:, 1:], draw(3, 1)),
    "stepped": lambda draw: (draw(14002)[::2], draw(21003)[::3]),
    "one transposed": lambda draw: (draw(131, 101), draw(101, 131).T),
    "both transposed": lambda draw: (draw(101, 131).T, draw(101, 131).T),
    "channels last": lambda draw: (draw(2, 19, 21, 33), draw(2, 21, 33, 19).permute(0, 3, 1, 2)),
    "expanded": lambda draw: (draw(1).expand(50, 70), draw(50, 1).expand(50, 70)),
    "windows": lambda draw: (draw(200).unfold(0, 50, 3), draw(51, 50)),
    "two short dimensions": lambda draw: (draw(1500, 2, 1), draw(1500, 1, 2)),
    "9 dimensions": lambda draw: (draw(*[3] * 9), draw(*[3] * 9).permute(*range(8, -1, -1))),
    "14 dimensions": lambda draw: (draw(*[2, 1] * 7), draw(*[1, 2] * 7)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(layout, draw):
    a, b = LAYOUTS[layout](draw)
    assert_exact("gcd", a, b)
    assert_exact("lcm", b, a, dtype=torch.int64)


@pytest.mark.parametrize("count", [1, 3])
def test_large_operands_on_any_number_of_threads(count, draw, threads):
    threads(count)
    a, b = draw(901, 1202, dtype=torch.int16, bits=15), draw(601, 901, bits=4)
    for first, second in [(a[:, ::2], b.T), (a[:, :601], b[:, 0]), (a, b[0, 0])]:
        expected = np.gcd(first.cpu().numpy(), second.cpu().numpy())
        assert np.array_equal(torch_ext.gcd(first, second, dtype=torch.int32).cpu(), expected)


def test_more_dimensions_than_numpy_has(draw):
    a, b = draw(6), draw(6)
    result = torch_ext.gcd(a.view(6, *[1] * 70), b)
    assert result.shape == (6, *[1] * 69, 6)
    assert_holds(result.view(6, 6), exact("gcd", a[:, None], b))


@pytest.mark.parametrize("layout", ["outer", "one transposed", "both transposed", "channels last"])
def test_the_result_has_the_strides_of_torch(layout, draw):
    a, b = LAYOUTS[layout](draw)
    assert torch_ext.gcd(a, b).stride() == (a + b).stride()
    assert torch_ext.gcd(b, a).stride() == (b + a).stride()


def test_out_may_be_an_input(draw):
    a, b = draw(90, 110, dtype=torch.int64, bits=30), draw(110, 90).T
    assert assert_exact("lcm", a, b, out=a) is a
    assert assert_exact("gcd", a, b, out=b) is b
    assert_exact("gcd", b, b, out=b)
    assert_exact("gcd", b[::2], 12, out=b[::2])


def test_out_may_lie_between_the_elements_of_an_input(draw):
    table = draw(3000, 3)
    inputs = table[:, :2].clone()
    assert_exact("gcd", table[:, 0], table[:, 1], out=table[:, 2])
    assert torch.equal(table[:, :2], inputs)


def test_an_empty_out_is_resized(draw):
    assert_exact("gcd", draw(4, 1), draw(5), out=draw(0).clone())


def test_a_0d_cpu_tensor_meets_any_device(draw):
    a, number = draw(100), torch.tensor(-(2**40) * 15)
    assert assert_exact("gcd", a, number).device == a.device
    assert assert_exact("gcd", number, a).dtype == a.dtype
    assert_exact("gcd", 12, 18, out=draw())


def random_view(chance, generator, shape, dtype, bits, device):
    """Returns a permuted, stepped and offset view, and the tensor that it looks into."""
    order = (
        chance.sample(range(len(shape)), len(shape)) if chance.random() < 0.5 else range(len(shape))
    )
    cuts = [(0, 1)] * len(shape)
    for _ in range(chance.randrange(3) if shape else 0):
        cuts[chance.randrange(len(shape))] = chance.randrange(3), chance.randint(1, 3)
    sizes = [start + shape[dim] * step for dim, (start, step) in zip(order, cuts, strict=True)]
    base = random_tensor(generator, sizes, dtype, bits, device)
    view = base[tuple(slice(start, None, step) for start, step in cuts)]
    return view.permute(np.argsort(order).tolist()), base


def random_shape(chance):
    shape, room = [], chance.choice([10, 300, 9000])
    for _ in range(chance.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 8, 10])):
        size = chance.choice([1, 2, 3, chance.randint(1, 70), chance.randint(1, room)])
        shape.append(min(size, room) if chance.random() < 0.99 else 0)
        room = max(1, room // size)
    chance.shuffle(shape)
    return shape


@pytest.mark.parametrize("seed", range(8))
def test_random_calls_are_right_or_refused(seed, device):
    chance, generator = random.Random(seed), np.random.default_rng(seed)

    def view(shape, dtype):
        bits = chance.choice([3, 7, 15, 22, 31, 51, 64])
        return random_view(chance, generator, shape, dtype, bits, device)

    def operand(shape, dtypes):
        if chance.random() < 0.4:
            shape = [chance.choice([size, 1]) for size in shape][chance.randrange(2) :]
        return view(shape, chance.choice(dtypes))[0]

    for _ in range(80):
        name, shape = chance.choice(["gcd", "lcm"]), random_shape(chance)
        a, b = operand(shape, INTEGERS), operand(shape, [torch.bool, *INTEGERS])
        expected = exact(name, a, b)
        out, base = view(expected.shape, chance.choice(INTEGERS))
        if a.shape == out.shape and chance.random() < 0.2:
            out = base = a
        options = chance.choice([{"out": out}, {"dtype": out.dtype}])
        largest, (low, high) = max(expected.flat, default=0), bounds(out.dtype)
        if largest <= high:
            before = integers_of(base).sum() - integers_of(out).sum()
            assert_holds(getattr(torch_ext, name)(a, b, **options), expected)
            assert integers_of(base).sum() - integers_of(out).sum() == before
        elif a.is_cpu and (name == "lcm" or largest != -low):
            with pytest.raises(OverflowError, match="does not fit"):
                getattr(torch_ext, name)(a, b, **options)


@pytest.mark.once
def test_random_overlaps_are_right_or_refused(draw):
    chance = random.Random(0)
    for _ in range(400):
        memory, shape = draw(64), [chance.randint(1, 3) for _ in range(2)]
        views = [([chance.randrange(9) for _ in shape], chance.randrange(20)) for _ in range(2)]
        a, out = (memory.as_strided(shape, *view) for view in views)
        read, written = (torch.arange(64).as_strided(shape, *v).flatten().tolist() for v in views)
        if len(set(written)) == math.prod(shape) and (read == written or not {*read} & {*written}):
            assert_exact("gcd", a, 360, out=out)
        else:
            with pytest.raises(RuntimeError, match=r"partly overlaps|share one memory location"):
                torch_ext.gcd(a, 360, out=out)


@pytest.mark.once
@pytest.mark.parametrize("layout", ["one transposed", "stepped", "outer"])
def test_only_the_result_is_allocated(layout, draw):
    a, b = LAYOUTS[layout](draw)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        out = torch_ext.lcm(a, b, dtype=torch.int64)
        torch_ext.gcd(a, b, out=out)
    memory = "self_cpu_memory_usage" if a.is_cpu else "self_device_memory_usage"
    allocated = sum(max(getattr(event, memory), 0) for event in profile.events())
    assert out.nbytes <= allocated < out.nbytes + 512
