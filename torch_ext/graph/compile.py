"""The backend behind `torch.compile(backend="torch_ext")`: our rewrites, then Inductor."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from torch_ext._extension import _C
from torch_ext.graph.rewrite import rewrite, swap_before_autograd

# The later of Inductor's two hooks, so that its own patterns, such as the cumsum of a constant,
# get the first pick.
_HOOK = "post_grad_custom_post_pass"


@functools.cache
def _fingerprint() -> str:
    """Covers the extension too: a cached backward graph was traced from its derivatives."""
    files = [*sorted(Path(__file__).parent.glob("*.py")), Path(str(_C.__file__))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class RewritePass(CustomGraphPass):
    """Runs on each forward and backward graph, after any passes that were already on its hook."""

    def __init__(self, earlier: Sequence[Callable[[Graph], None]] = ()) -> None:
        self._earlier = earlier

    def __call__(self, graph: Graph) -> None:
        for earlier in self._earlier:
            earlier(graph)
        rewrite(graph)

    def uuid(self) -> Any:
        """Part of the key of Inductor's caches. None keeps the graph out of them."""
        others = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self._earlier]
        return None if None in others else (_fingerprint(), *others)


class _Backend:
    __name__ = "torch_ext"

    def __init__(self) -> None:
        self._uses_cuda_graphs = False

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        inductor = torch._TorchCompileInductorWrapper(mode, options, None)
        earlier = inductor.config.get(_HOOK, getattr(config, _HOOK)) or ()
        inductor.config[_HOOK] = RewritePass([earlier] if callable(earlier) else earlier)
        self._uses_cuda_graphs |= inductor.config.get("triton.cudagraphs", config.triton.cudagraphs)
        for part in module.modules():
            if isinstance(part, GraphModule):
                swap_before_autograd(part.graph)
                part.recompile()
        return inductor(module, inputs)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        if self._uses_cuda_graphs:
            torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


backend = _Backend()
