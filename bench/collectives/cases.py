"""A collective in any of its forms, and the call that makes it on a group."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bench.harness import Call, dtype_name
from torch_ext._compat.collectives import all_gather_single, reduce_scatter_single
from torch_ext.distributed import empty

KIB, MIB = 1 << 10, 1 << 20
EXCHANGES = ("send and receive", "all-to-all", "gather", "scatter")
_COALESCED_TENSORS = 4
_PERIOD = 65521  # Of the values, which would take longer to draw than to reduce.


@dataclass(frozen=True)
class Case:
    collective: str
    size: int
    """The bytes of a rank's larger side, before they are rounded to whole blocks."""
    dtype: torch.dtype = torch.float32
    op: str = "SUM"
    form: str = "tensor"  # Or list, uneven or coalesced.
    layout: str = "contiguous"  # Or strided or transposed.
    interface: str = "blocking"  # Or async or functional.

    def __str__(self) -> str:
        units = (MIB, "MiB") if self.size >= MIB else (KIB, "KiB") if self.size >= KIB else (1, "B")
        words = [f"{self.size / units[0]:.4g} {units[1]} {dtype_name(self.dtype)}"]
        words += [self.op, self.form, self.layout]
        return " ".join(word for word in words if word not in (Case.op, Case.form, Case.layout))


class Prepared(NamedTuple):
    call: Call
    outputs: list[Tensor]
    inputs: list[Tensor]

    def result(self) -> list[Tensor]:
        returned = self.call()
        return returned if isinstance(returned, list) else self.outputs


def prepare(case: Case, group: dist.ProcessGroup, shared: bool = False) -> Prepared:
    """Every group of the same ranks gets the same inputs."""
    if case.collective in EXCHANGES:
        return _exchange(case, group)
    outputs, inputs = _tensors(case, group, shared)
    if case.interface == "functional":
        return Prepared(_functional(case, group, inputs), outputs, inputs)
    if case.layout == "contiguous" or dist.get_backend(group) != "gloo":
        return Prepared(_direct(case, group, outputs, inputs), outputs, inputs)

    # Gloo ignores strides, so its users copy.
    dense_inputs = [tensor.contiguous() for tensor in inputs]
    dense_outputs = dense_inputs if outputs is inputs else [each.contiguous() for each in outputs]
    dense = _direct(case, group, dense_outputs, dense_inputs)

    def through_copies() -> None:
        torch._foreach_copy_(dense_inputs, inputs)
        dense()
        torch._foreach_copy_(outputs, dense_outputs)

    return Prepared(through_copies, outputs, inputs)


def assert_agree(case: Case, *calls: Prepared) -> None:
    """None may have been called before."""
    first, *others = [call.result() for call in calls]
    if case.collective == "reduce" and dist.get_rank() != 0:
        return
    for other in others:
        if not all(map(torch.equal, first, other)):  # AVG may round another way.
            torch.testing.assert_close(first, other, msg=lambda text: f"{case!r}: {text}")


