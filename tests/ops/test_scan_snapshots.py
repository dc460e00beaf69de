"""Schemas, which exported programs hold, and error messages."""

# ruff: noqa: E501

import pytest
import torch

import torch_ext

expecttest = pytest.importorskip("expecttest", reason="the snapshots need expecttest")
pytestmark = pytest.mark.once


def test_schemas():
    names = [
        *("cumsum", "cumprod", "logcumsumexp", "cummax", "cummin", "linear_scan"),
        *("lengths_to_offsets", "_recurrence", "_softmax_sum", "_record_sum"),
        *("_softmax_correction", "_wide_cumprod"),
    ]
    packets = [getattr(torch.ops.torch_ext, name) for name in names]
    schemas = [str(getattr(op, name)._schema) for op in packets for name in sorted(op.overloads())]
    expecttest.assert_expected_inline(
        "\n".join(schemas),
        """\
torch_ext::cumsum(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, Tensor? offsets=None, ScalarType? dtype=None, Tensor? reset=None, Tensor? initial=None) -> Tensor
torch_ext::cumsum.final(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, Tensor? offsets=None, ScalarType? dtype=None, Tensor? reset=None, Tensor? initial=None, *, bool return_final) -> (Tensor, Tensor)
torch_ext::cumsum.final_out(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, Tensor? offsets=None, ScalarType? dtype=None, Tensor? reset=None, Tensor? initial=None, *, bool return_final, Tensor(a!) out) -> (Tensor(a!), Tensor)
torch_ext::cumsum.out(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, Tensor? offsets=None, ScalarType? dtype=None, Tensor? reset=None, Tensor? initial=None, *, Tensor(a!) out) -> Tensor(a!)
torch_ext::cumprod(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, Tensor? offsets=None, ScalarType? dtype=None, Tensor? reset=None, Tensor? initial=None) -> Tensor
torch_ext::cumprod.final(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, Tensor? offsets=None, ScalarType? dtype=None, Tensor? reset=None, Tensor? initial=None, *, bool return_final) -> (Tensor, Tensor)
torch_ext::cumprod.final_out(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, Tensor? offsets=None, ScalarType? dtype=None, Tensor? reset=None, Tensor? initial=None, *, bool return_final, Tensor(a!) out) -> (Tensor(a!), Tensor)
torch_ext::cumprod.out(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, Tensor? offsets=None, ScalarType? dtype=None, Tensor? reset=None, Tensor? initial=None, *, Tensor(a!) out) -> Tensor(a!)
torch_ext::logcumsumexp(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, Tensor? offsets=None, ScalarType? dtype=None, Tensor? reset=None, Tensor? initial=None) -> Tensor
torch_ext::logcumsumexp.final(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, Tensor? offsets=None, ScalarType? dtype=None, Tensor? reset=None, Tensor? initial=None, *, bool return_final) -> (Tensor, Tensor)
torch_ext::logcumsumexp.final_out(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, Tensor? offsets=None, ScalarType? dtype=None, Tensor? reset=None, Tensor? initial=None, *, bool return_final, Tensor(a!) out) -> (Tensor(a!), Tensor)
torch_ext::logcumsumexp.out(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, Tensor? offsets=None, ScalarType? dtype=None, Tensor? reset=None, Tensor? initial=None, *, Tensor(a!) out) -> Tensor(a!)
torch_ext::cummax(Tensor x, SymInt dim, bool reverse=False, Tensor? offsets=None, Tensor? reset=None) -> (Tensor values, Tensor indices)
torch_ext::cummin(Tensor x, SymInt dim, bool reverse=False, Tensor? offsets=None, Tensor? reset=None) -> (Tensor values, Tensor indices)
torch_ext::linear_scan.Scalar(Scalar a, Tensor b, SymInt dim, Tensor? initial=None, bool reverse=False, Tensor? offsets=None, Tensor? reset=None, ScalarType? dtype=None) -> Tensor
torch_ext::linear_scan.Scalar_final(Scalar a, Tensor b, SymInt dim, Tensor? initial=None, bool reverse=False, Tensor? offsets=None, Tensor? reset=None, ScalarType? dtype=None, *, bool return_final) -> (Tensor, Tensor)
torch_ext::linear_scan.Scalar_final_out(Scalar a, Tensor b, SymInt dim, Tensor? initial=None, bool reverse=False, Tensor? offsets=None, Tensor? reset=None, ScalarType? dtype=None, *, bool return_final, Tensor(a!) out) -> (Tensor(a!), Tensor)
torch_ext::linear_scan.Scalar_out(Scalar a, Tensor b, SymInt dim, Tensor? initial=None, bool reverse=False, Tensor? offsets=None, Tensor? reset=None, ScalarType? dtype=None, *, Tensor(a!) out) -> Tensor(a!)
torch_ext::linear_scan(Tensor a, Tensor b, SymInt dim, Tensor? initial=None, bool reverse=False, Tensor? offsets=None, Tensor? reset=None, ScalarType? dtype=None) -> Tensor
torch_ext::linear_scan.final(Tensor a, Tensor b, SymInt dim, Tensor? initial=None, bool reverse=False, Tensor? offsets=None, Tensor? reset=None, ScalarType? dtype=None, *, bool return_final) -> (Tensor, Tensor)
torch_ext::linear_scan.final_out(Tensor a, Tensor b, SymInt dim, Tensor? initial=None, bool reverse=False, Tensor? offsets=None, Tensor? reset=None, ScalarType? dtype=None, *, bool return_final, Tensor(a!) out) -> (Tensor(a!), Tensor)
torch_ext::linear_scan.out(Tensor a, Tensor b, SymInt dim, Tensor? initial=None, bool reverse=False, Tensor? offsets=None, Tensor? reset=None, ScalarType? dtype=None, *, Tensor(a!) out) -> Tensor(a!)
torch_ext::lengths_to_offsets(Tensor lengths) -> Tensor
torch_ext::_recurrence(Tensor a, Tensor b, SymInt dim, Tensor? initial, Tensor? weight, int form, bool reverse, Tensor? offsets, Tensor? reset=None, ScalarType? dtype=None) -> Tensor
torch_ext::_recurrence.final(Tensor a, Tensor b, SymInt dim, Tensor? initial, Tensor? weight, int form, bool reverse, Tensor? offsets, Tensor? reset=None, ScalarType? dtype=None, *, bool return_final) -> (Tensor, Tensor)
torch_ext::_softmax_sum(Tensor g, Tensor y, Tensor x, SymInt dim, bool exclusive, bool reverse, Tensor? offsets, Tensor? reset=None) -> Tensor
torch_ext::_record_sum(Tensor g, Tensor indices, SymInt dim, bool reverse, Tensor? offsets, Tensor? reset=None) -> Tensor
torch_ext::_softmax_correction(Tensor g, Tensor y, Tensor x, SymInt dim, bool exclusive, bool reverse, Tensor? offsets, Tensor? reset, Tensor? initial) -> Tensor
torch_ext::_wide_cumprod(Tensor x, SymInt dim, bool exclusive, bool reverse, Tensor? offsets, Tensor? reset, Tensor? initial) -> Tensor""",
    )


