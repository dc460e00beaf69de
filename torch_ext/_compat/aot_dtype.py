"""Keeps `dtype=` out of AOTInductor packages, for the releases of torch that would misread it.

Their runtime takes the number under which a custom op's dtype argument was saved for a ScalarType,
which it is not, and so passes the next dtype along. Here the argument becomes casts instead.

Needed for: torch 2.11 to 2.12.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch._inductor import decomposition, lowering
from torch._inductor.virtualized import V
from torch._library.utils import get_layout_constraint_tag

from torch_ext._compat.schemas import OpOverload, argument_names, named_arguments


def compile_dtype_as_casts(overloads: Iterable[OpOverload]) -> None:
    for overload in overloads:
        if "dtype" in argument_names(overload):
            layout = lowering.tag_to_layout_constraint(get_layout_constraint_tag(overload))
            lowering.make_fallback(overload, layout, warn=False)
            decomposition.decompositions[overload] = partial(_as_casts, overload)
    decomposition.fast_random_decomps.cache_clear()


def _as_casts(overload: OpOverload, *args: Any, **kwargs: Any) -> Any:
    arguments = named_arguments(overload, args, kwargs)
    dtype = arguments.pop("dtype")
    if dtype is None or V.aot_compilation is not True:
        return NotImplemented
    if "x" in arguments:  # These scans cast their input first anyway.
        arguments["x"] = arguments["x"].to(dtype)
    else:  # The other ops read their operands exactly, so those may only be widened.
        for name in ("a", "b"):
            if not isinstance(x := arguments[name], torch.Tensor):
                continue
            wide = torch.promote_types(x.dtype, dtype)
            if wide != dtype and "dim" not in arguments:  # gcd and lcm would have to check the fit.
                raise NotImplementedError(
                    f"{overload}: under AOTInductor, narrowing {x.dtype} needs torch 2.13"
                )
            arguments[name] = x.to(wide)
    result = overload(**arguments)
    if isinstance(result, torch.Tensor):
        return result.to(dtype)
    values, final = result
    return values.to(dtype), final if final.is_floating_point() or final.is_complex() else final.to(
        dtype
    )
