"""Inputs for the scan suites, and what users would write today for each scan."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch._functorch.config
from torch import Tensor

from bench.harness import Call, Settings, dtype_name
from torch_ext._idioms import values_of

FLOATS = (torch.float32, torch.bfloat16, torch.float64, torch.float16)
SUM_DTYPES = (*FLOATS, torch.int64, torch.int32, torch.bool, torch.complex64)
LAYOUTS = ("line", "rows", "columns", "short rows", "narrow columns", "middle", "transposed")


@dataclass(frozen=True)
class Case:
    layout: str
    x: Tensor
    dim: int

    def __str__(self) -> str:
        return f"{dtype_name(self.x.dtype)} {self.layout} {tuple(self.x.shape)} dim {self.dim}"


def draw_case(rng: random.Random, layout: str, dtype: torch.dtype, elements: int) -> Case:
    """Half of the shapes are powers of two. None has fewer elements than asked for."""
    is_round = rng.random() < 0.5

    def near(size: float) -> int:
        size *= 2 ** rng.uniform(-1, 1)
        return max(2 ** round(math.log2(size)) if is_round else round(size), 1)

    def rest(*sizes: int) -> int:
        return -(-elements // math.prod(sizes))

    side, few, edge = near(elements**0.5), near(6), near(elements ** (1 / 3))
    shape, dim = {
        "line": ((elements + (0 if is_round else side),), 0),
        "rows": ((rest(side), side), 1),
        "columns": ((rest(side), side), 0),
        "short rows": ((rest(few), few), 1),
        "narrow columns": ((rest(few), few), 0),
        "middle": ((rest(edge, edge), edge, edge), 1),
        "transposed": ((rest(side), side), rng.choice([0, 1])),
        "strided": ((rest(side), 2 * side), rng.choice([0, 1])),
    }[layout]
    if dtype.is_floating_point or dtype.is_complex:
        x = torch.randn(shape, dtype=torch.promote_types(dtype, torch.float32)).to(dtype)
    else:
        x = torch.randint(0, 2 if dtype == torch.bool else 100, shape, dtype=dtype)
    return Case(
        layout, x.t() if layout == "transposed" else x[:, ::2] if layout == "strided" else x, dim
    )


def draw_cases(
    settings: Settings,
    rng: random.Random,
    dtypes: tuple[torch.dtype, ...],
    sizes: tuple[int, ...],
    layouts: int,
) -> Iterator[Case]:
    """That many different layouts for each size and dtype."""
    for elements in sizes:
        for dtype in dtypes:
            for layout in rng.sample(LAYOUTS, layouts):
                yield draw_case(rng, layout, dtype, settings.size(elements))


def numpy_peer(name: str, x: Tensor, dim: int) -> dict[str, Call]:
    """NumPy has no bfloat16, and no running extremum that gives indices."""
    function = {"cumsum": np.add, "cumprod": np.multiply, "logcumsumexp": np.logaddexp}.get(name)
    if function is None or x.dtype == torch.bfloat16 or (x.is_complex() and name == "logcumsumexp"):
        return {}
    array = x.detach().numpy()

    def scan() -> object:
        with np.errstate(all="ignore"):
            return function.accumulate(array, axis=dim)

    return {"numpy": (lambda: array.cumsum(dim)) if name == "cumsum" else scan}


def associative_scan(a: Tensor, b: Tensor, dim: int, mode: str = "generic") -> Tensor:
    from torch._higher_order_ops.associative_scan import associative_scan

    def combine(first: tuple[Tensor, Tensor], then: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return first[0] * then[0], then[0] * first[1] + then[1]

    return associative_scan(combine, (a, b), dim, combine_mode=mode)[1]


def compiled(function: Callable[..., Any], backend: str = "inductor") -> Callable[..., Any]:
    """Compiles from a copy of the function's code, so that no call checks another case's guards."""

    def case(*arguments: Any) -> Any:
        return function(*arguments)

    case.__code__ = case.__code__.replace()
    return torch.compile(case, backend=backend, fullgraph=True, dynamic=False)


def widened(x: Tensor) -> Tensor:
    is_exact = not (x.is_floating_point() or x.is_complex())
    return x if is_exact else x.detach().to(torch.promote_types(x.dtype, torch.float64))


def check(name: str, got: Any, x: Tensor, dim: int) -> None:
    """Compares with torch in double precision."""
    got = values_of(got)
    expected = values_of(getattr(torch, name)(widened(x), dim)).to(got.dtype)
    torch.testing.assert_close(got, expected, equal_nan=True)


def backward_of(function: Callable[..., Any], *inputs: Tensor) -> Callable[[], tuple[Tensor, ...]]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    with torch._functorch.config.patch(donated_buffer=False):  # A compiled graph is run again.
        y = values_of(function(*leaves))
    grad = torch.ones_like(y)
    # A peer may not use every input: a recurrence of one step ignores its gate.
    return lambda: torch.autograd.grad(y, leaves, grad, retain_graph=True, materialize_grads=True)
