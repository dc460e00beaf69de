"""What `import torch_ext` registers with torch, besides the ops themselves.

DTensor and Inductor take longer to import than all of this package, so their parts wait until the
program imports them. A rule's own code is loaded at its first call, where a failure can be raised.
"""

import importlib
from functools import partial
from typing import Any

import torch

from torch_ext._compat.compile_cache import key_by_build
from torch_ext._compat.version import TORCH
from torch_ext.graph.after_import import after_import
from torch_ext.graph.table import OPS, Op


def register() -> None:
    after_import("torch.distributed.tensor", _register_dtensor_rules)
    after_import("torch._inductor.config", key_by_build)
    if (2, 11) <= TORCH < (2, 13):
        after_import("torch._inductor.lowering", _mend_aot_inductor)


def _register_dtensor_rules() -> None:
    from torch.distributed.tensor import DTensor

    # A strategy from `register_sharding` could not exchange totals, or take plain offsets.
    for op in OPS:
        for overload in op.traced:
            torch.library.register_torch_dispatch(overload, DTensor, partial(_on_dtensors, op))


def _on_dtensors(op: Op, cls: type, overload: Any, types: Any, args: Any, kwargs: Any) -> Any:
    try:
        rule = importlib.import_module("torch_ext.graph.dtensor")
    except (ImportError, AttributeError) as error:
        raise NotImplementedError(
            f"{op.name}: torch_ext's rule for DTensor does not load with torch "
            f"{torch.__version__}: {error}"
        ) from error
    return rule.run(op, overload, args, kwargs)


def _mend_aot_inductor() -> None:
    from torch_ext._compat.aot_dtype import compile_dtype_as_casts

    compile_dtype_as_casts(overload for op in OPS for overload in op.traced)
