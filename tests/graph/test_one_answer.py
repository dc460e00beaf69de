"""Torch's scans give the direct call's derivatives under the override and the compile backend."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functionalize, grad, jacfwd, jacrev, jvp, linearize, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ext
from torch_ext.graph.swap import swap_before_autograd

# Torch's own derivatives are wrong, or NaN, at each of these.
HARD = {
    "logcumsumexp": [-math.inf, -450, 450],
    "cumprod": [1e-300, 1e-300, 1e300],
}


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, torch.ones_like(x) * 2))).tangent


def total(f):
    return lambda x: f(x)[1:].sum()


TRANSFORMS = {
    "jvp": lambda f, x: jvp(f, (x,), (torch.ones_like(x) * 2,))[1],
    "grad": lambda f, x: grad(total(f))(x),
    "vmap of grad": lambda f, x: vmap(grad(total(f)))(torch.stack([x, x.flip(0)])),
    "grad of vmap": lambda f, x: grad(lambda x: vmap(f)(x)[:, 1:].sum())(x[None]),
    "hessian": lambda f, x: jacfwd(jacrev(total(f)))(x),
    "dual": dual,
}
SPELLINGS = {
    "function": lambda x: torch.cumprod(input=x, dim=0, dtype=None),
    "axis": lambda x: x.cumprod(axis=0),
    "packet": lambda x: torch.ops.aten.cumprod(x, 0),
    "overload": lambda x: torch.ops.aten.cumprod.default(x, 0),
    "in place": lambda x: (x * 1).cumprod_(0),
    "checkpoint": lambda x: checkpoint(lambda y: y.cumprod(0), x, use_reentrant=False),
}


def swap_and_trace(module, inputs):
    """The backend without Inductor, which would take long to compile all these."""
    for part in module.modules():
        swap_before_autograd(part.graph)
        part.recompile()
    return torch._dynamo.lookup_backend("aot_eager")(module, inputs)


def overridden(function):
    def call(x):
        with torch_ext.override():
            return function(x)

    return call


@pytest.fixture(params=["override", "compiled"])
def routed(request, fresh_compiler):
    if request.param == "override":
        return overridden
    return lambda function: torch.compile(function, backend=swap_and_trace, fullgraph=True)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(name, transform, routed):
    x, apply = torch.tensor(HARD[name], dtype=torch.float64), TRANSFORMS[transform]
    theirs, ours = getattr(torch, name), getattr(torch_ext, name)
    result = routed(lambda x: apply(lambda y: theirs(y, 0), x))(x)
    assert_same(result, apply(lambda y: ours(y, 0), x))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling, routed):
    x = torch.tensor(HARD["cumprod"], dtype=torch.float64, requires_grad=True)
    results = [f(x) for f in (routed(SPELLINGS[spelling]), lambda x: torch_ext.cumprod(x, 0))]
    assert_same(*[(y, *torch.autograd.grad(y[-1], x)) for y in results])


def test_linearize_under_the_override():
    with torch_ext.override():
        _, tangent = linearize(lambda x: x.logcumsumexp(0), torch.tensor([-450.0, 450]))
    assert tangent(torch.tensor([2.0, 3])).tolist() == [2, 3]


def test_functionalized_and_conjugated_calls_under_the_override():
    x = torch.tensor(HARD["cumprod"], dtype=torch.float64)
    expected = grad(total(lambda y: torch_ext.cumprod(y, 0)))(x)
    with torch_ext.override():
        assert_same(functionalize(grad(total(SPELLINGS["in place"])))(x), expected)
        assert_same(grad(total(lambda y: (y + 0j).conj().cumprod(0).real))(x), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_forward_mode_through_inductor():
    def tangent(x, t):
        return jvp(lambda y: y.logcumsumexp(0), (x,), (t,))[1]

    function = torch.compile(tangent, backend="torch_ext", fullgraph=True)
    assert function(torch.tensor([-450.0, 450]), torch.tensor([2.0, 3])).tolist() == [2, 3]
