"""The table of ops behind the compile backend, the override, ONNX, DTensor and jagged tensors.

All else that those need is read from each op's schema, where arguments have the same names.
"""

from dataclasses import dataclass
from math import inf

import torch

from torch_ext._compat.schemas import OpOverload, argument_names
from torch_ext._extension import _C  # noqa: F401 (registers the ops)


@dataclass(frozen=True)
class Op:
    name: str
    identity: float | None = None  # What an exclusive scan starts with.

    @property
    def overloads(self) -> list[OpOverload]:
        packet = getattr(torch.ops.torch_ext, self.name)
        return [getattr(packet, overload) for overload in packet.overloads()]

    @property
    def traced(self) -> list[OpOverload]:
        """The overloads that reach a traced graph. The others are written in terms of these."""
        composite = torch.DispatchKey.CompositeImplicitAutograd
        return [op for op in self.overloads if not op.has_kernel_for_dispatch_key(composite)]

    @property
    def ours(self) -> OpOverload:
        return getattr(torch.ops.torch_ext, self.name).default

    @property
    def theirs(self) -> OpOverload:
        return getattr(torch.ops.aten, self.name).default

    @property
    def in_torch(self) -> bool:
        return hasattr(torch.ops.aten, self.name)

    @property
    def is_elementwise(self) -> bool:
        """Any other op reads along `dim`, or if it has none, along the last dimension."""
        return argument_names(self.ours) == ["a", "b", "dtype"]


_ALL = (
    Op("gcd"),
    Op("lcm"),
    Op("cumsum", identity=0),
    Op("cumprod", identity=1),
    Op("logcumsumexp", identity=-inf),
    Op("cummax"),
    Op("cummin"),
    Op("linear_scan"),
    Op("lengths_to_offsets"),
    Op("_recurrence"),
    Op("_softmax_sum"),
    Op("_softmax_correction"),
    Op("_record_sum"),
    Op("_wide_cumprod"),
)
# A build may leave out a family of ops.
OPS = tuple(op for op in _ALL if hasattr(torch.ops.torch_ext, op.name))
