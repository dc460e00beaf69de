"""gcd and lcm behave as torch's own ops do under its tools and transforms."""

import functools
import itertools

import numpy as np
import pytest
import torch
from gcd_reference import assert_holds, exact
from torch.testing._internal.two_tensor import TwoTensor

import torch_ext

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("error:There is a performance drop")]
both_ops = pytest.mark.parametrize("name", ["gcd", "lcm"])


def numbers(*shape, dtype=torch.int32, device="cpu"):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-100, 100, shape, generator=generator).to(device, dtype)


@both_ops
def test_torch_ops_takes_every_mix_of_tensors_and_ints(name):
    op = getattr(torch.ops.torch_ext, name)
    for a, b in itertools.product([numbers(5), -12], [numbers(3, 1), 18]):
        expected = exact(name, a, b)
        assert_holds(op(a=a, b=b), expected)
        assert op(a, b, dtype=torch.int16).dtype == torch.int16
        for function in (op, getattr(torch_ext, name)):
            out = torch.zeros(expected.shape, dtype=torch.int16)
            assert function(a, b, out=out) is out
            assert_holds(out, expected)


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        (12, -18, torch.int64),
        (2**64 - 1, 255, torch.uint64),
        (6, 2**63, torch.uint64),
        (2**64 - 2, 2**64 - 2, torch.uint64),
        (np.int16(12), np.uint64(18), torch.int64),
        (True, 4, torch.int64),
        (torch.tensor([True, False]), 4, torch.int64),
        (numbers(2, dtype=torch.int8), True, torch.int8),
        (numbers(2, dtype=torch.int8), torch.tensor(1000 + 1), torch.int8),
        (torch.tensor(6, dtype=torch.int8), torch.tensor(4), torch.int64),
        (torch.tensor([True]), torch.tensor(4, dtype=torch.int16), torch.int16),
    ],
)
def test_promotion_of_numbers_and_0d_tensors(a, b, dtype):
    for result in (torch_ext.gcd(a, b), torch_ext.gcd(b, a)):
        assert result.dtype == dtype
        assert_holds(result, exact("gcd", a, b))


def test_a_wider_dtype_admits_a_wider_int():
    a = numbers(9, dtype=torch.int8)
    assert_holds(torch_ext.lcm(a, 2**40, dtype=torch.int64), exact("lcm", a, 2**40))


@pytest.mark.slow
@both_ops
def test_opcheck(name, device):
    op = getattr(torch.ops.torch_ext, name)
    a, b = numbers(4, 3, device=device).T, numbers(4, dtype=torch.int8, device=device)
    torch.library.opcheck(op.default, (a, b), {"dtype": torch.int64})
    torch.library.opcheck(op.Tensor_Scalar, (a, 6))
    torch.library.opcheck(op.Scalar_Tensor, (6, a))
    torch.library.opcheck(op.Scalar, (6, 4))
    torch.library.opcheck(op.out, (a, b), {"out": torch.empty_like(a)})
    torch.library.opcheck(op.Tensor_Scalar_out, (a, 6), {"out": torch.empty_like(a)})


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_size(backend, device):
    def function(a, b, number, out):
        torch_ext.lcm(a, b, out=out)
        return torch_ext.gcd(a.T, b[:, None]), torch_ext.gcd(number, a), torch_ext.lcm(a, len(a))

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, columns, number in [(3, 5, 12), (20, 7, 90)]:
            a, b = numbers(rows, columns, device=device), numbers(columns, device=device)
            out = torch.empty_like(a, dtype=torch.int64)
            results = compiled(a, b, number, out)
            assert_holds(out, exact("lcm", a, b))
            assert_holds(results[0], exact("gcd", a.T, b[:, None]))
            assert_holds(results[1], exact("gcd", number, a))
            assert_holds(results[2], exact("lcm", a, rows))
        if a.is_cpu:
            # Torch 2.16's torch.ops makes a RuntimeError of it.
            with pytest.raises((OverflowError, RuntimeError), match="does not fit int32"):
                compiled(torch.full_like(a, 2**31 - 1), b, number, out)
            with pytest.raises((OverflowError, RuntimeError), match="does not fit int32"):
                compiled(a, b, 2**40, out)


@pytest.mark.slow
def test_sizes_that_depend_on_data_compile():
    def function(a):
        rows = a[a[:, 0] > 0]
        return torch_ext.gcd(rows, rows[:, :1]), torch_ext.gcd(rows.T.contiguous().T, 6)

    torch.compiler.reset()
    a = numbers(20, 3)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        results = torch.compile(function, backend="aot_eager", fullgraph=True)(a)
    torch.testing.assert_close(results, function(a))


