"""Runs Inductor as `torch.compile` does, with two more passes over its graphs.

Inductor, its hooks for passes and its handling of `mode=` and `options=` are all private.

Needed for: torch 2.11 and later.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config, custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from torch_ext._compat.compile_cache import fingerprint
from torch_ext._compat.version import TORCH

# The kind of pass that is told whether the graph is for inference. Torch 2.11 has none.
_INFERENCE_AWARE = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)
_Pass: Any = _INFERENCE_AWARE or CustomGraphPass


class _Passes(_Pass):
    """The program's own passes on the hook, and then ours. In torch 2.11 a hook takes no list."""

    def __init__(self, theirs: Sequence[Any], ours: Callable[[Graph], None]) -> None:
        self._theirs, self._ours = theirs, ours

    def __call__(self, graph: Graph, is_inference: bool = False) -> None:
        for run in self._theirs:
            if _INFERENCE_AWARE and isinstance(run, _INFERENCE_AWARE):
                run(graph, is_inference=is_inference)
            else:
                run(graph)
        self._ours(graph)

    def uuid(self) -> Any:
        """Part of the key of Inductor's caches. None keeps the graph out of them."""
        theirs = [run.uuid() if isinstance(run, CustomGraphPass) else None for run in self._theirs]
        return None if None in theirs else (fingerprint(), *theirs)


class Inductor:
    """Compiles with two passes, each ahead of those of Inductor's own at its stage.

    `on_joint` sees the forward and backward graph as one, before constants are folded. `on_each`
    sees the two after they are split.
    """

    def __init__(self, on_joint: Callable[[Graph], None], on_each: Callable[[Graph], None]) -> None:
        self._passes = {"joint_custom_pre_pass": on_joint, "post_grad_custom_pre_pass": on_each}
        self._uses_cuda_graphs = False

    def compile(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        mode: str | None,
        options: dict[str, Any] | None,
        name: str | None,
    ) -> Any:
        named = {"name": name} if TORCH >= (2, 13) else {}
        inductor = torch._TorchCompileInductorWrapper(mode, options, None, **named)
        for hook, ours in self._passes.items():
            theirs = inductor.config.get(hook, getattr(config, hook)) or ()
            inductor.config[hook] = _Passes([theirs] if callable(theirs) else theirs, ours)
        self._uses_cuda_graphs |= inductor.config.get("triton.cudagraphs", config.triton.cudagraphs)
        return inductor(module, inputs)

    def reset(self) -> None:
        if self._uses_cuda_graphs:
            torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()
