"""Reads an op's schema, and names the type of `torch.ops.namespace.op.overload`.

Torch has no public name for either.

Needed for: every torch.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch._ops import OpOverload

__all__ = ["OpOverload", "argument_names", "named_arguments"]


def argument_names(overload: OpOverload) -> list[str]:
    return [argument.name for argument in overload._schema.arguments]


def named_arguments(
    overload: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """All of a call's arguments by name, in the schema's order, with defaults filled in."""
    return {
        argument.name: args[i]
        if i < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(overload._schema.arguments)
    }
