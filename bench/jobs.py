"""Draws a call of any op, together with what users write today for the same result."""

import itertools
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bench import gcd, scan_cases
from bench.harness import dtype_name
from bench.scan_cases import FLOATS, SUM_DTYPES
from torch_ext._idioms import loop_over_time, padded_cumsum, values_of
from torch_ext.graph.table import OPS

Function = Callable[..., Any]

PUBLIC_OPS = {op.name: op for op in OPS if not op.name.startswith("_")}
SCAN_DTYPES = {
    "cumsum": SUM_DTYPES,
    "cumprod": SUM_DTYPES[:5],
    "logcumsumexp": FLOATS,
    "cummax": SUM_DTYPES[:6],
    "cummin": SUM_DTYPES[:6],
    "linear_scan": FLOATS,
}


@dataclass(frozen=True)
class Job:
    name: str
    label: str
    tensors: list[Tensor]
    # Functions of the tensors. The first is the reference, and works under every transform.
    idioms: Mapping[str, Function]
    axis: tuple[int, ...] = ()  # Counted from the end, if the op takes one.
    flags: Mapping[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return torch.broadcast_shapes(*(x.shape for x in self.tensors)).numel()

    def call_in(self, namespace: Any, out: bool = False) -> Function:
        """The op as a function of the tensors. With `out`, it reuses one output."""
        function, axis, flags = getattr(namespace, self.name), self.axis, dict(self.flags)
        if out:
            flags["out"] = function(*self.tensors, *axis, **flags)
        return lambda *tensors: function(*tensors, *axis, **flags)


def draw_job(
    rng: random.Random, name: str, elements: int, floating: bool = False, plain: bool = False
) -> Job:
    """A plain job has no flags."""
    if name in SCAN_DTYPES:
        dtype = rng.choice(FLOATS if floating else SCAN_DTYPES[name])
        return _draw_scan(rng, name, dtype, elements, plain)
    if name == "lengths_to_offsets":
        dtype, layout = rng.choice([torch.int32, torch.int64]), rng.choice(["line", "line", "rows"])
        lengths = scan_cases.draw_case(rng, layout, dtype, elements)
        return Job(name, str(lengths), [lengths.x], {"torch": padded_cumsum})
    values = rng.choice(gcd.GCD_VALUES if name == "gcd" else gcd.LCM_VALUES)
    layout = rng.choice(["contiguous", *gcd.STRIDED[:5]])
    label = f"{dtype_name(values[0])} of {values[1]} and {values[2]} bits, {layout}"
    operands = gcd.draw_operands(rng, values, layout, elements)
    if rng.random() < 0.3:  # These make torch's loop short.
        operands[0][torch.rand(operands[0].shape) < rng.choice([0.5, 0.9])] = 0
        label += ", zeros"
    return Job(name, label, operands, {"torch": getattr(torch, name)})


def _draw_scan(
    rng: random.Random, name: str, dtype: torch.dtype, elements: int, plain: bool
) -> Job:
    case = scan_cases.draw_case(rng, rng.choice([*scan_cases.LAYOUTS, "strided"]), dtype, elements)
    x, dim = case.x, case.dim - case.x.dim()
    words = [str(case), _redraw_values(rng, name, x, dim)]
    flags: dict[str, Any] = {}
    if not plain and rng.random() < 0.5:
        names = ["reverse", "offsets", *["exclusive"] * (PUBLIC_OPS[name].identity is not None)]
        flags = dict.fromkeys(rng.sample(names, rng.choice([1, 1, 2])), True)
    if "offsets" in flags:
        cuts = {rng.randint(0, x.size(dim)) for _ in range(rng.choice([2, 10, 50]))}
        flags["offsets"] = torch.tensor(sorted({0, *cuts, x.size(dim)}))

    if name == "linear_scan":
        tensors = [torch.rand_like(x), x]
        scans = {"associative_scan": scan_cases.associative_scan}
        scans |= {"loop": loop_over_time} if x.size(dim) <= 1024 else {}
    else:
        tensors, scans = [x], {"torch": getattr(torch, name)}
    idioms = {peer: _idiom(name, scan, dim, **flags) for peer, scan in scans.items()}
    return Job(name, ", ".join([*words, *flags]), tensors, idioms, (dim,), flags)


def _redraw_values(rng: random.Random, name: str, x: Tensor, dim: int) -> str:
    """Gives `x` values of some kind, in place, and names the kind."""
    kinds = ["plain values", "zeros", "sorted"]
    if x.is_floating_point():
        masks = name in ("logcumsumexp", "cummax")
        kinds += ["wide magnitudes", "-inf masks" if masks else "near one"]
    kind = kinds[0] if x.is_complex() else rng.choice([kinds[0], *kinds])
    if kind in ("zeros", "-inf masks"):
        x[torch.rand(x.shape) < rng.choice([0.01, 0.5])] = 0 if kind == "zeros" else -math.inf
    elif kind == "sorted":
        x.copy_(torch.from_numpy(np.sort(x.double().numpy(), dim)))
    elif kind == "near one":
        x.mul_(x.size(dim) ** -0.5).add_(1)
    elif kind == "wide magnitudes":
        # Each factor undoes the one before, so that products stay within the reference's range.
        powers = torch.randint(7 if x.dtype == torch.float16 else 60, x.shape)
        steps = powers - powers.roll(1, dim)
        x.copy_(x.add(steps) if name == "logcumsumexp" else steps.exp2())
    return kind


def _idiom(
    name: str,
    scan: Function,
    dim: int,
    exclusive: bool = False,
    reverse: bool = False,
    offsets: Tensor | None = None,
) -> Function:
    """Writes the flags as pads, flips and splits. With flags, an extremum gives only its values."""
    if not (exclusive or reverse or offsets is not None):
        return lambda *tensors: scan(*tensors, dim)
    identity = PUBLIC_OPS[name].identity
    lengths = [] if offsets is None else [b - a for a, b in itertools.pairwise(offsets.tolist())]

    def segment(*tensors: Tensor) -> Tensor:
        y = values_of(scan(*(x.flip(dim) if reverse else x for x in tensors), dim))
        if exclusive:
            y = F.pad(y, (0, 0) * (-1 - dim) + (1, -1), value=identity)
        return y.flip(dim) if reverse else y

    def segments(*tensors: Tensor) -> Tensor:
        parts = zip(*(x.split(lengths, dim) for x in tensors), strict=True)
        return torch.cat([segment(*part) for part in parts], dim)

    return segments if lengths else segment
