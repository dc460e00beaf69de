"""Makes "torch_ext" a name that torch.distributed knows.

Torch calls `register` in every `import torch`. So this module stands outside the package, and
imports it only when a group is created: a stale build must never break torch itself.
"""

from typing import Any

NAME = "torch_ext"


def _create_backend(options: Any, backend_options: Any) -> Any:
    from torch_ext.distributed.runtime.backend import create_backend

    return create_backend(options)


class _UnlistedPlugins(dict[str, Any]):
    """Torch's table of plugins, which finds ours but does not list it.

    Up to 2.13, a group made with "cpu:gloo" is left without a default backend if the table lists
    anything at all, and installing this package must not change jobs that do not use it.
    """

    def keys(self) -> Any:
        return [name for name in self if name != NAME.upper()]


def register() -> None:
    import torch
    import torch.distributed as dist

    if dist.is_available() and NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create_backend, extended_api=True, devices=["cpu"])
        if torch.__version__ < "2.14":
            dist.Backend._plugins = _UnlistedPlugins(dist.Backend._plugins)
