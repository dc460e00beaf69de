"""How the public functions call their ops: quickly, and with a clear error for a wrong type."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from torch_ext._extension import _C, build_info, left_out

NUMBERS: Any = (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)
# By a schema's type: its name in a message, and what torch may take for it besides tensors.
_TYPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "Tensor": ("a tensor", lambda value: False),
    "Scalar": ("a Python number", lambda value: isinstance(value, NUMBERS)),
    "int": ("an int", lambda value: hasattr(value, "__index__")),
    "bool": ("a bool", lambda value: hasattr(value, "__bool__")),
    "ScalarType": ("a torch.dtype", lambda value: isinstance(value, (torch.dtype, int))),
    "None": ("None", lambda value: value is None),
}


@dataclass(frozen=True)
class Operator:
    """Two ways to call an op. Both take every argument of its schema, in the schema's order."""

    name: str
    traceable: Callable[..., Any]  # From torch.ops.
    direct: Callable[..., Any]  # Spares plain tensors the parsing that torch.ops does.


def operator(family: str, name: str, overload: str | None = None) -> Operator:
    """Returns an op, or one of its overloads. If this build lacks it, calls say so."""
    if family not in build_info.families:

        def refuse(*arguments: Any, **options: Any) -> NoReturn:
            raise left_out(family, name)

        return Operator(name, refuse, refuse)

    packet = getattr(torch.ops.torch_ext, name)
    op = getattr(packet, overload) if overload else packet
    overloads = [
        "" if each == "default" else each for each in ([overload] if overload else op.overloads())
    ]
    direct = _C.direct_call(f"torch_ext::{name}", overloads, _checking_types(name, overloads, op))
    return Operator(name, op, direct)


def quick(op: Operator) -> Callable[..., Any]:
    return op.traceable if is_dynamo_compiling() else op.direct


def as_python(value: Any) -> Any:
    """Torch's ops take no NumPy scalar for a number."""
    return value.item() if isinstance(value, np.generic) else value


def _checking_types(
    name: str, overloads: Sequence[str], op: Callable[..., Any]
) -> Callable[..., Any]:
    """Torch would answer a wrong type with a page of schemas, and take None for any tensor."""
    types: dict[str, set[str]] = defaultdict(set)
    for overload in overloads:
        for key, kind, is_optional in _C.parameters_of(f"torch_ext::{name}", overload):
            types[key] |= {kind.replace("SymInt", "int"), *["None"] * is_optional}
    allowed = {key: [_TYPES[kind] for kind in _TYPES if kind in types[key]] for key in types}

    def call(*arguments: Any, **options: Any) -> Any:
        for key, value in (*zip(allowed, arguments, strict=False), *options.items()):
            if hasattr(value, "__torch_function__"):
                continue
            if not any(takes(value) for _, takes in allowed[key]):
                wanted = " or ".join(words for words, _ in allowed[key])
                given = "None" if value is None else type(value).__name__
                raise TypeError(f"{name}: {key} must be {wanted}, not {given}")
        return op(*arguments, **options)

    return call
