"""The backend behind `torch.compile(backend="torch_ext")`: our rewrites, then Inductor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

try:
    from torch_ext._compat.inductor import Inductor
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"torch_ext's compile backend needs torch 2.11 to 2.16, and does not load with torch "
        f"{torch.__version__}: {error}"
    ) from error

from torch_ext.graph.rewrite import fuse_scans, swap_ops
from torch_ext.graph.swap import swap_before_autograd


class _Backend:
    __name__ = "torch_ext"

    def __init__(self) -> None:
        self._inductor = Inductor(swap_ops, fuse_scans)

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        name: str | None = None,
    ) -> Any:
        for part in module.modules():  # The bodies of `cond`, `checkpoint` and the like too.
            if isinstance(part, GraphModule):
                swap_before_autograd(part.graph)
                part.recompile()
        return self._inductor.compile(module, inputs, mode, options, name)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        self._inductor.reset()


backend = _Backend()
