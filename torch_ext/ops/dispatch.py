"""Makes `torch.ops.torch_ext.*` quick to call, and clear about an argument of the wrong type."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch._ops import OpOverload
from torch.compiler import is_dynamo_compiling
from torch.jit._builtins import _register_builtin

from torch_ext._extension import _C, build_info, left_out

NUMBERS: Any = (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)
# By a schema's type: its name in a message, and what torch may take for it besides tensors.
_TYPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "Tensor": ("a tensor", lambda value: False),
    "number": ("a Python number", lambda value: isinstance(value, NUMBERS)),
    "int": ("an int", lambda value: hasattr(value, "__index__")),
    "bool": ("a bool", lambda value: hasattr(value, "__bool__")),
    "ScalarType": ("a torch.dtype", lambda value: isinstance(value, (torch.dtype, int))),
    "None": ("None", lambda value: value is None),
}


def operator(family: str, name: str, overload: str | None = None) -> Any:
    """Returns an op, or one of its overloads. If this build lacks it, calls say so."""
    if family not in build_info.families:
        return _Missing(family, name)
    packet = _quickened(name)
    return packet if overload is None else getattr(packet, overload)


def quick(op: Any) -> Callable[..., Any]:
    """The op without its Python wrapper, which only Dynamo needs."""
    return op if is_dynamo_compiling() else op._op


def as_python(value: Any) -> Any:
    """Torch's ops take no NumPy scalar for a number."""
    return value.item() if isinstance(value, np.generic) else value


@dataclass(frozen=True)
class _Missing:
    family: str
    name: str

    def _op(self, *arguments: Any, **options: Any) -> NoReturn:
        raise left_out(self.family, self.name)

    __call__ = _op


@functools.cache
def _quickened(name: str) -> Any:
    """Puts `_C.direct_call` in front of the function that each of these objects wraps."""
    packet, qualified = getattr(torch.ops.torch_ext, name), f"torch_ext::{name}"
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    for op, choices in [(packet, overloads), *((overload, [overload]) for overload in overloads)]:
        names = [choice._schema.overload_name for choice in choices]
        direct = _C.direct_call(qualified, names, _checked(name, choices, op._op))
        direct.__module__, op._op = op._op.__module__, direct
    _register_builtin(packet._op, qualified)  # TorchScript knows an op by that function.
    return packet


def _checked(
    name: str, overloads: Sequence[OpOverload], call: Callable[..., Any]
) -> Callable[..., Any]:
    """Torch would answer a wrong type with a page of schemas, and take None for any tensor."""
    types: dict[str, list[str]] = defaultdict(list)
    for argument in (argument for op in overloads for argument in op._schema.arguments):
        kind = argument.real_type
        if isinstance(kind, torch.OptionalType):
            types[argument.name] += [str(kind.getElementType()), "None"]
        else:
            types[argument.name].append(str(kind).replace("SymInt", "int"))
    allowed = {key: [_TYPES[kind] for kind in _TYPES if kind in types[key]] for key in types}

    def checked(*arguments: Any, **options: Any) -> Any:
        for key, value in (*zip(allowed, arguments, strict=False), *options.items()):
            if hasattr(value, "__torch_function__") or key not in allowed:
                continue
            if not any(takes(value) for _, takes in allowed[key]):
                wanted = " or ".join(words for words, _ in allowed[key])
                given = "None" if value is None else type(value).__name__
                raise TypeError(f"{name}: {key} must be {wanted}, not {given}")
        return call(*arguments, **options)

    return checked
