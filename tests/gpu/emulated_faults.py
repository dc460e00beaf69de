"""What only the emulator can show. Run by test_emulated.py, since it needs the sanitizer."""

import faulthandler
import itertools
import mmap
import os
import random

import emulation
import pytest
import torch
from emulation import emulate

import torch_ext

BARRIERS = [
    f"{path.name}:{number}"
    for path in sorted(emulation.ROOT.glob("csrc/cuda/scan/**/*.h"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if line.strip() == "barrier();"
]


def sums_are_right(**machine):
    """One long line, a narrow outer axis and a wide one, each over several tiles."""
    cases = itertools.product(
        [(20_000,), (5000, 3), (1100, 32), (2500, 4)],
        emulation.ORDERS,
        ["hopper", "cdna", "32 runs"],
    )
    for seed, (shape, order, architecture) in enumerate(cases):
        emulate(seed, order=order, architecture=architecture, **machine)
        x = torch.randint(1000, shape)
        if not torch.equal(torch_ext.cumsum(x, 0), x.cumsum(0)):
            return False
    return True


def passes_in_a_child(**machine):
    """A planted fault may well end the process."""
    if (child := os.fork()) == 0:
        try:
            faulthandler.disable()
            os.close(2)
            os._exit(0 if sums_are_right(**machine) else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def test_sums_are_right_with_no_fault_planted():
    assert passes_in_a_child()
    assert sums_are_right()
    assert emulation.barriers_reached() == set(BARRIERS)


@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_removed_barrier_is_caught(barrier):
    assert not passes_in_a_child(removed_barrier=barrier)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(40_000,), (3000, 5), (300, 70)], ids=str)
def test_bits_do_not_depend_on_the_gpu(shape, dtype):
    a, b = torch.rand(shape, dtype=dtype) ** 0.01, torch.randn(shape, dtype=dtype)
    offsets = torch.tensor([0, 7, 7, 200, shape[0]])
    results = []
    for architecture in emulation.ARCHITECTURES:
        emulate(len(results), architecture=architecture)
        results.append(
            [torch_ext.cumsum(b, 0), torch_ext.linear_scan(a, b, 0, reverse=True, offsets=offsets)]
        )
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(3000,), (500, 6), (9, 300)], ids=str)
def test_invalid_offsets_assert_and_stay_in_bounds(shape, dtype):
    rng, limits, length = random.Random(0), torch.iinfo(dtype), shape[0]
    x = torch.rand(shape)
    for trial in range(40):
        count = rng.choice([1, 2, 50, 700])
        valid = torch.tensor([0, *sorted(rng.choices(range(length), k=count - 1)), length]).to(
            dtype
        )
        invalid = valid.clone()
        for place in rng.sample(range(count + 1), rng.choice([1, 1, count + 1])):
            wrong = [-1, length + 1, limits.min, limits.max]
            invalid[place] = rng.choice([*wrong, valid[place - 1] - 1] if place else [*wrong, 1])
        emulate(trial, offsets=invalid)
        initial = torch.rand(count, *shape[1:])
        with pytest.raises(RuntimeError, match="offsets must run from 0"):
            torch_ext.linear_scan(x, x, 0, initial=initial, reverse=trial % 2 == 0, offsets=valid)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("count", [3, 9000])
def test_the_kernel_asserts_on_bad_lengths(count, dtype):
    lengths = torch.ones(3, count, dtype=dtype)
    most = torch.iinfo(dtype).max - count + 1
    for place in (0, count // 2, count - 1):
        for length in (-1, most + 1):
            lengths[1, place] = length
            with pytest.raises(RuntimeError, match="a length is negative, or the total overflows"):
                torch_ext.lengths_to_offsets(lengths)
        lengths[1, place] = most
        assert torch_ext.lengths_to_offsets(lengths)[1, -1] == torch.iinfo(dtype).max
        lengths[1, place] = 1


def test_an_infinite_gate_counts_wherever_it_falls_in_a_run():
    a = torch.ones(40, 80, dtype=torch.float64)
    a[range(40), range(1, 41)] = torch.inf
    h = torch_ext.linear_scan(a, torch.ones_like(a), 1)
    assert (h[:, 41:] == torch.inf).all()


@pytest.fixture
def huge():
    """Over 2^32 bytes, which take memory only where they are touched. The last ones are random."""
    memory = mmap.mmap(-1, 6 * (2**32 // 6 + 100_000), mmap.MAP_PRIVATE)
    x = torch.frombuffer(memory, dtype=torch.uint8)
    x[-300_000:] = torch.randint(256, (300_000,))
    return x


def test_the_last_blocks_index_past_four_billion(huge):
    rows = huge.view(-1, 6)
    expected = rows[-2000:].cumsum(1, dtype=torch.uint8)
    emulate(architecture="hopper", only_blocks=-3)
    assert torch.equal(torch_ext.cumsum(rows, 1, out=rows)[-2000:], expected)

    expected = torch.gcd(huge[-1000:], torch.tensor(12, dtype=torch.uint8))
    assert torch.equal(torch_ext.gcd(huge, 12, out=huge)[-1000:], expected)

    expected = huge[-1000:] + huge[:1000]
    ends = huge.as_strided((2, 1000), (len(huge) - 1000, 1))
    assert torch.equal(torch.ops.torch_ext.reduce_ranks(ends), expected)


@pytest.mark.parametrize("shape", [(-1,), (-1, 3)], ids=str)
def test_a_reverse_scan_starts_past_four_billion(shape, huge):
    x = huge.view(shape)
    tail = x[-30_000:].flip(0)
    expected = torch.cat([part.cumsum(0, dtype=torch.uint8) for part in tail.tensor_split([5000])])
    offsets = torch.tensor([0, len(x) - 5000, len(x)])
    emulate(architecture="hopper", only_blocks=20)
    torch_ext.cumsum(x, 0, reverse=True, offsets=offsets, out=x)
    assert torch.equal(x[-30_000:].flip(0), expected)
