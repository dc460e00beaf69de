"""Jagged nested tensors. The reference is the same scan of each component alone."""

import pytest
import torch
from torch.nested import nested_tensor_from_jagged
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_ext

LENGTHS = [3, 0, 40, 1]
ACCUMULATING = ["cumsum", "cumprod", "logcumsumexp"]


@pytest.fixture
def jagged():
    offsets = torch_ext.lengths_to_offsets(torch.tensor(LENGTHS))
    return lambda values: nested_tensor_from_jagged(values, offsets)


def leaf(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def assert_matches(results, per_component, leaves):
    """Compares each component of each result, and the gradients of a weighted sum of them."""
    results = [result.unbind() for result in tree_leaves(results)]
    expected = list(zip(*map(tree_leaves, per_component), strict=True))
    assert_close(results, expected)
    losses = [
        sum(part.sin().sum() for part in tree_leaves(parts) if part.requires_grad)
        for parts in (results, expected)
    ]
    assert_close(*[torch.autograd.grad(loss, leaves) for loss in losses])


@pytest.mark.parametrize("name", [*ACCUMULATING, "cummax", "cummin"])
@pytest.mark.parametrize("dim", [1, -1])
@pytest.mark.parametrize("door", [torch_ext, torch.ops.torch_ext], ids=["function", "op"])
def test_each_component_is_scanned_alone(jagged, name, dim, door):
    scan, values = getattr(door, name), leaf(44, 5)
    x, inner = jagged(values), dim - (dim > 0)
    results = scan(x, dim, reverse=True)
    assert all(result.shape == x.shape for result in tree_leaves(results))
    expected = [scan(part, inner, reverse=True) for part in values.split(LENGTHS)]
    assert_matches(results, expected, values)
    with torch.inference_mode():
        inferred = tree_leaves(scan(jagged(values.clone()), dim, reverse=True))
    assert_close([y.values() for y in inferred], [y.values() for y in tree_leaves(results)])


@pytest.mark.parametrize("name", ACCUMULATING)
def test_a_state_per_component_and_a_jagged_reset(jagged, name):
    scan, values, initial, reset = (
        getattr(torch_ext, name),
        leaf(44, 5),
        leaf(4, 5),
        torch.rand(44, 1) < 0.1,
    )
    options = {"exclusive": True, "return_final": True}
    results = scan(jagged(values), 1, initial=initial, reset=jagged(reset), **options)
    parts = zip(values.split(LENGTHS), initial, reset.split(LENGTHS), strict=True)
    expected = [scan(x, 0, initial=h, reset=r, **options) for x, h, r in parts]
    assert_matches(results, expected, (values, initial))


def test_a_state_per_line_along_a_later_dimension(jagged):
    values, initial = leaf(44, 5), leaf(44)
    results = torch_ext.cumsum(jagged(values), 2, initial=jagged(initial), return_final=True)
    parts = zip(values.split(LENGTHS), initial.split(LENGTHS), strict=True)
    expected = [torch_ext.cumsum(x, 1, initial=h, return_final=True) for x, h in parts]
    assert_matches(results, expected, (values, initial))


@pytest.mark.parametrize("shape", [(), (5,), (1, 1, 5), (4, 1, 1), "jagged"], ids=str)
def test_gates_broadcast(jagged, shape):
    values, gates = leaf(44, 5), leaf((44, 1) if shape == "jagged" else shape)
    result = torch_ext.linear_scan(jagged(gates) if shape == "jagged" else gates, jagged(values), 1)
    parts = gates.split(LENGTHS) if shape == "jagged" else gates.expand(4, 1, 5)
    expected = [
        torch_ext.linear_scan(a, b, 0) for a, b in zip(parts, values.split(LENGTHS), strict=True)
    ]
    assert_matches(result, expected, (values, gates))


def test_heads_before_the_ragged_dimension(jagged):
    values, initial = leaf(44, 2, 3), leaf(4, 2, 1)
    x, parts = jagged(values).transpose(1, 2), values.transpose(0, 1).split(LENGTHS, 1)
    results = (
        torch_ext.linear_scan(0.5, x, 2, initial=initial, return_final=True),
        torch_ext.cummax(x, 2),
    )
    expected = [
        (torch_ext.linear_scan(0.5, b, 1, initial=h, return_final=True), b.cummax(1))
        for b, h in zip(parts, initial, strict=True)
    ]
    assert_matches(results, expected, (values, initial))


def test_out_and_lengths(jagged):
    ones = jagged(torch.ones(44, 2, dtype=torch.int64))
    assert torch_ext.lengths_to_offsets(ones).values().tolist() == [[0, 1, 2]] * 44
    assert torch_ext.cumsum(ones, 1, out=ones) is ones
    assert ones.values()[:5, 0].tolist() == [1, 2, 3, 1, 2]


@pytest.mark.usefixtures("fresh_compiler")
def test_under_compile(jagged):
    def model(x):
        return torch_ext.linear_scan(0.5, x, 1) + x, torch_ext.cummax(x, 1).indices

    values = leaf(44, 5)
    results = torch.compile(model, backend="aot_eager", fullgraph=True)(jagged(values))
    expected = [
        (torch_ext.linear_scan(0.5, x, 0) + x, x.cummax(0)[1]) for x in values.split(LENGTHS)
    ]
    assert_matches(results, expected, values)


def test_errors_name_the_cause(jagged):
    x = jagged(torch.ones(44, 5))
    other = nested_tensor_from_jagged(torch.ones(44, 5), torch.tensor([0, 1, 2, 3, 44]))
    gaps = torch.nested.narrow(torch.ones(2, 4), 1, 0, torch.tensor([1, 3]), layout=torch.jagged)
    cases = {
        "dim must be the ragged dimension, 1, or one after it, not 0": lambda: torch_ext.cumsum(
            x, 0
        ),
        "pass reset instead": lambda: torch_ext.cumsum(x, 1, offsets=torch.tensor([0, 44])),
        "call contiguous": lambda: torch_ext.cumsum(gaps, 1),
        "b has shape .* share one offsets": lambda: torch_ext.linear_scan(x, other, 1),
        "reset has shape .44, 1.": lambda: torch_ext.cumsum(x, 1, reset=torch.ones(44, 1) > 0),
        "initial has shape .3, 5.": lambda: torch_ext.cumsum(x, 1, initial=torch.ones(3, 5)),
        "reset is a nested tensor": lambda: torch_ext.cumsum(torch.ones(5), 0, reset=x > 0),
        "out must be a jagged": lambda: torch_ext.cumsum(x, 1, out=torch.empty(44, 5)),
    }
    for message, call in cases.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    with pytest.raises(IndexError, match="dim must be from -3 to 2"):
        torch_ext.cumsum(x, 3)
