"""Works around two faults of `torch.onnx.export`, from inside a translation.

It marks every model as opset 18 and converts it afterwards, and beyond 25 its converter fails on
any newer operator; a model that is already marked with the opset asked for is not converted. And it
rounds a Python float to float32 on its way into a float64 tensor.

Needed for: torch 2.11 and later.
"""

from typing import Any

import torch
from onnxscript import evaluator

_EXPORTERS_OPSET = 18
# Torch's ops that become DFT and GridSample, which do need converting: opset 20 changed them.
_NEED_CONVERTING = ("fft", "stft", "grid_sampler")


class _Version(int):
    """The exporter's functions are inlined only into a model whose opset does not differ."""

    def __ne__(self, other: object) -> bool:
        return other not in (_EXPORTERS_OPSET, int(self))


def _traced_node(operand: Any) -> Any:
    return (operand.producer() or operand).meta.get("node")


def unrounded(operand: Any) -> Any:
    """The Python float that a float64 tensor with no dimensions was made of, or else the tensor."""
    traced, aten = _traced_node(operand), torch.ops.aten
    if traced is None or traced.target not in (aten.scalar_tensor.default, aten.full.default):
        return operand
    value, number = traced.meta["val"], traced.args[-1]
    is_number = value.dim() == 0 and value.dtype == torch.float64 and isinstance(number, float)
    return number if is_number else operand


def claim_opset(operand: Any, least: int) -> Any:
    """The opset being exported, if it is `least` or later and the model can be marked with it.

    `operand` is any argument of the translation that is a tensor. Otherwise returns None.
    """
    recorder: Any = evaluator.default()
    traced = _traced_node(operand)
    if recorder.opset.version < least or traced is None or operand.graph.name != "main_graph":
        return None
    graphs = [part.graph for part in traced.graph.owning_module.modules() if hasattr(part, "graph")]
    calls = [str(n.target) for graph in graphs for n in graph.nodes if n.op == "call_function"]
    if any(word in call for call in calls for word in _NEED_CONVERTING):
        return None
    operand.graph.opset_imports[""] = _Version(recorder.opset.version)
    return recorder.opset
