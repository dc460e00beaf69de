"""Sequential NumPy scans in extended precision, and a generator of inputs to compare them on."""

import itertools
import os
import random

import numpy as np
import torch
from torch.autograd import gradcheck, gradgradcheck

import torch_ext

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = {
    "cumsum": INTEGERS + UNSIGNED + FLOATS + COMPLEX,
    "cumprod": INTEGERS + FLOATS + COMPLEX,
    "logcumsumexp": FLOATS + COMPLEX,
    "cummax": INTEGERS + UNSIGNED + FLOATS,
    "cummin": INTEGERS + UNSIGNED + FLOATS,
    "linear_scan": FLOATS + COMPLEX,
}
ACCUMULATING = ["cumsum", "cumprod", "logcumsumexp"]
EXTREMA = ["cummax", "cummin"]


def call(name, x, dim, **options):
    """Any scan as a function of one tensor, returning its values."""
    if name == "linear_scan":
        return torch_ext.linear_scan(
            x.mul(0.5) if x.is_complex() else x.clamp(-1, 1), x, dim, **options
        )
    result = getattr(torch_ext, name)(x, dim, **options)
    return result.values if name in EXTREMA else result


def bits(x):
    return (
        x.detach()
        .cpu()
        .resolve_conj()
        .flatten()
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
    )


def assert_same_bits(a, b):
    assert a.dtype == b.dtype and a.shape == b.shape
    assert torch.equal(bits(a), bits(b))


def check_derivatives(function, *inputs):
    inputs = [x.requires_grad_() for x in inputs]
    # Complex inputs take four times as long, so they are checked along random directions.
    fast = any(x.is_complex() for x in inputs)
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=fast)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def widened(x):
    x = x.detach().cpu().resolve_conj()
    if x.is_complex():
        return x.numpy().astype(np.clongdouble)
    if x.is_floating_point():
        return x.double().numpy().astype(np.longdouble)
    return x.numpy().astype(np.uint64 if x.dtype == torch.uint64 else np.int64)


def by_segment(scan, arrays, dim, reverse=False, offsets=None):
    """Applies scan(segment number, *arrays), which works forwards along axis 0."""
    arrays = [np.moveaxis(array, dim, 0) for array in np.broadcast_arrays(*arrays)]
    bounds = [0, len(arrays[0])] if offsets is None else offsets.tolist()
    step = -1 if reverse else 1
    parts = [
        scan(i, *(array[begin:end][::step] for array in arrays))[::step]
        for i, (begin, end) in enumerate(itertools.pairwise(bounds))
    ]
    return np.moveaxis(np.concatenate(parts), 0, dim)


def accumulated(name, x, dim, exclusive=False, **options):
    def scan(_, segment):
        if name == "logcumsumexp":
            return np.log(running(np.cumsum, np.exp(segment), 0))
        return (
            running(np.cumsum, segment, 0) if name == "cumsum" else running(np.cumprod, segment, 1)
        )

    def running(function, segment, identity):
        if exclusive:
            segment = np.concatenate([np.full_like(segment[:1], identity), segment[:-1]])
        return function(segment, axis=0)

    with np.errstate(all="ignore"):
        return by_segment(scan, [x], dim, **options)


def extremum_indices(name, x, dim, **options):
    def scan(_, segment, positions):
        best = (np.maximum if name == "cummax" else np.minimum).accumulate(segment, axis=0)
        order = np.arange(len(segment)).reshape(-1, *[1] * (segment.ndim - 1))
        is_record = (segment == best) | (segment != segment)
        return np.take_along_axis(positions, np.maximum.accumulate(is_record * order, axis=0), 0)

    positions = np.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    return by_segment(scan, [x, positions], dim, **options)


def recurrence(a, b, dim, initial=None, **options):
    """`initial` has the result's dimensions, and one entry per segment along `dim`."""

    def scan(segment, a, b):
        result = np.empty(b.shape, np.result_type(a, b))
        h = 0 if initial is None else np.moveaxis(initial, dim, 0)[segment]
        for t in range(len(b)):
            h = result[t] = a[t] * h + b[t]
        return result

    return by_segment(scan, [a, b], dim, **options)


def is_from_float32_loop(result):
    on_gpu = result.is_cuda or "TORCH_EXT_TESTS_EMULATE_GPU" in os.environ
    return on_gpu and result.is_floating_point() and result.itemsize <= 4


def assert_rounds(got, exact, scale):
    """`got` is `exact` rounded once, but for the scan's own errors on numbers of size `scale`."""
    info = torch.finfo(got.dtype)
    precision = 2.0**-19 if is_from_float32_loop(got) else 2.0**-46
    with np.errstate(all="ignore"):
        error = np.abs(widened(got) - exact)
        allowed = info.eps * np.abs(exact) + precision * scale + info.tiny * info.eps
        overflows = (np.abs(exact) > info.max) & ~np.isfinite(widened(got))
    assert np.all((error <= allowed) | overflows | (widened(got) == exact))


def draw_shape(rng):
    """Lengths fall around the edges of groups, tiles and blocks, with about 20,000 elements."""
    length = rng.choice([1, 2, 3, 7, 8, 9, 33, 64, 255, 256, 257, 700, 2049, 5000])
    room = max(20000 // length, 1)
    sizes = []
    for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 4])):
        sizes.append(min(room, rng.choice([1, 2, 3, 4, 5, 8, 17, 64, 130, 600])))
        room //= sizes[-1]
    dim = rng.randrange(len(sizes) + 1)
    sizes.insert(dim, length)
    return sizes, rng.choice([dim, dim - len(sizes)])


def draw_offsets(rng, length, device):
    cuts = [rng.randint(0, length) for _ in range(rng.choice([0, 1, 3, length // 20, length // 3]))]
    dtype = rng.choice([torch.int32, torch.int64])
    return torch.tensor([0, *sorted(cuts), length], dtype=dtype, device=device)


def draw_values(shape, dtype, device):
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype).to(device)
    if dtype == torch.bool:
        return (torch.rand(shape) < 0.9).to(device)
    return (torch.randint(-(2**62), 2**62, shape) * 2 + 1).to(dtype).to(device)


def scattered(rng, x):
    """The same values with other strides, and the storage around them, which holds ones."""
    order = list(range(x.dim()))
    if rng.random() < 0.5:
        rng.shuffle(order)
    gaps = rng.random() < 0.5
    steps = [rng.choice([1, 1, 2, 3]) if gaps else 1 for _ in order]
    margins = [rng.choice([0, 1]) if gaps else 0 for _ in order]
    sizes = [
        x.size(d) * step + margin for d, step, margin in zip(order, steps, margins, strict=True)
    ]
    storage = torch.ones(int(np.prod(sizes)) + 2, dtype=x.dtype, device=x.device)
    view = storage[1:-1].view(sizes)[
        tuple(slice(margin, None, step) for step, margin in zip(steps, margins, strict=True))
    ]
    return view.permute([order.index(d) for d in range(x.dim())]).copy_(x), storage


def draws(name, dtype, count):
    for i in range(count):
        rng = random.Random(f"{name} {dtype} {i}")
        torch.manual_seed(rng.getrandbits(32))
        yield rng
