"""The backend's order of reduction, on any backend and device."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_compiling
from torch.distributed import ProcessGroup

from torch_ext._compat.collectives import group_named, premul_factor, reduce_scatter_single
from torch_ext._extension import _C, build_info, require
from torch_ext.distributed.fixed_order import pieces
from torch_ext.distributed.fixed_order.arguments import check_arguments
from torch_ext.distributed.runtime.shared_tensors import empty, uses_our_backend

_Op = dist.ReduceOp | dist.ReduceOp.RedOpType
_OP_TYPES, _SUM = (dist.ReduceOp, dist.ReduceOp.RedOpType), dist.ReduceOp.SUM

# Goes around torch's wrapper and dispatcher, which take longer than a small all-reduce. It returns
# False, having done nothing, unless the group has our backend.
_try_backend = _C.comm.all_reduce if "comm" in build_info.families else lambda *_: False

# Every compiled collective claims to write this tensor. So a compiler can neither drop one whose
# result a rank ignores, nor swap two of them on one rank alone.
with torch.inference_mode(False):
    _ORDER = torch.zeros(1, device="cpu")


def all_reduce(
    tensor: torch.Tensor, op: _Op = dist.ReduceOp.SUM, group: ProcessGroup | None = None
) -> None:
    """Reduces `tensor` across the ranks in the fixed tree, in place.

    An element's bits depend on the ranks' values of it, and not on its position or the tensor's
    size. On any backend and device they are those of the torch_ext backend on one host. A group
    that has the torch_ext backend runs its own all-reduce, which follows its topology.

    Ranks with CPU tensors raise if they disagree on dtype, op or size. With GPU tensors that is not
    checked, because the host would have to wait for the device.
    """
    if group is None:
        group = dist.group.WORLD
    is_plain = not is_compiling() and type(group) is ProcessGroup and type(op) in _OP_TYPES
    if not (is_plain and _try_backend(group, tensor, None if op is _SUM else op)):
        _reduce("all_reduce", tensor, None, op, group)


def reduce_scatter(
    output: torch.Tensor,
    input: torch.Tensor,
    op: _Op = dist.ReduceOp.SUM,
    group: ProcessGroup | None = None,
) -> None:
    """Gives rank r's `output` part r of what `all_reduce` would make of `input`."""
    _reduce("reduce_scatter", output, input, op, group)


def fixed_order_hook(
    group: ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Gives DDP gradients whose bits do not depend on how they are bucketed.

    Register it with `ddp.register_comm_hook(group, fixed_order_hook)`.
    """
    gradients, average = bucket.buffer(), dist.ReduceOp.AVG
    if uses_our_backend(group, gradients.device):
        work = dist.all_reduce(gradients, average, group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])
    future: torch.futures.Future[torch.Tensor]
    if not gradients.is_cuda:
        all_reduce(gradients, average, group)
        future = torch.futures.Future()
        future.set_result(gradients)
        return future
    # The backward pass goes on beside this stream, and whoever waits for the future joins it.
    stream = _side_stream(gradients.device)
    stream.wait_stream(torch.cuda.current_stream(gradients.device))
    with torch.cuda.stream(stream):
        all_reduce(gradients, average, group)
        future = torch.futures.Future(devices=[gradients.device])
        future.set_result(gradients)
    return future


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class FixedOrderReduceScatter:
    """Gives an FSDP2 module gradients whose bits do not depend on how they are bucketed.

    Pass an instance to the module's `set_custom_reduce_scatter`. If the mesh's `group` has the
    torch_ext backend and is given here, the gradient buffers are shared tensors.
    """

    def __init__(self, group: ProcessGroup | None = None) -> None:
        self._group = group

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        if self._group is not None and torch.device(device).type == "cpu":
            return empty(size, dtype=dtype, group=self._group)
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: ProcessGroup,
        op: _Op,
        async_op: bool = False,
    ) -> None:
        reduce_scatter(output_tensor, input_tensor, op, group)


def _reduce(
    caller: str, output: torch.Tensor, input: torch.Tensor | None, op: Any, group: Any
) -> None:
    """An all-reduce has no `input` apart from its `output`."""
    require("comm", f"torch_ext.distributed.{caller}")
    if type(op) not in _OP_TYPES:
        raise TypeError(f"{caller}: op must be a torch.distributed.ReduceOp, not {op!r}")
    if dist.get_world_size(group) < 0:  # This process is not in the group.
        return
    group = dist.group.WORLD if group is None else group
    if not is_compiling():
        _run(output, input, op, group)
    elif type(op) is dist.ReduceOp:  # Dynamo cannot read the factor of a PREMUL_SUM.
        torch.compiler.disable(_run)(output, input, op, group)
    else:
        source = None if input is None else input.detach()
        _run_opaque(output.detach(), source, op.name, group.group_name, _ORDER)


@torch.library.custom_op("torch_ext::_fixed_order_reduce", mutates_args=("output", "order"))
def _run_opaque(
    output: torch.Tensor, input: torch.Tensor | None, op: str, group: str, order: torch.Tensor
) -> None:
    _run(output, input, getattr(dist.ReduceOp, op), group_named(group))


# `_run` takes conjugate and negative views as they are.
_library = torch.library.Library("torch_ext", "IMPL")
for _key in ("Conjugate", "Negative"):
    _library.impl("_fixed_order_reduce", torch.library.fallthrough_kernel, _key)


def _run(output: torch.Tensor, input: torch.Tensor | None, op: Any, group: Any) -> None:
    if uses_our_backend(group, output.device):
        if input is None:
            dist.all_reduce(output, op, group)
        else:
            reduce_scatter_single(output, input, op, group)
        return
    caller = "all_reduce" if input is None else "reduce_scatter"
    # A ReduceOp holds a RedOpType, and may hold a factor.
    name, factor = getattr(op, "op", op).name, 1.0
    if name == "PREMUL_SUM":
        if not hasattr(op, "op"):
            raise ValueError(f"{caller}: PREMUL_SUM needs its factor")
        factor = premul_factor(op)
    check_arguments(caller, output, output if input is None else input, name, factor, group)
    if input is None:
        pieces.all_reduce(output.detach(), name, factor, group)
    else:
        pieces.reduce_scatter(output.detach(), input.detach(), name, factor, group)
