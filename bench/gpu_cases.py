"""Every op with its operands and its rivals, for the gpu suite and the GPU smoke test."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import torch_ext
from torch_ext._extension import build_info
from torch_ext._idioms import padded_cumsum

Function = Callable[..., Any]

# Scans run along the middle axis. -1 takes up the rest of the bytes.
Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Op:
    family: str
    ours: Function
    # What users write today. The first is also the reference, in float64 on the CPU.
    rivals: Mapping[str, Function]
    # From normal numbers, or integers below 100, of the case's shape and dtype.
    operands: Callable[[Tensor], list[Tensor]] = lambda x: [x]
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.bfloat16)
    shapes: Sequence[Shape] = ((1, -1, 1), (-1, 1024, 1), (-1, 32, 1), (-1, 2048, 1024))
    # One tile, then many: only the later ones make blocks wait for each other.
    smoke_shapes: Sequence[Shape] = ((2, 37, 1), (2, 70_001, 1), (2, 1501, 67))
    differentiable: bool = True


def _scan(name: str, **fields: Any) -> Op:
    ours, theirs = (partial(getattr(module, name), dim=1) for module in (torch_ext, torch))
    return Op("scan", ours, {"torch": theirs}, **fields)


def _factors(x: Tensor) -> list[Tensor]:
    """Each nearly undoes the one before, so that products stay in range."""
    return [(x.sign() - x.sign().roll(1, 1)).exp2() * (1 + x / 10_000)]


def _by_doubling(a: Tensor, b: Tensor) -> Tensor:
    """The linear recurrence in log2(length) passes, as by Hillis and Steele."""
    for step in (2**i for i in range((b.size(1) - 1).bit_length())):
        b = torch.cat([b[:, :step], b[:, step:].addcmul(a[:, step:], b[:, :-step])], 1)
        a = torch.cat([a[:, :step], a[:, step:] * a[:, :-step]], 1)
    return b


def _sum_since_reset(x: Tensor, reset: Tensor) -> Tensor:
    sums = x.cumsum(1)
    starts = reset.to(torch.uint8).cummax(1).indices.where(reset.cumsum(1) > 0, 0)
    return sums - (sums - x).gather(1, starts)


def _resumed_sum(x: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
    sums = x.cumsum(1) + initial.unsqueeze(1)
    return sums, sums[:, -1]


def _state_space_loop(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    h, outputs, A = 0, [], A.view(len(A), 1, -1)
    for t in range(x.size(1)):
        step = dt[:, t, :, None, None]
        h = (step * A).exp() * h + step * x[:, t, :, :, None] * B[:, t, :, None]
        outputs.append((h * C[:, t, :, None]).sum(-1))
    return torch.stack(outputs, 1)


def _selective_scan(width: int, state: int) -> Op:
    def operands(x: Tensor) -> list[Tensor]:
        x = x.unflatten(2, (-1, math.gcd(width, x.size(2))))
        batch, length, heads, _ = x.shape
        dt = x.new_empty(batch, length, heads).uniform_(0, 0.1)
        A = x.new_empty((heads, state) if width == 1 else (heads,)).uniform_(-8, -1)
        return [x, dt, A, *x.new_empty(2, batch, length, 1, state).normal_()]

    return Op(
        "selective_scan",
        torch_ext.selective_scan,
        {"loop": _state_space_loop},
        operands,
        shapes=((-1, 1024, 1536),),
        smoke_shapes=((1, 5, 1), (2, 70, 192)),
    )


def _reduced(all_reduce: Function, x: Tensor) -> Tensor:
    """In a group of this process alone, since NCCL puts no two ranks on one GPU."""
    if not dist.is_initialized():
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        backend = "cpu:gloo,cuda:nccl" if x.is_cuda else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    all_reduce(x := x.clone())
    return x


def _gcd(name: str, bits: int) -> Op:
    return Op(
        "gcd",
        getattr(torch_ext, name),
        {"torch": getattr(torch, name)},
        lambda x: [torch.randint_like(x, 1, 2**bits) for _ in range(2)],
        dtypes=(torch.int32, torch.int64),
        shapes=((1, -1, 1),),
        differentiable=False,
    )


_OPS = {
    "cumsum": _scan("cumsum", dtypes=(torch.float32, torch.bfloat16, torch.int64)),
    "cumsum, reverse and exclusive": Op(
        "scan",
        partial(torch_ext.cumsum, dim=1, reverse=True, exclusive=True),
        {"torch": lambda x: x.flip(1).cumsum(1).flip(1) - x},
        dtypes=(torch.float32,),
    ),
    "cumsum with reset": Op(
        "scan",
        lambda x, reset: torch_ext.cumsum(x, 1, reset=reset),
        {"torch": _sum_since_reset},
        lambda x: [x, torch.rand_like(x) < 0.002],
        dtypes=(torch.float32,),
    ),
    "cumsum with initial and final": Op(
        "scan",
        lambda x, initial: torch_ext.cumsum(x, 1, initial=initial, return_final=True),
        {"torch": _resumed_sum},
        lambda x: [x, torch.randn_like(x[:, 0])],
        dtypes=(torch.float32,),
    ),
    "cumprod": _scan("cumprod", operands=_factors),
    "logcumsumexp": _scan("logcumsumexp"),
    "cummax": _scan("cummax"),
    "cummin": _scan("cummin"),
    "linear_scan": Op(
        "scan",
        partial(torch_ext.linear_scan, dim=1),
        {"doubling": _by_doubling},
        lambda x: [torch.rand_like(x), x],
    ),
    "lengths_to_offsets": Op(
        "scan",
        torch_ext.lengths_to_offsets,
        {"torch": padded_cumsum},
        lambda x: [x.flatten(1) % 32],
        dtypes=(torch.int32, torch.int64),
        shapes=((1, -1, 1), (-1, 1024, 1)),
        differentiable=False,
    ),
    "selective_scan": _selective_scan(width=1, state=16),
    "selective_scan, Mamba-2": _selective_scan(width=64, state=128),
    "gcd": _gcd("gcd", 30),
    "lcm": _gcd("lcm", 15),
    "reduce_ranks": Op(
        "comm",
        lambda x: torch.ops.torch_ext.reduce_ranks(x),
        {"torch.sum": partial(torch.sum, dim=0)},
        shapes=((8, -1, 1), (64, -1, 1)),
        differentiable=False,
    ),
    "all_reduce": Op(
        "comm",
        lambda x: _reduced(torch_ext.distributed.all_reduce, x),
        {"torch": lambda x: _reduced(dist.all_reduce, x)},
        shapes=(),  # One rank's time says nothing. Its kernel is reduce_ranks.
        smoke_shapes=((2, 37, 1), (2, 700_001, 1)),
        differentiable=False,
    ),
}
OPS = {name: op for name, op in _OPS.items() if op.family in build_info.families}


def draw(shape: Sequence[int], dtype: torch.dtype, device: str) -> Tensor:
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype, device=device)
    return torch.randint(100, shape, dtype=dtype, device=device)


def outputs_of(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def assert_agrees(got: Any, expected: Any, tolerance: float = 2e-5) -> None:
    """Integers are equal. Floats may differ by `tolerance` of the largest, or by their rounding."""
    for ours, theirs in zip(outputs_of(got), outputs_of(expected), strict=True):
        theirs, allowed = theirs.to(ours.device, ours.dtype), 0.0
        if ours.is_floating_point():
            allowed = max(tolerance, 2 * torch.finfo(ours.dtype).eps) * theirs.abs().max().item()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=allowed)
