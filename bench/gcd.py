"""gcd and lcm on the CPU, over dtypes, ranges of values, layouts, sizes and interfaces."""

import dataclasses
import random
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

import torch_ext
from bench.harness import Group, Result, Settings, dtype_name, race, run_groups

# A dtype, and the bits in the magnitudes of each operand.
Values = tuple[torch.dtype, int, int]

GCD_VALUES: list[Values] = [
    (torch.int64, 20, 20),
    (torch.int32, 31, 31),
    (torch.uint8, 8, 8),
    (torch.int64, 63, 63),
    (torch.int16, 15, 15),
    (torch.int32, 7, 7),
    (torch.int64, 10, 10),
    (torch.int8, 7, 7),
    (torch.int32, 20, 20),
    (torch.int32, 31, 8),
    (torch.int64, 31, 31),
    (torch.int64, 48, 48),
    (torch.int64, 63, 8),
]
LCM_VALUES: list[Values] = [
    (torch.int32, 15, 15),
    (torch.int64, 10, 10),
    (torch.int64, 31, 31),
    (torch.int64, 43, 20),
    (torch.uint8, 4, 4),
]
UNSIGNED_VALUES: list[Values] = [
    (torch.uint16, 16, 16),
    (torch.uint32, 32, 32),
    (torch.uint64, 64, 64),
]
STRIDED = ("transposed", "stepped", "outer", "short rows", "0-d", "8 dimensions")


def run(settings: Settings) -> Iterator[Result]:
    groups: dict[str, Group] = {
        "gcd, contiguous": partial(sweep, "gcd", GCD_VALUES, ["contiguous"], [2**16, 2**20]),
        "gcd, strided": partial(sweep, "gcd", GCD_VALUES[:7], STRIDED, [2**18]),
        "gcd beyond cache": partial(
            sweep, "gcd", GCD_VALUES[5:7], ["contiguous", "transposed"], [2**23]
        ),
        "gcd, mostly zeros": mostly_zeros,
        "gcd, unsigned": partial(sweep, "gcd", UNSIGNED_VALUES, ["contiguous"], [2**18]),
        "lcm": partial(sweep, "lcm", LCM_VALUES, ["contiguous", "transposed"], [2**12, 2**18]),
        "gcd of 4096, every interface": partial(interfaces, 2**12),
        "gcd of 16 elements": partial(interfaces, 16),
    }
    return run_groups(settings, groups)


def draw_values(rng: random.Random, dtype: torch.dtype, bits: int, *shape: int) -> Tensor:
    generator = np.random.default_rng(rng.getrandbits(32))
    low = 1 - 2**bits if dtype.is_signed else 0
    return torch.tensor(generator.integers(low, 2**bits, shape, dtype=dtype_name(dtype)))


def draw_operands(rng: random.Random, values: Values, layout: str, elements: int) -> list[Tensor]:
    """Half of the shapes are powers of two. None has fewer elements than asked for."""
    a, b = (partial(draw_values, rng, values[0], bits) for bits in values[1:])
    side = elements**0.5 * 2 ** rng.uniform(-1, 1)
    columns = max(2 ** round(np.log2(side)) if rng.random() < 0.5 else round(side), 1)
    if layout == "short rows":
        columns = rng.randint(2, 12)
    rows = -(-elements // columns)
    if layout == "8 dimensions":
        shape = [rng.randint(2, 6) for _ in range(7)]
        shape.insert(0, -(-elements // int(np.prod(shape))))
        order = rng.sample(range(8), 8)
        return [a(*shape), b(*(shape[i] for i in order)).permute(np.argsort(order).tolist())]
    return {
        "contiguous": lambda: [a(rows, columns), b(rows, columns)],
        "transposed": lambda: [a(rows, columns), b(columns, rows).T],
        "stepped": lambda: [a(rows, 2 * columns)[:, ::2], b(2 * rows, columns)[::2]],
        "outer": lambda: [a(rows, 1), b(columns)],
        "short rows": lambda: [a(rows, columns), b(columns)],
        "0-d": lambda: [a(rows, columns), b()],
    }[layout]()


def sweep(
    name: str,
    every_values: list[Values],
    layouts: Sequence[str],
    sizes: list[int],
    group: str,
    settings: Settings,
    rng: random.Random,
) -> Iterator[Result]:
    for elements in sizes[:1] if settings.quick else sizes:
        for values in every_values[:2] if settings.quick else every_values:
            for layout in layouts:
                with settings.case(f"{group}: {values} {layout}"):
                    a, b = draw_operands(rng, values, layout, settings.size(elements))
                    ours = partial(getattr(torch_ext, name), a, b)
                    peers = {"numpy": partial(getattr(np, name), a.numpy(), b.numpy())}
                    if values not in UNSIGNED_VALUES:  # Torch refuses these.
                        peers["torch"] = partial(getattr(torch, name), a, b)
                    result = ours()
                    np.testing.assert_array_equal(result.numpy(), peers["numpy"]())
                    case = f"{dtype_name(a.dtype)} of {values[1]} and {values[2]} bits, {layout}"
                    yield race(group, f"{case} {tuple(result.shape)}", ours, peers, result.clone)


def mostly_zeros(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    for elements in (2**12, 2**18):
        for bits in (20, 63):
            for share in (0.5, 0.1, 0.01):
                a, b = draw_operands(
                    rng, (torch.int64, bits, bits), "contiguous", settings.size(elements)
                )
                a, b = (x * (torch.rand(x.shape) < share) for x in (a, b))
                case = f"int64 of {bits} bits, {share:.0%} not zero {tuple(a.shape)}"
                with settings.case(f"{group}: {case}"):
                    ours, theirs = partial(torch_ext.gcd, a, b), partial(torch.gcd, a, b)
                    assert torch.equal(ours(), theirs())
                    yield race(group, case, ours, {"torch": theirs}, a.clone)


def interfaces(
    elements: int, group: str, settings: Settings, rng: random.Random
) -> Iterator[Result]:
    a, b, out = (draw_values(rng, torch.int64, 7, 4, elements // 4) for _ in range(3))
    ours, op, number = torch_ext.gcd, torch.ops.torch_ext.gcd, torch.tensor(60)
    aten = torch.ops.aten.gcd
    plain, into = partial(torch.gcd, a, b), partial(torch.gcd, a, b, out=out)
    calls = {
        "torch_ext": (partial(ours, a, b), plain),
        "torch_ext with out": (partial(ours, a, b, out=out), into),
        "torch_ext with an int": (partial(ours, a, 60), partial(torch.gcd, a, number)),
        "torch.ops": (partial(op, a, b), partial(aten, a, b)),
        "torch.ops with out": (partial(op, a, b, out=out), partial(aten, a, b, out=out)),
        "vmap": tuple(partial(torch.vmap(f), a, b) for f in (ours, torch.gcd)),
    }
    if not settings.quick:
        torch.compiler.reset()
        calls["compiled"] = (
            partial(torch.compile(lambda x, y: ours(x, y), fullgraph=True), a, b),
            partial(torch.compile(lambda x, y: torch.gcd(x, y), fullgraph=True), a, b),
        )
    for case, (our_call, their_call) in calls.items():
        with settings.case(f"{group}: {case}"):
            assert torch.equal(our_call().clone(), their_call())
            result = race(group, case, our_call, {"torch": their_call})
            yield dataclasses.replace(result, rival=elements > 16)
