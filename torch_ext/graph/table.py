"""The table of ops that drives the compile backend, the override, ONNX export and DTensor."""

from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch._ops import OpOverload

from torch_ext._extension import build_info
from torch_ext.graph.gains import Gain


@dataclass(frozen=True)
class Op:
    name: str
    family: str
    # The overloads that reach a traced graph. The others are written in terms of these.
    overloads: tuple[str, ...] = ("default",)
    # Whether torch has an op of this name, for which this one can stand in.
    in_torch: bool = False
    # Where a compiled graph gains by the swap. None: never swap.
    gain: Gain | None = None
    # Whether to swap it in before autograd, at any size, for the sake of its derivative.
    swaps_derivative: bool = False
    # What an exclusive scan starts with.
    identity: float | None = None
    # The function in torch_ext.onnx that writes it in standard operators.
    onnx: str | None = None
    # The axis along which it reads, where no `dim` argument says so. None: it is elementwise.
    axis: int | None = None
    # Whether shards along that axis need only each other's totals.
    adds_totals: bool = False

    @property
    def ours(self) -> tuple[OpOverload, ...]:
        packet = getattr(torch.ops.torch_ext, self.name)
        return tuple(getattr(packet, overload) for overload in self.overloads)

    @property
    def theirs(self) -> OpOverload:
        return getattr(torch.ops.aten, self.name).default


_WITH_NUMBER = ("default", "Tensor_Scalar")
_SUMS = Gain(4096, {torch.float64: (0, 64), torch.complex64: (0, 127), torch.complex128: (0, inf)})
_PRODUCTS = Gain(
    4096,
    {
        torch.float32: (0, 16),
        torch.float64: (0, 511),
        torch.int64: (16, inf),
        torch.complex64: (0, 8),
        torch.complex128: (0, 127),
    },
)
_EXTREMA = Gain(4096, {torch.int32: (32, inf), torch.int64: (64, 256)})
_ALL = (
    Op("gcd", "gcd", _WITH_NUMBER, in_torch=True, gain=Gain(256), onnx="gcd"),
    # Never swapped into a graph: it raises where torch's wraps.
    Op("lcm", "gcd", _WITH_NUMBER, in_torch=True, onnx="lcm"),
    Op("cumsum", "scan", in_torch=True, gain=_SUMS, identity=0, onnx="cumsum", adds_totals=True),
    Op("cumprod", "scan", in_torch=True, gain=_PRODUCTS, swaps_derivative=True, identity=1),
    Op(
        "logcumsumexp",
        "scan",
        in_torch=True,
        gain=Gain(256),
        swaps_derivative=True,
        identity=-inf,
    ),
    Op("cummax", "scan", in_torch=True, gain=_EXTREMA),
    Op("cummin", "scan", in_torch=True, gain=_EXTREMA),
    Op("linear_scan", "scan"),
    Op("lengths_to_offsets", "scan", onnx="lengths_to_offsets", axis=-1),
    Op("_recurrence", "scan"),
    Op("_softmax_sum", "scan"),
    Op("_softmax_correction", "scan"),
    Op("_record_sum", "scan"),
)
OPS = tuple(op for op in _ALL if op.family in build_info.families)


def named_arguments(
    overload: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """All of a call's arguments by name, in the schema's order, with defaults filled in."""
    return {
        argument.name: args[i]
        if i < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(overload._schema.arguments)
    }
