"""The schemas, which saved programs depend on, and the words of every error."""

# ruff: noqa: E501

import pytest
import torch

from torch_ext import gcd, lcm

assert_expected_inline = pytest.importorskip("expecttest").assert_expected_inline
pytestmark = pytest.mark.once


def ones(*shape, dtype=torch.int32, device="cpu"):
    return torch.ones(shape, dtype=dtype, device=device)


def errors_of(*calls):
    lines = []
    for call in calls:
        with pytest.raises((TypeError, RuntimeError, OverflowError)) as caught:
            call()
        lines.append(f"{caught.typename}: {str(caught.value).splitlines()[0]}")
    return "\n".join(lines)


def schemas_of(name):
    packet = getattr(torch.ops.torch_ext, name)
    return "\n".join(sorted(str(getattr(packet, each)._schema) for each in packet.overloads()))


def test_schemas():
    assert schemas_of("lcm") == schemas_of("gcd").replace("gcd", "lcm")
    assert_expected_inline(
        schemas_of("gcd"),
        """\
torch_ext::gcd(Tensor a, Tensor b, *, ScalarType? dtype=None) -> Tensor
torch_ext::gcd.Scalar(Scalar a, Scalar b, *, ScalarType? dtype=None) -> Tensor
torch_ext::gcd.Scalar_Tensor(Scalar a, Tensor b, *, ScalarType? dtype=None) -> Tensor
torch_ext::gcd.Scalar_Tensor_out(Scalar a, Tensor b, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
torch_ext::gcd.Scalar_out(Scalar a, Scalar b, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
torch_ext::gcd.Tensor_Scalar(Tensor a, Scalar b, *, ScalarType? dtype=None) -> Tensor
torch_ext::gcd.Tensor_Scalar_out(Tensor a, Scalar b, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
torch_ext::gcd.out(Tensor a, Tensor b, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)""",
    )


def test_wrong_types():
    errors = errors_of(
        lambda: gcd(ones(2, dtype=torch.float32), ones(2)),
        lambda: lcm(ones(2), ones(2, dtype=torch.complex64)),
        lambda: gcd(ones(2), 2.0),
        lambda: gcd(ones(2), None),
        lambda: gcd(ones(2, dtype=torch.bool), ones(2, dtype=torch.bool)),
        lambda: gcd(True, False),
        lambda: gcd(ones(2, dtype=torch.uint64), ones(2, dtype=torch.int8)),
        lambda: gcd(ones(2), ones(2), dtype=torch.float64),
        lambda: gcd(ones(2), ones(2), out=ones(2, dtype=torch.bool)),
    )
    assert_expected_inline(
        errors,
        """\
TypeError: gcd: expected integers, but got a tensor of float32
TypeError: lcm: expected integers, but got a tensor of complex64
TypeError: gcd: expected integers, but got a float
TypeError: gcd: b must be a tensor or a Python number, not None
TypeError: gcd: both operands are bool; convert one to an integer dtype
TypeError: gcd: both operands are bool; convert one to an integer dtype
TypeError: gcd: no dtype holds both uint64 and int8; pass dtype=torch.uint64 or dtype=torch.int64
TypeError: gcd: dtype is float64, but the result needs an integer dtype
TypeError: gcd: out is bool, but the result needs an integer dtype""",
    )


def test_an_overflow_keeps_its_message_through_torch_ops():
    with pytest.raises(
        (OverflowError, RuntimeError), match="^lcm: result does not fit int32; pass"
    ):
        torch.ops.torch_ext.lcm(ones(2) * 65537, 65539)


def test_values_that_do_not_fit():
    errors = errors_of(
        lambda: gcd(ones(2, dtype=torch.int8), 128),
        lambda: gcd(-1, ones(2, dtype=torch.uint64)),
        lambda: gcd(ones(2), 2**64),
        lambda: gcd(ones(2) * 300, 0, out=ones(2, dtype=torch.uint8)),
        lambda: lcm(ones(2) * 65537, 65539),
        lambda: lcm(2**62, 3),
        lambda: lcm(2**62, 5, dtype=torch.uint64),
    )
    assert_expected_inline(
        errors,
        """\
OverflowError: gcd: 128 does not fit int8; pass dtype=torch.int64
OverflowError: gcd: -1 does not fit uint64; pass dtype=torch.int64
OverflowError: gcd: 18446744073709551616 does not fit any integer dtype
OverflowError: gcd: result does not fit uint8; pass an out of torch.int64
OverflowError: lcm: result does not fit int32; pass dtype=torch.int64
OverflowError: lcm: result does not fit int64; pass dtype=torch.uint64
OverflowError: lcm: result does not fit uint64, the widest dtype""",
    )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_wrong_tensors():
    line = ones(4)
    errors = errors_of(
        lambda: gcd(ones(2, 3), ones(4)),
        lambda: gcd(ones(2), ones(2, device="meta")),
        lambda: gcd(ones(2), 1, out=ones(2, device="meta")),
        lambda: gcd(ones(2, 3), 1, out=ones(3, 2)),
        lambda: gcd(line[1:], 1, out=line[:-1]),
        lambda: gcd(line, line[:1], out=line),
        lambda: gcd(line, 1, out=ones(1).expand(4)),
        lambda: gcd(line.to_sparse(), 1),
        lambda: gcd(line, 1, out=line.to_sparse()),
        lambda: gcd(torch.nested.nested_tensor([line]), 1),
    )
    assert_expected_inline(
        errors,
        """\
RuntimeError: gcd: shapes [2, 3] and [4] do not broadcast
RuntimeError: gcd: a is on cpu but b is on meta
RuntimeError: gcd: out is on meta but the operands are on cpu
RuntimeError: gcd: out has shape [3, 2] but the result has shape [2, 3]
RuntimeError: gcd: out partly overlaps an input; clone the input first
RuntimeError: gcd: out partly overlaps an input; clone the input first
RuntimeError: gcd: several elements of out share one memory location; clone it first
RuntimeError: gcd: a has layout Sparse; call to_dense() first
RuntimeError: gcd: out has layout Sparse; call to_dense() first
RuntimeError: gcd: a is a nested tensor; pass its values instead, and to a scan its offsets too""",
    )