@both_ops
@pytest.mark.parametrize("dims", [(0, 0), (0, None), (None, 0), (-1, 0)], ids=str)
def test_vmap_equals_a_loop(name, dims, device):
    function = getattr(torch_ext, name)
    for shapes in itertools.product([(), (4,), (2, 1)], repeat=2):
        batches = [
            numbers(3, *shape, dtype=dtype, device=device)
            for shape, dtype in zip(shapes, (torch.int16, torch.int64), strict=True)
        ]
        operands = [
            x[0] if dim is None else x.movedim(0, dim) for x, dim in zip(batches, dims, strict=True)
        ]
        samples = [[x[0]] * 3 if dim is None else x for x, dim in zip(batches, dims, strict=True)]
        expected = torch.stack(list(map(function, *samples)))
        torch.testing.assert_close(torch.vmap(function, dims)(*operands), expected)


@pytest.mark.parametrize("dtype", [None, torch.int8, torch.int16, torch.int64], ids=str)
@pytest.mark.parametrize("shapes", [((2,), ()), ((), (2,)), ((), ())], ids=str)
def test_vmap_gives_and_refuses_what_a_sample_does_at_the_edge_of_a_dtype(shapes, dtype):
    def outcome(function, *operands):
        try:
            result = function(*operands)
        except OverflowError:
            return "overflow"
        return result.dtype, result.flatten().tolist()

    gcd = functools.partial(torch_ext.gcd, dtype=dtype)
    for first, second, dims in itertools.product(
        [-128, 0, 6], [0, 128, -128, 129, -(2**63)], [(0, 0), (0, None), (None, 0)]
    ):
        a, b = torch.full(shapes[0], first, dtype=torch.int8), torch.full(shapes[1], second)
        batch = [x if dim is None else x[None] for x, dim in zip((a, b), dims, strict=True)]
        assert outcome(torch.vmap(gcd, dims), *batch) == outcome(gcd, a, b)


def test_vmap_nests_and_takes_ints_and_out(device):
    a, b = numbers(5, device=device), numbers(4, device=device)
    table = torch.vmap(torch.vmap(torch_ext.gcd, (None, 0)), (0, None))(a, b)
    assert_holds(table, exact("gcd", a[:, None], b))
    assert_holds(torch.vmap(lambda x: torch_ext.lcm(6, x), 1)(table), exact("lcm", 6, table.T))
    out = torch.zeros_like(a)
    torch.vmap(lambda x, y: torch_ext.gcd(x, 12, out=y))(a, out)
    assert_holds(out, exact("gcd", a, 12))


@pytest.mark.slow
def test_vmap_compiles():
    a, b = numbers(4, 5), numbers(5)
    batched = torch.vmap(torch_ext.gcd, (0, None))
    compiled = torch.compile(batched, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_holds(compiled(a, b), exact("gcd", a, b))


def test_vmap_of_grad():
    def loss(weight, a):
        return (weight * torch_ext.gcd(a, 12)).sum()

    a = numbers(4, 5)
    gradients = torch.vmap(torch.func.grad(loss), (None, 0))(torch.ones(5), a)
    assert_holds(gradients.long(), exact("gcd", a, 12))


def test_meta_tensors():
    a = torch.empty(5, 3, dtype=torch.uint32, device="meta").T
    result = torch_ext.lcm(a, torch.empty(5, dtype=torch.int8, device="meta"))
    assert (result.shape, result.stride(), result.dtype) == ((3, 5), (1, 3), torch.int64)
    assert torch_ext.gcd(a, 6, out=result) is result


def test_negative_views(device):
    a, out = numbers(9, device=device), torch.zeros(9, dtype=torch.int32, device=device)
    torch_ext.gcd(torch._neg_view(a), 12, out=torch._neg_view(out))
    assert_holds(-out, exact("gcd", a, 12))
    wrapped = torch._neg_view(a.to(torch.uint8))
    assert_holds(torch_ext.gcd(wrapped, 15), exact("gcd", wrapped.resolve_neg(), 15))


def test_subclasses_keep_their_type():
    class Marked(torch.Tensor):
        pass

    a, b = numbers(9), numbers(9) + 6
    marked = torch_ext.gcd(a.as_subclass(Marked), b)
    assert type(marked) is Marked
    assert_holds(marked, exact("gcd", a, b))
    pair = torch_ext.gcd(TwoTensor(a, b), 12, out=TwoTensor(a.clone(), b.clone()))
    assert_holds(pair.a, exact("gcd", a, 12))
    assert_holds(pair.b, exact("gcd", b, 12))


def test_inference_mode():
    with torch.inference_mode():
        a = numbers(9)
        expected = exact("gcd", a, 12)
        assert_holds(torch_ext.gcd(a, 12, out=a), expected)
    with pytest.raises(RuntimeError, match="inference tensor"):
        torch_ext.lcm(a, 7, out=a)
    assert_holds(a, expected)


def test_autograd_notices_that_out_changed():
    weight, a = torch.ones(9, requires_grad=True), numbers(9)
    loss = (weight * a).sum()
    torch_ext.gcd(a, 12, out=a)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
