"""Lets a group with this backend tell its sequence number.

The group's method refuses all but torch's own backends without asking them, though the interface
of a backend has the method too. `install` wraps it, with a wrapper that answers only where torch
has raised.

Needed for: torch 2.11 to 2.13.
"""

from typing import Any

import torch.distributed as dist

from _torch_ext_autoload import NAME
from torch_ext._compat.process_groups import cpu_backend
from torch_ext._compat.version import TORCH

_group_class: Any = dist.ProcessGroup
torchs_sequence_number = _group_class._get_sequence_number_for_group


def _sequence_number(group: Any) -> int:
    try:
        return int(torchs_sequence_number(group))
    except RuntimeError:
        has_cpu = any(device.type == "cpu" for device in group._device_types)
        if not has_cpu or cpu_backend(group).name() != NAME:
            raise
    return int(cpu_backend(group)._get_sequence_number_for_group())


def install() -> None:
    if TORCH < (2, 14):
        _group_class._get_sequence_number_for_group = _sequence_number
