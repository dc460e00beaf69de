"""What `import torch_ext` registers with torch, besides the ops themselves.

Each part waits until the program imports the module of torch's that it serves, as some take longer
to import than all of this package. A rule's own code loads at its first call, where it can raise.
"""

import importlib
from functools import partial
from typing import Any

import torch

from torch_ext._compat.compile_cache import key_by_build
from torch_ext._compat.schemas import OpOverload
from torch_ext._compat.version import TORCH
from torch_ext.graph.after_import import after_import
from torch_ext.graph.table import OPS, Op


def register() -> None:
    after_import("torch.distributed.tensor", _register_dtensor_rules)
    after_import("torch.nested._internal.nested_tensor", _register_jagged_rules)
    after_import("torch._inductor.config", key_by_build)
    if (2, 11) <= TORCH < (2, 13):
        after_import("torch._inductor.lowering", _mend_aot_inductor)


def _register_dtensor_rules() -> None:
    from torch.distributed.tensor import DTensor

    # A strategy from `register_sharding` could not exchange totals, or take plain offsets.
    for op in OPS:
        for overload in op.traced:
            _register_rule("dtensor", op, overload, DTensor)


def _register_jagged_rules() -> None:
    from torch_ext._compat.jagged import NestedTensor

    for op in OPS:
        for overload in op.overloads if not (op.is_elementwise or op.name[0] == "_") else ():
            # The first is for inference mode, in which no call reaches autograd.
            _register_rule("jagged", op, overload, NestedTensor)
            kernel = partial(_run_rule, "jagged", op, overload)
            torch.library.impl(overload.name(), "AutogradNestedTensor", kernel)


def _register_rule(module: str, op: Op, overload: OpOverload, subclass: type) -> None:
    def rule(cls: type, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _run_rule(module, op, overload, *args, **kwargs)

    torch.library.register_torch_dispatch(overload, subclass, rule)


def _run_rule(module: str, op: Op, overload: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    try:
        rule = importlib.import_module(f"torch_ext.graph.{module}")
    except (ImportError, AttributeError) as error:
        raise NotImplementedError(
            f"{op.name}: torch_ext's {module} rule does not load with torch {torch.__version__}: "
            f"{error}"
        ) from error
    return rule.run(op, overload, args, kwargs)


def _mend_aot_inductor() -> None:
    from torch_ext._compat.aot_dtype import compile_dtype_as_casts

    compile_dtype_as_casts(overload for op in OPS for overload in op.traced)
