"""Exports the ops to ONNX, as standard operators only."""

from collections.abc import Callable
from typing import Any

import torch

try:
    from onnx_ir import DataType, Value, tensor
    from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype
    from onnxscript import INT64, opset18, script
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"torch_ext.onnx needs {error.name}; run: pip install onnx onnxscript", name=error.name
    ) from error

from torch_ext._compat.schemas import named_arguments
from torch_ext.graph.table import OPS, Op

__all__ = ["translations"]

# Its annotations leave out the numbers and the exporter's values that it takes here.
op: Any = opset18
_Integers: Any = INT64[...]  # type: ignore[misc]


def translations() -> dict[Callable[..., Any], Callable[..., Any]]:
    """Returns the `custom_translation_table` for `torch.onnx.export`.

    It also covers `torch.gcd` and `torch.lcm`, which torch's exporter lacks.
    """
    table: dict[Callable[..., Any], Callable[..., Any]] = {}
    for row in OPS:
        for overload in row.traced:
            table[overload] = _translation(row, overload)
        if row.is_elementwise:
            table[row.theirs] = table[row.ours]
    return table


def _translation(row: Op, overload: Any) -> Callable[..., Any]:
    def translate(*args: Any, **kwargs: Any) -> Any:
        if f"_{row.name}" not in globals():
            raise _no_standard_form(row.name)
        arguments = named_arguments(overload, args, kwargs)
        if "dtype" in arguments:
            arguments["dtype"] = _result_type(overload, arguments)
        return globals()[f"_{row.name}"](**arguments)

    translate.__name__ = row.name
    return translate


def _no_standard_form(what: str) -> NotImplementedError:
    return NotImplementedError(f"torch_ext.{what} has no simple form in standard ONNX operators")


def _result_type(overload: Any, arguments: dict[str, Any]) -> DataType:
    """Asks the op itself. The exporter has turned `dtype` into ONNX's number, or -1 for None."""
    if arguments["dtype"] not in (None, -1):
        return DataType(arguments["dtype"])

    def stand_in(x: Any) -> torch.Tensor:
        return torch.empty((1,) * len(x.shape), dtype=to_torch_dtype(x.dtype), device="meta")

    required = [a for a in overload._schema.arguments if not a.has_default_value()]
    operands = [
        stand_in(arguments[a.name]) if isinstance(a.type, torch.TensorType) else 0 for a in required
    ]
    return from_torch_dtype(overload(*operands).dtype)


def _cast(x: Any, dtype: DataType) -> Any:
    if not isinstance(x, Value):
        return op.Constant(value=tensor(x, dtype=dtype))
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def _cumsum(x: Any, dim: Any, exclusive: bool, reverse: bool, offsets: Any, dtype: DataType) -> Any:
    if offsets is not None:
        raise _no_standard_form("cumsum with offsets")
    if dtype.name.startswith("COMPLEX"):
        raise _no_standard_form(f"cumsum with dtype {to_torch_dtype(dtype)}")
    is_scalar = len(x.shape) == 0
    # Runtimes add in the type that they are given, and have few kernels for the narrow ones.
    wide = dtype
    if dtype not in (DataType.INT32, DataType.INT64, DataType.DOUBLE):
        wide = DataType.FLOAT if dtype.is_floating_point() else DataType.INT64
    x = _cast(x, dtype)
    x = x if wide == dtype else op.Cast(x, to=wide)
    x = op.Unsqueeze(x, [0]) if is_scalar else x
    axis = _cast(dim, DataType.INT64)
    sums = op.CumSum(x, axis, exclusive=int(exclusive), reverse=int(reverse))
    sums = op.Squeeze(sums, [0]) if is_scalar else sums
    return sums if wide == dtype else op.Cast(sums, to=dtype)


def _lengths_to_offsets(lengths: Any) -> Any:
    padded = op.Pad(lengths, [1, 0], None, _cast([-1], DataType.INT64))
    return op.CumSum(padded, _cast(-1, DataType.INT64))


@script()
def _euclid(first: _Integers, second: _Integers) -> _Integers:
    # On negated magnitudes, as that of -2^63 does not fit. A pair stops at -1 as well as at 0,
    # because the remainder of -2^63 by -1 traps.
    zeros = (first + second) * 0
    a = op.Where(first > 0, -first, first) + zeros
    b = op.Where(second > 0, -second, second) + zeros
    going = op.ReduceSum(op.Cast(b < -1, to=7), keepdims=0) > 0
    while going:
        live = b < -1
        remainder = op.Mod(a, op.Where(live, b, -2))
        a = op.Where(live, b, a)
        b = op.Where(live, remainder, b)
        going = op.ReduceSum(op.Cast(b < -1, to=7), keepdims=0) > 0
    return -op.Where(b == -1, b, a)


def _as_int64(name: str, x: Any) -> Any:
    if x.dtype == DataType.UINT64 if isinstance(x, Value) else x >= 2**63:
        raise _no_standard_form(f"{name} of uint64")
    return _cast(x, DataType.INT64)


def _gcd(a: Any, b: Any, dtype: DataType) -> Any:
    return op.Cast(_euclid(_as_int64("gcd", a), _as_int64("gcd", b)), to=dtype)


def _lcm(a: Any, b: Any, dtype: DataType) -> Any:
    a, b = _as_int64("lcm", a), _as_int64("lcm", b)
    divisor = _euclid(a, b)
    divisor = op.Where(op.Equal(divisor, 0), _cast(1, DataType.INT64), divisor)
    return op.Cast(op.Mul(op.Abs(op.Div(a, divisor)), op.Abs(b)), to=dtype)
