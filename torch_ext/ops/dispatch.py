"""The quickest correct way from Python into the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from torch_ext._extension import _C, build_info, left_out


def caller(family: str, name: str, overload: str = "") -> Callable[..., Any]:
    """Returns a function that calls an op with all its schema's arguments, by position."""

    def refuse(*arguments: Any) -> Any:
        raise left_out(family, name)

    if family not in build_info.families:
        return refuse

    op = getattr(getattr(torch.ops.torch_ext, name), overload or "default")
    keywords = tuple(argument.name for argument in op._schema.arguments if argument.kwarg_only)
    positional = len(op._schema.arguments) - len(keywords)

    def general(*arguments: Any) -> Any:
        named = dict(zip(keywords, arguments[positional:], strict=True))
        return op(*arguments[:positional], **named)

    direct = _C.direct_call(f"torch_ext::{name}", overload, general)

    def call(*arguments: Any) -> Any:
        return general(*arguments) if is_dynamo_compiling() else direct(*arguments)

    return call
