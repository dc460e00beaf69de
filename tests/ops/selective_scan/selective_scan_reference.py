"""The recurrence as its definition reads, in float64, and arguments to try it on."""

import itertools
import random

import torch

import torch_ext
from tests.ops.scan_reference import scattered

IN_TIME = ("x", "dt", "B", "C", "reset")
DIFFERENTIABLE = ("x", "dt", "A", "B", "C", "D", "initial")


def scan(arguments, **changes):
    return torch_ext.selective_scan(**arguments | changes, return_final=True)


def reference(x, dt, A, B, C, D=None, initial=None, offsets=None, reset=None):
    batch, length, heads, width = x.shape
    B, C = (t.double().repeat_interleave(heads // t.shape[2], 2)[:, :, :, None] for t in (B, C))
    x, dt, A = x.double(), dt.double()[..., None, None], A.double().reshape(heads, 1, -1)
    bounds = [0, length] if offsets is None else offsets.tolist()
    outputs, finals = [], []
    for segment, (begin, end) in enumerate(itertools.pairwise(bounds)):
        h = x.new_zeros(batch, heads, width, B.shape[-1])
        if initial is not None:
            h = (initial if initial.dim() == 4 else initial[:, segment]).double()
        for t in range(begin, end):
            if reset is not None:
                h = torch.where(reset[:, t, None, None, None], 0, h)
            h = (dt[:, t] * A).exp() * h + dt[:, t] * x[:, t, :, :, None] * B[:, t]
            outputs.append((h * C[:, t]).sum(-1))
        finals.append(h)
    y = torch.stack(outputs, 1) if outputs else x * 0
    if D is not None:
        y = y + D.double().reshape(heads, -1) * x
    return y, finals[0] if offsets is None else torch.stack(finals, 1)


def operands(
    batch=2,
    length=9,
    heads=4,
    width=3,
    groups=2,
    state=5,
    per_state=False,
    device="cpu",
    dtype=None,
):
    arguments = {
        "x": torch.randn(batch, length, heads, width),
        "dt": torch.rand(batch, length, heads) / 2,
        "A": -3 * torch.rand((heads, state) if per_state else (heads,)),
        "B": torch.randn(batch, length, groups, state),
        "C": torch.randn(batch, length, groups, state),
        "D": torch.randn(heads),
        "initial": torch.randn(batch, heads, width, state),
    }
    return {name: tensor.to(device, dtype) for name, tensor in arguments.items()}


def draw(seed, device, dtype=torch.float32):
    """Sizes around those of vectors, strips, chunks and windows, with any of the options."""
    rng = random.Random(seed)
    groups, per_state = rng.choice([1, 1, 2, 3]), rng.random() < 0.5
    width = rng.choice([1, 1, 2, 5, 16, 48, 64, 70, 300])
    state = rng.choice([1, 3, 8, 16, 17, 32, 64, 72, 128, 256])
    room = max(1, 3000 // (groups * width * state))
    heads = groups * min(room, rng.choice([1, 2, 7, 32, 150, 270]))
    length = rng.choice([1, 2, 7, 31, 32, 33, 70, 129, 260])
    length = min(length, max(2, 400_000 // (heads * width * state)))
    batch = rng.choice([1, 1, 2, 3])
    arguments = operands(batch, length, heads, width, groups, state, per_state, device, dtype)
    if rng.random() < 0.4:
        arguments["D"] = torch.randn(heads, width).to(device, dtype)
    if rng.random() < 0.4:
        cuts = rng.choices([*range(length + 1), *range(0, length, 32)], k=rng.randint(0, 4))
        kind = rng.choice([torch.int32, torch.int64])
        arguments["offsets"] = torch.tensor([0, *sorted(cuts), length], dtype=kind, device=device)
        if rng.random() < 0.5:
            shape = (batch, len(cuts) + 1, heads, width, state)
            arguments["initial"] = torch.randn(shape).to(device, dtype)
    if rng.random() < 0.4:
        arguments["reset"] = (torch.rand(batch, length) < rng.choice([0.03, 0.5])).to(device)
    for name in ("D", "initial"):
        if rng.random() < 0.3:
            del arguments[name]
    if rng.random() < 0.5:
        arguments = {name: scattered(rng, tensor)[0] for name, tensor in arguments.items()}
    return arguments


def during(arguments, begin, end):
    return {
        name: tensor[:, begin:end] if name in IN_TIME else tensor
        for name, tensor in arguments.items()
    }


def gradients(function, arguments, grads):
    """Of the differentiable arguments, by name. `grads` are those of y and final, or None."""
    leaves = {n: t.detach().requires_grad_() for n, t in arguments.items() if n in DIFFERENTIABLE}
    outputs = function(arguments | leaves)
    loss = sum((out * g).sum() for out, g in zip(outputs, grads, strict=True) if g is not None)
    results = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return dict(zip(leaves, results, strict=True))


def assert_near(got, exact, scale=1):
    """To a few roundings of the largest value, or of `scale` if that is larger."""
    assert got.shape == exact.shape
    if got.numel():
        bound = {2: 1, 4: 24, 8: 64}[got.dtype.itemsize] * torch.finfo(got.dtype).eps
        assert (got.double() - exact).abs().max() <= bound * exact.abs().max().clamp(min=scale)


def assert_same_bits(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
