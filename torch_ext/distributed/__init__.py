"""The "torch_ext" backend, and its fixed order of reduction for other backends."""

import torch.distributed

from _torch_ext_autoload import register  # noqa: PLC2701 (our own)

if torch.distributed.is_available():
    from torch_ext.distributed.fixed_order import (
        FixedOrderReduceScatter,
        all_reduce,
        fixed_order_hook,
        reduce_scatter,
    )
    from torch_ext.distributed.runtime.shared_tensors import empty

__all__ = ["FixedOrderReduceScatter", "all_reduce", "empty", "fixed_order_hook", "reduce_scatter"]

# Torch has done this already, unless TORCH_DEVICE_BACKEND_AUTOLOAD=0.
register()
