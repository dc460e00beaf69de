"""What the backend needs of process groups, for which torch has only private names.

- A group's backend object allocates shared tensors, but only `_get_backend` returns it.
- Gloo's connections must not be lazy, whatever TORCH_GLOO_LAZY_INIT says: a lazy one blocks the
  rank that first uses it until its peer does too. Only Gloo's private options can say so.
- Recent releases have a hook through which the flight recorder follows any backend. Earlier ones
  keep the recorder to NCCL and Gloo.

Needed for: every torch.
"""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def cpu_backend(group: dist.ProcessGroup) -> Any:
    backend = group._get_backend(torch.device("cpu"))
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the backend.
    return getattr(backend, "wrapped_pg", backend)


def eager_gloo_group(
    store: dist.Store, rank: int, size: int, timeout: timedelta, interfaces: list[str]
) -> Any:
    """A Gloo group for sends and receives alone. With no `interfaces`, Gloo chooses one."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    devices = [gloo.create_device(interface=name, lazy_init=False) for name in interfaces]
    options._devices = devices or [gloo.create_default_device(lazy_init=False)]
    options._timeout = timeout
    options._threads = 1
    return gloo(store, rank, size, options)


def flight_recorder_follows_backends() -> bool:
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    return hasattr(dist.distributed_c10d, "FlightRecorderHook") and int(size or 1) > 0
