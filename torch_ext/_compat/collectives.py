"""What torch.distributed's public names lack on some release.

- Torch 2.13 renamed two collectives, and warns of the old names.
- In torch 2.11, only a ReduceOp's pickled state shows the factor of a PREMUL_SUM.
- An op's schema cannot hold a process group, so torch's own functional collectives pass its name.
  The function that finds a group by its name is private.

Needed for: every torch.
"""

from typing import Any

import torch.distributed as dist

reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def premul_factor(op: Any) -> float:
    return float(op.factor if hasattr(type(op), "factor") else op.__getstate__()[1])


def group_named(name: Any) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)
