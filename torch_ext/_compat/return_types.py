"""`torch.return_types` under Dynamo, which puts a whole pair into the first field of one.

Needed for: torch 2.5 to 2.10.
"""

from typing import Any, NamedTuple

import torch

from torch_ext._compat.version import TORCH


class _ValuesAndIndices(NamedTuple):
    values: torch.Tensor
    indices: torch.Tensor


def values_and_indices(return_type: Any, pair: tuple[torch.Tensor, torch.Tensor]) -> Any:
    if TORCH < (2, 11) and torch.compiler.is_dynamo_compiling():
        return _ValuesAndIndices(*pair)
    return return_type(pair)
