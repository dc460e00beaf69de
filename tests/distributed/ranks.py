"""Runs a test's body on every rank of a real job, and says what its collectives should give."""

import functools
import inspect
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist

from torch_ext.distributed.launch import run_ranks

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
FLOATS = [*FLOAT8, torch.float16, torch.bfloat16, torch.float32, torch.float64]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS = [*SIGNED, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
COMPLEX = [torch.complex64, torch.complex128]

OPS_AND_DTYPES = [
    *((op, dtype) for op in ("SUM", "AVG", "PREMUL_SUM") for dtype in FLOATS + COMPLEX),
    *((op, dtype) for op in ("PRODUCT", "MIN", "MAX") for dtype in FLOATS),
    *(("AVG", dtype) for dtype in INTEGERS),
    *(
        (op, dtype)
        for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
        for dtype in [*INTEGERS, torch.bool]
    ),
]
FACTOR = 0.3


def run_layout(layout, function, *arguments, **options):
    """A layout is a number of ranks, whose host is discovered, or a declared PODSxHOSTSxRANKS."""
    environment = dict(options.pop("environment", {}))
    if isinstance(layout, str):
        environment["TORCH_EXT_TOPOLOGY"] = layout
        layout = math.prod(map(int, layout.split("x")))
    return run_ranks(layout, function, *arguments, environment=environment, **options)


def on_ranks(*layouts, **options):
    """The test's `rank` and `size` parameters are filled in, and its others are pytest's."""

    def decorate(body):
        own = inspect.signature(body).parameters

        @functools.wraps(body)
        def test(layout, **fixtures):
            def main():
                place = {"rank": dist.get_rank(), "size": dist.get_world_size()}
                body(**fixtures, **{name: place[name] for name in place if name in own})

            run_layout(layout, main, **options)

        names = ["layout", *(name for name in own if name not in ("rank", "size"))]
        keyword = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature([inspect.Parameter(n, keyword) for n in names])
        return pytest.mark.parametrize("layout", layouts)(test)

    return decorate


def premul_sum(factor):
    return torch._C._distributed_c10d._make_nccl_premul_sum(factor)


def reduce_op(name):
    return premul_sum(FACTOR) if name == "PREMUL_SUM" else getattr(dist.ReduceOp, name)


def contributions(size, shape, dtype=torch.float32, seed=0):
    """Every rank's input, the same wherever it is drawn. Any other order of sums would show."""
    generator = torch.Generator().manual_seed(seed)
    shape = (size, *([shape] if isinstance(shape, int) else shape))
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if dtype in INTEGERS:
        return torch.randint(-(2**63), 2**63 - 1, shape, generator=generator).to(dtype)
    drawn = torch.complex128 if dtype.is_complex else torch.float64
    scale = 2.0 ** torch.randint(-4, 4, shape, generator=generator)
    return (torch.randn(shape, dtype=drawn, generator=generator) * scale).to(dtype)


def reference(inputs, op="SUM"):
    """The promised tree, by NumPy, over the first dimension."""
    dtype = inputs.dtype
    if dtype.is_complex:
        return torch.view_as_complex(reference(torch.view_as_real(inputs), op))
    narrow = dtype.is_floating_point and dtype.itemsize < 4
    level = list((inputs.float() if narrow else inputs).reshape(len(inputs), -1).numpy())
    combine = {
        "PRODUCT": np.multiply,
        "MIN": np.minimum,
        "MAX": np.maximum,
        "BAND": np.bitwise_and,
        "BOR": np.bitwise_or,
        "BXOR": np.bitwise_xor,
    }.get(op, np.add)
    with np.errstate(all="ignore"):
        if op == "PREMUL_SUM":
            level = [x * x.dtype.type(FACTOR) for x in level]
        while len(level) > 1:
            pairs = [level[i : i + 2] for i in range(0, len(level), 2)]
            level = [combine(*pair) if len(pair) == 2 else pair[0] for pair in pairs]
        total = level[0].copy()
        if op == "AVG":
            ranks = total.dtype.type(len(inputs))
            total = (total - np.fmod(total, ranks)) // ranks if dtype in INTEGERS else total / ranks
    return torch.from_numpy(total).to(dtype).reshape(inputs.shape[1:])


def assert_same_bits(actual, expected, context=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), context
    as_bytes = [torch.empty(x.numel(), dtype=x.dtype) for x in (actual, expected)]
    for flat, tensor in zip(as_bytes, (actual, expected), strict=True):
        flat.view(tensor.shape).copy_(tensor)
    same = actual.numel() == 0 or torch.equal(*(x.view(torch.uint8) for x in as_bytes))
    assert same, f"{context}\n{actual}\nis not\n{expected}"