def _tensors(
    case: Case, group: dist.ProcessGroup, shared: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the inputs, which are one list if the collective works in place."""
    ranks, copies = group.size(), _COALESCED_TENSORS if case.form == "coalesced" else 1
    count = max(case.size // case.dtype.itemsize // copies, 1)
    generator = torch.Generator().manual_seed(group.rank())

    def new(rows: int, columns: int) -> Tensor:
        allocate: Callable[..., Tensor] = partial(empty, group=group) if shared else torch.empty
        if case.layout == "transposed":
            tensor = allocate(columns, rows, dtype=case.dtype).t()
        elif case.layout == "strided":
            tensor = allocate(2 * rows * columns, dtype=case.dtype)[::2]
        else:
            tensor = allocate(rows * columns, dtype=case.dtype)
        # Sums and products of these are exact in any order.
        bits = torch.randint(2, (min(tensor.numel(), _PERIOD),), generator=generator)
        period = (bits if case.dtype is torch.bool else 2 * bits - 1).to(case.dtype)
        values = period.repeat(math.ceil(tensor.numel() / _PERIOD))[: tensor.numel()]
        (tensor.t() if case.layout == "transposed" else tensor).view(-1).copy_(values)
        return tensor

    columns = math.isqrt(max(count // ranks, 1)) if case.layout == "transposed" else 1
    if case.collective not in ("reduce-scatter", "all-gather"):
        tensors = [new(count // columns, columns) for _ in range(copies)]
        return tensors, tensors
    rows = [max(count // ranks // columns, 1)] * ranks
    if case.form == "uneven":
        rng = random.Random(count)
        rows = [rng.randint(1, 2 * each) for each in rows]
    wholes = rows if case.form in ("list", "uneven") else [sum(rows)] * copies
    larger = [new(each, columns) for each in wholes]
    smaller = [new(rows[group.rank()], columns) for _ in range(copies)]
    return (larger, smaller) if case.collective == "all-gather" else (smaller, larger)


def _direct(
    case: Case, group: dist.ProcessGroup, outputs: list[Tensor], inputs: list[Tensor]
) -> Call:
    """The call through torch.distributed."""
    op = getattr(dist.ReduceOp, case.op)
    starts: list[Callable[..., Any]]
    if case.form == "uneven" and case.collective == "all-gather" and group.name() == "gloo":
        # Gloo refuses this, so its users broadcast each block.
        starts = [
            partial(_broadcast_block, each, rank, inputs[0]) for rank, each in enumerate(outputs)
        ]
    elif case.form in ("list", "uneven") and case.collective == "all-gather":
        starts = [partial(dist.all_gather, outputs, inputs[0])]
    elif case.form in ("list", "uneven"):
        starts = [partial(dist.reduce_scatter, outputs[0], inputs, op)]
    else:
        starts = [
            {
                "reduce-scatter": partial(reduce_scatter_single, output, source, op),
                "all-gather": partial(all_gather_single, output, source),
                "all-reduce": partial(dist.all_reduce, output, op),
                "reduce": partial(dist.reduce, output, 0, op),
                "broadcast": partial(dist.broadcast, output, 0),
                "barrier": partial(dist.barrier),
            }[case.collective]
            for output, source in zip(outputs, inputs, strict=True)
        ]
    is_async = case.interface == "async"

    def coalesced() -> None:
        with dist._coalescing_manager(group, async_ops=is_async) as manager:
            for start in starts:
                start(group=group)
        manager.wait()

    def one_by_one() -> None:
        for work in [start(group=group, async_op=is_async) for start in starts]:
            if work is not None:
                work.wait()

    if case.form == "coalesced":
        return coalesced
    return one_by_one if is_async or len(starts) > 1 else partial(starts[0], group=group)


def _exchange(case: Case, group: dist.ProcessGroup) -> Prepared:
    """Rank 0 is the root. A send and receive is a round trip between two ranks."""
    rank, ranks = group.rank(), group.size()
    blocks = 1 if case.collective == "send and receive" else ranks
    count = max(case.size // case.dtype.itemsize // blocks, 1)
    lengths = {"gather": (blocks, 1), "scatter": (1, blocks)}.get(case.collective, (blocks, blocks))
    output = torch.zeros(lengths[0] * count, dtype=case.dtype)
    source = (torch.arange(lengths[1] * count) % _PERIOD + rank).to(case.dtype)

    def listed(tensor: Tensor) -> list[Tensor] | None:
        return None if rank else list(tensor.chunk(ranks))

    def round_trip() -> None:
        if rank == 0:
            dist.send(source, 1, group)
            dist.recv(output, 1, group)
        else:
            dist.recv(output, 0, group)
            dist.send(output, 0, group)

    calls: dict[str, Call] = {
        "send and receive": round_trip,
        "all-to-all": partial(dist.all_to_all_single, output, source, group=group),
        "gather": partial(dist.gather, source, listed(output), 0, group),
        "scatter": partial(dist.scatter, output, listed(source), 0, group),
    }
    return Prepared(calls[case.collective], [output], [source])


def _broadcast_block(block: Tensor, owner: int, own: Tensor, **options: Any) -> Any:
    if owner == dist.get_rank():
        block.copy_(own)
    return dist.broadcast(block, owner, **options)


def _functional(case: Case, group: dist.ProcessGroup, inputs: list[Tensor]) -> Call:
    """The call through the ops that DTensor and compiled graphs use. It returns the outputs."""
    ops = torch.ops._c10d_functional
    name, *options = {
        "reduce-scatter": ("reduce_scatter_tensor", case.op.lower(), group.size()),
        "all-gather": ("all_gather_into_tensor", group.size()),
        "all-reduce": ("all_reduce", case.op.lower()),
        "broadcast": ("broadcast", 0),
    }[case.collective]
    options.append(group.group_name)
    if case.form == "coalesced":
        many = getattr(ops, f"{name}_coalesced").default
        return lambda: [ops.wait_tensor.default(each) for each in many(inputs, *options)]
    one = getattr(ops, str(name)).default
    return lambda: [ops.wait_tensor.default(one(inputs[0], *options))]