def test_errors():
    cumsum, linear_scan = torch_ext.cumsum, torch_ext.linear_scan
    x, tensor, integers = torch.ones(2, 3), torch.tensor, torch.tensor([0, 1, 3])
    calls = [
        lambda: cumsum(x, 2),
        lambda: cumsum(x, tensor(0.0)),
        lambda: cumsum(x, tensor([0, 1])),
        lambda: cumsum(x.to(torch.float8_e5m2), 0),
        lambda: cumsum(x, 0, dtype=torch.bool),
        lambda: cumsum(x.to_sparse(), 0),
        lambda: cumsum(x, 0, out=torch.ones(3, 2)),
        lambda: cumsum(x, 0, out=x.double(), dtype=torch.float32),
        lambda: cumsum(x, 0, out=x.to("meta")),
        lambda: cumsum(x[:, :2], 0, out=x[:, 1:]),
        lambda: cumsum(x, 0, out=torch.ones(3).expand(2, 3)),
        lambda: cumsum(x.clone().requires_grad_(), 0, out=x),
        lambda: cumsum(integers, 0, offsets=integers, out=integers),
        lambda: cumsum(x, 1, offsets=tensor([1, 3])),
        lambda: cumsum(x, 1, offsets=tensor([0, 4])),
        lambda: cumsum(x, 1, offsets=tensor([0, 99, 3])),
        lambda: cumsum(x[:0], 1, offsets=tensor([0, -1, 3])),
        lambda: cumsum(x, 1, offsets=tensor([0])),
        lambda: cumsum(x, 1, offsets=tensor([0.0, 3.0])),
        lambda: cumsum(x, 1, offsets=tensor([[0, 3]])),
        lambda: cumsum(x, 1, offsets=integers.to("meta")),
        lambda: cumsum(x, 1, reset=integers),
        lambda: cumsum(x, 1, reset=torch.ones(2, dtype=torch.bool)),
        lambda: cumsum(x, 1, reset=x.bool().to("meta")),
        lambda: cumsum(x, 1, initial=torch.ones(3)),
        lambda: cumsum(x, 1, initial=1j),
        lambda: cumsum(integers, 0, initial=0.5),
        lambda: torch.ops.torch_ext.cumsum(x, 0, return_final=False),
        lambda: linear_scan(x, x, 0, dtype=torch.int32),
        lambda: linear_scan(0.5j, x, 0, out=x),
        lambda: torch_ext.logcumsumexp(integers, 0),
        lambda: torch_ext.cummax(x.cfloat(), 0),
        lambda: linear_scan(integers, integers, 0),
        lambda: linear_scan(torch.ones(2), x, 0),
        lambda: linear_scan(x.to("meta"), x, 0),
        lambda: linear_scan(x, x, 1, initial=torch.ones(3), offsets=integers),
        lambda: torch_ext.lengths_to_offsets(x),
        lambda: torch_ext.lengths_to_offsets(tensor(3)),
        lambda: torch_ext.lengths_to_offsets(tensor([2**30] * 2, dtype=torch.int32)),
    ]
    messages = []
    for call in calls:
        with pytest.raises((RuntimeError, TypeError, IndexError, OverflowError)) as caught:
            call()
        messages.append(f"{caught.typename}: {caught.value}")
    expecttest.assert_expected_inline(
        "\n".join(messages),
        """\
IndexError: cumsum: dim must be from -2 to 1, not 2
TypeError: cumsum: dim must be an int or an integer tensor of one element, not a torch.float32 tensor of shape []
TypeError: cumsum: dim must be an int or an integer tensor of one element, not a torch.int64 tensor of shape [2]
TypeError: cumsum: float8_e5m2 is not supported
TypeError: cumsum: the result cannot be bool
RuntimeError: cumsum: x has layout Sparse; call to_dense() first
RuntimeError: cumsum: out has shape [3, 2] but the result has shape [2, 3]
RuntimeError: cumsum: dtype is float32 but out is float64
RuntimeError: cumsum: out is on meta but x is on cpu
RuntimeError: cumsum: out partly overlaps x; pass x itself to work in place, or clone one of them
RuntimeError: cumsum: several elements of out share one memory location; clone it first
RuntimeError: cumsum: out= does not support automatic differentiation, but an argument requires grad
RuntimeError: cumsum: out overlaps offsets; clone one of them
RuntimeError: cumsum: offsets must run from 0 to 3, the length of the scanned axis, but run from 1 to 3
RuntimeError: cumsum: offsets must run from 0 to 3, the length of the scanned axis, but run from 0 to 4
RuntimeError: cumsum: offsets must not decrease, but offsets[1] is 99 and offsets[2] is 3
RuntimeError: cumsum: offsets must not decrease, but offsets[0] is 0 and offsets[1] is -1
RuntimeError: cumsum: offsets must run from 0 to 3, the length of the scanned axis, but has only 1 elements
TypeError: cumsum: offsets must be int32 or int64, not float32
RuntimeError: cumsum: offsets must have one dimension, not shape [1, 2]
RuntimeError: cumsum: offsets is on meta but x is on cpu
TypeError: cumsum: reset must be bool, not int64; pass reset.bool()
RuntimeError: cumsum: reset has shape [2] but must broadcast to the result's, [2, 3]
RuntimeError: cumsum: reset is on meta but x is on cpu
RuntimeError: cumsum: initial has shape [3] but must broadcast to [2], or to [2, 1] for one state per segment
TypeError: cumsum: initial is complex128 but must be real, as the result is float32
TypeError: cumsum: initial is float64 but must be an integer, as the result is int64
RuntimeError: cumsum: through torch.ops, pass return_final only if it is True, because it selects the overload with two results
TypeError: linear_scan: the result cannot be int32; it must be floating point or complex
TypeError: linear_scan: the result cannot be float32; it must be complex, as a or b is
TypeError: logcumsumexp: the result cannot be int64; pass dtype=torch.float32
TypeError: cummax: complex64 has no order
TypeError: linear_scan: a or b must be floating point or complex, but together they are int64
RuntimeError: linear_scan: a has shape [2], which does not broadcast with [2, 3]
RuntimeError: linear_scan: a is on meta but b is on cpu
RuntimeError: linear_scan: initial has shape [3] but must broadcast to [2], or to [2, 2] for one state per segment
TypeError: lengths_to_offsets: lengths must be int32 or int64, not float32
RuntimeError: lengths_to_offsets: lengths must have at least one dimension
OverflowError: lengths_to_offsets: the total does not fit int32; pass lengths.long()""",
    )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_strided_nested_tensor_is_refused_by_name():
    x = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    with pytest.raises((RuntimeError, NotImplementedError), match="cumsum: x is a nested tensor"):
        torch_ext.cumsum(x, 1)
