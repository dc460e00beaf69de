"""Makes "torch_ext" a name that torch.distributed knows.

Torch calls `register` in every `import torch`. So this module stands outside the package, and
imports it only when a group is created: a stale build must never break torch itself.
"""

from typing import Any

NAME = "torch_ext"


def _create_backend(options: Any, backend_options: Any) -> Any:
    from torch_ext.distributed.backend import create_backend

    return create_backend(options)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create_backend, extended_api=True, devices=["cpu"])
