"""Keeps `dtype=` out of AOTInductor packages, for the releases of torch that would misread it.

Their runtime takes the number under which a custom op's dtype argument was saved for a ScalarType,
which it is not, and so passes the next dtype along. Here the argument becomes casts instead.
"""

from functools import partial
from typing import Any

import torch
from torch._inductor import decomposition, lowering
from torch._inductor.virtualized import V
from torch._library.utils import get_layout_constraint_tag
from torch._ops import OpOverload

from torch_ext.graph.table import OPS, Op, named_arguments


def _as_casts(op: Op, overload: OpOverload, *args: Any, **kwargs: Any) -> Any:
    arguments = named_arguments(overload, args, kwargs)
    dtype = arguments.pop("dtype")
    if dtype is None or V.aot_compilation is not True:
        return NotImplemented
    for name, x in arguments.items():
        if not isinstance(x, torch.Tensor) or name == "offsets":
            continue
        # A scan casts its input first anyway, but gcd and lcm read theirs exactly.
        if op.family == "gcd" and torch.promote_types(x.dtype, dtype) != dtype:
            raise NotImplementedError(
                f"{op.name}: under AOTInductor, narrowing {x.dtype} needs torch 2.13"
            )
        arguments[name] = x.to(dtype)
    return overload(**arguments).to(dtype)


for _op in OPS:
    for _overload in _op.ours:
        if any(argument.name == "dtype" for argument in _overload._schema.arguments):
            _layout = lowering.tag_to_layout_constraint(get_layout_constraint_tag(_overload))
            lowering.make_fallback(_overload, _layout, warn=False)
            decomposition.decompositions[_overload] = partial(_as_casts, _op, _overload)
decomposition.fast_random_decomps.cache_clear()
