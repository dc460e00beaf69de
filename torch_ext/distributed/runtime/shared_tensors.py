"""Tensors that the other ranks of a host read in place."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from _torch_ext_autoload import NAME  # noqa: PLC2701 (our own)
from torch_ext._compat.process_groups import cpu_backend


def uses_our_backend(group: dist.ProcessGroup | None, device: torch.device) -> bool:
    return f"{device.type}:{NAME}" in dist.get_backend_config(group).split(",")


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """Returns an uninitialised CPU tensor that the host's other ranks in `group` can read in place.

    A collective of that group makes no staging copy when every rank's input is such a tensor, or a
    contiguous view of one. In all else it is an ordinary tensor, and for a group with another
    backend, or without this rank, it is just that. Each rank allocates on its own, whatever and
    whenever it likes.
    """
    listed: Any = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    shape = [operator.index(length) for length in listed]
    if min(shape, default=0) < 0 or math.prod(shape) >= 2**63:
        raise ValueError(f"empty: no tensor can have the shape {tuple(shape)}")
    cpu = torch.device("cpu")
    if dist.get_rank(group) < 0 or not uses_our_backend(group, cpu):
        return torch.empty(shape, dtype=dtype, device=cpu)
    group = group or dist.group.WORLD
    assert group is not None
    backend = cpu_backend(group)
    dtype = dtype or torch.get_default_dtype()
    # Detached, it is no view to autograd, just as torch.empty's result is none.
    return backend.allocate_tensor(math.prod(shape), dtype=dtype, device=cpu).view(shape).detach()
