"""Registers vmap rules.

`torch.library.register_vmap` walks pytrees on every call, which takes longer than a kernel does on
tens of thousands of elements. Our ops take and return flat tuples, so this does without.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch._ops import OpOverload

_LIBRARY = torch.library.Library("torch_ext", "IMPL", "FuncTorchBatched")
_BATCHED = torch._C.DispatchKeySet(torch._C.DispatchKey.FuncTorchBatched)


class BatchInfo(NamedTuple):
    batch_size: int


def register_vmap(op: OpOverload, rule: Callable[..., Any]) -> None:
    """Takes a rule as `torch.library.register_vmap` does."""

    def kernel(*arguments: Any, **options: Any) -> Any:
        level = _functorch.current_level()
        values, info = list(arguments), None
        dims: list[int | None] = [None] * len(arguments)
        for i, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                values[i], dims[i] = _functorch._unwrap_batched(argument, level)
                if dims[i] is not None:
                    info = BatchInfo(values[i].size(dims[i]))
        with torch._C._ExcludeDispatchKeyGuard(_BATCHED):
            if info is None:
                return op(*arguments, **options)
            result, dim = rule(info, tuple(dims), *values, **options)
        if isinstance(result, Tensor):
            return _functorch._add_batch_dim(result, dim, level)
        return tuple(map(_functorch._add_batch_dim, result, dim, [level] * len(result)))

    _LIBRARY.impl(op, kernel)
