"""Makes "torch_ext" a backend name that torch.distributed knows, with no import by the user.

From 2.16, torch calls `register` when a job first names the backend. Before, it calls
`try_to_register` in every `import torch`. So this module stands outside the package, and imports it
only when a group is created: a stale or missing build must never break torch itself. For the same
reason its one workaround is here, and not in torch_ext/_compat.
"""

import contextlib
from typing import Any

NAME = "torch_ext"


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create_backend, extended_api=True, devices=["cpu"])
        _hide_from_plugin_list()


def try_to_register() -> None:
    # `import torch_ext` tries again, and shows the cause.
    with contextlib.suppress(Exception):
        register()


def _create_backend(options: Any, backend_options: Any) -> Any:
    from torch_ext.distributed.runtime.backend import create_backend

    return create_backend(options)


def _hide_from_plugin_list() -> None:
    """Lets torch's private table of plugins find ours, but not list it.

    A group made with "cpu:gloo" is left without a default backend if the table lists anything at
    all, and installing this package must not change jobs that do not use it.
    tests/compat/test_autoload.py fails once that is no longer so.

    Needed for: torch 2.11 to 2.13, and some earlier releases.
    """
    import torch
    import torch.distributed as dist

    class Plugins(dict[str, Any]):
        def keys(self) -> Any:
            return [name for name in self if name != NAME.upper()]

    if tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 13):
        dist.Backend._plugins = Plugins(dist.Backend._plugins)  # noqa: SLF001
