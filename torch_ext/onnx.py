"""Exports the ops to ONNX, as standard operators only."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import torch

try:
    from onnx.parser import parse_graph
    from onnx_ir import DataType, Value, from_proto, tensor
    from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype
    from onnxscript import INT64, opset18, script
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"torch_ext.onnx needs {error.name}; run: pip install onnx onnxscript", name=error.name
    ) from error

from torch_ext._compat.onnx_exporter import claim_opset, unrounded
from torch_ext._compat.schemas import OpOverload, argument_names, named_arguments
from torch_ext.graph.table import OPS, Op

__all__ = ["translations"]

# Its annotations leave out the numbers and the exporter's values that it takes here.
op: Any = opset18
_Integers: Any = INT64[...]  # type: ignore[misc]
_INDEX = DataType.INT64
_LIMIT = 2**63 - 1

# One step of each scan, in ONNX's text format: the state `after` an element x, from that `before`.
_EXTREMUM = """
    beats = {}(x, before)
    is_number = Equal(x, x)
    is_nan = Not(is_number)
    wins = Or(beats, is_nan)
    after = Where(wins, x, before)"""
_STEPS = {
    "cumsum": "after = Add(before, x)",
    "cumprod": "after = Mul(before, x)",
    "linear_scan": "kept = Mul(gate, before) after = Add(kept, x)",
    "cummax": _EXTREMUM.format("GreaterOrEqual"),
    "cummin": _EXTREMUM.format("LessOrEqual"),
    # The greater, plus log1p(u) for u = exp(lesser - greater). ONNX has no log1p, so that is
    # log(w) * u / (w - 1) for w = 1 + u, in which the rounding of w cancels.
    "logcumsumexp": """
        one = Constant<value = double {1}>()
        rises = Greater(x, before)
        greater = Where(rises, x, before)
        lesser = Where(rises, before, x)
        gap = Sub(lesser, greater)
        ratio = Exp(gap)
        ties = Equal(x, before)
        u = Where(ties, one, ratio)
        w = Add(one, u)
        log_w = Log(w)
        rounded_u = Sub(w, one)
        scale = Div(u, rounded_u)
        scaled = Mul(log_w, scale)
        is_tiny = Equal(w, one)
        log1p = Where(is_tiny, u, scaled)
        after = Add(greater, log1p)""",
}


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


def _translation(row: Op, overload: OpOverload) -> Callable[..., Any]:
    others: dict[str, Any] = {"gcd": _gcd, "lcm": _lcm, "lengths_to_offsets": _lengths_to_offsets}
    write: Any = partial(_scan, row) if row.name in _STEPS else others.get(row.name)

    def translate(*args: Any, **kwargs: Any) -> Any:
        if write is None:
            raise _no_standard_form(row.name)
        arguments = named_arguments(overload, args, kwargs)
        return write(**arguments | {"dtype": _result_type(row.ours, arguments)})

    translate.__name__ = row.name
    return translate


def _no_standard_form(what: str) -> NotImplementedError:
    return NotImplementedError(f"torch_ext.{what} has no simple form in standard ONNX operators")


def _result_type(overload: OpOverload, arguments: dict[str, Any]) -> DataType:
    """Asks the op itself. The exporter has turned `dtype` into ONNX's number, or -1 for None."""
    if arguments.get("dtype") not in (None, -1):
        return DataType(arguments["dtype"])
    stand_ins: dict[str, Any] = {"dim": 0} if "dim" in arguments else {}
    for name in {"x", "a", "b", "initial", "lengths"} & set(argument_names(overload)):
        if isinstance(x := arguments[name], Value) and x.dtype is not None:
            shape = (1,) * _rank(x)
            stand_ins[name] = torch.empty(shape, dtype=to_torch_dtype(x.dtype), device="meta")
    if "b" in arguments:  # A number for gcd or lcm leaves the dtype to the tensor.
        stand_ins.setdefault("b", stand_ins["a"])
    result = overload(**stand_ins)
    return from_torch_dtype((result if isinstance(result, torch.Tensor) else result[0]).dtype)


def _rank(x: Any) -> int:
    return len(x.shape)


def _cast(x: Any, dtype: DataType) -> Any:
    if not isinstance(x, Value):
        return op.Constant(value=tensor(x, dtype=dtype))
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def _rows(x: Any, start: int, end: int = _LIMIT, step: int = 1) -> Any:
    return op.Slice(x, [start], [end], [0], [step])


def _standard_operator(name: str, x: Any) -> Any:
    if name == "cumprod" and (opset := claim_opset(x, 26)):
        return opset.CumProd
    return op.CumSum if name == "cumsum" else None


def _scan(row: Op, dim: Any, reverse: bool, dtype: DataType, **given: Any) -> Any:
    """Any scan. Its other arguments are in `given`, by their names in the schema."""
    is_extremum = row.name in ("cummax", "cummin")
    if dtype.name.startswith("COMPLEX") or (is_extremum and dtype == DataType.UINT64):
        raise _no_standard_form(f"{row.name} with dtype {to_torch_dtype(dtype)}")
    exclusive, returns_final = given.get("exclusive", False), given.get("return_final", False)
    offsets, reset, initial = given["offsets"], given["reset"], given.get("initial")
    operands = [given["x"]] if "x" in given else [given["b"], given["a"]]
    rank = max(map(_rank, operands))
    has_boundaries = offsets is not None or reset is not None
    standard = None if has_boundaries else _standard_operator(row.name, operands[0])
    if "x" in given:
        operands = [_cast(operands[0], dtype)]
    # Runtimes accumulate in the type that they are given, and have few kernels for narrow ones.
    wide = DataType.DOUBLE if dtype.is_floating_point() else DataType.INT64

    if standard and rank > 0 and initial is None and not returns_final:
        if row.name == "cumsum" and dtype != DataType.DOUBLE and wide == DataType.DOUBLE:
            wide = DataType.FLOAT
        wide = dtype if dtype == DataType.INT32 else wide
        x = operands[0] if wide == dtype else op.Cast(operands[0], to=wide)
        y = standard(x, _cast(dim, _INDEX), exclusive=int(exclusive), reverse=int(reverse))
        return y if wide == dtype else op.Cast(y, to=dtype)
    if not isinstance(dim, int):
        raise _no_standard_form(f"{row.name} with a tensor for dim")

    lines = _Lines.of(operands, dim, rank, reverse, offsets)
    x, *gates = (lines.scan_order(_cast(unrounded(operand), wide)) for operand in operands)
    empty = _cast(_empty_state(row, wide), wide)
    starts = lines.per_segment(
        empty if initial is None else _cast(unrounded(initial), wide), initial
    )

    # Row t of `states` is the state after t elements, except where the scan restarts at t.
    if standard:
        states = standard(op.Concat(starts, x, axis=0), _cast(0, _INDEX))
        before = _rows(states, 0, -1)
    else:
        restarts, seeds = lines.restarts(starts)
        if reset is not None:
            reset = lines.scan_order(reset)
            restarts, seeds = op.Or(restarts, reset), op.Where(reset, empty, seeds)
            gates = [op.Where(reset, empty, gate) for gate in gates]
        states = lines.run(row.name, wide, restarts, seeds, x, *gates)
        before = op.Where(restarts, seeds, _rows(states, 0, -1))
    after = _rows(states, 1)

    output = op.Cast(lines.given_order(before if exclusive else after), to=dtype)
    if is_extremum:
        return output, lines.given_order(lines.indices(x, after))
    if returns_final:
        final = lines.final(starts, after)
        return output, final if dtype.is_floating_point() else op.Cast(final, to=dtype)
    return output


def _empty_state(row: Op, wide: DataType) -> float:
    if row.name == "cummax":
        return -inf if wide == DataType.DOUBLE else -_LIMIT - 1
    if row.name == "cummin":
        return inf if wide == DataType.DOUBLE else _LIMIT
    return row.identity or 0


@dataclass
class _Lines:
    """A scan's lines in "scan order": the scanned axis comes first, and is flipped if `reverse`."""

    rank: int  # The result's. One with no dimensions is scanned as a line of one element.
    order: list[int]  # The result's dimensions in scan order.
    reverse: bool
    has_offsets: bool
    shape: Any  # The result's, in its own order.
    length: Any
    others: Any  # The sizes of the other dimensions.
    offsets: Any

    @staticmethod
    def of(operands: list[Any], dim: int, rank: int, reverse: bool, offsets: Any) -> "_Lines":
        axis = dim % max(rank, 1)
        order = [axis, *(d for d in range(rank) if d != axis)]
        shape = op.Shape(operands[0]) if rank else _cast([1], _INDEX)
        for operand in operands[1:]:
            shape = op.Shape(op.Expand(operand, shape))
        sizes = op.Gather(shape, _cast(order, _INDEX))
        length = _rows(sizes, 0, 1)
        if offsets is None:
            bounds = op.Concat(_cast([0], _INDEX), length, axis=0)
        else:
            bounds = _cast(offsets, _INDEX)
            bounds = op.Sub(length, _rows(bounds, -1, -_LIMIT, -1)) if reverse else bounds
        return _Lines(
            rank, order, reverse, offsets is not None, shape, length, _rows(sizes, 1), bounds
        )

    def _flipped(self, x: Any) -> Any:
        return _rows(x, -1, -_LIMIT, -1) if self.reverse else x

    def _positions(self, count: Any) -> Any:
        return op.Range(_cast(0, _INDEX), op.Squeeze(count, [0]), _cast(1, _INDEX))

    def _column(self, x: Any) -> Any:
        return op.Unsqueeze(x, list(range(1, self.rank))) if self.rank > 1 else x

    def _with_rows(self, x: Any, count: Any) -> Any:
        return op.Expand(x, op.Concat(count, self.others, axis=0))

    def scan_order(self, x: Any) -> Any:
        return self._flipped(op.Transpose(op.Expand(x, self.shape), perm=self.order))

    def given_order(self, x: Any) -> Any:
        x = op.Transpose(self._flipped(x), perm=[*map(self.order.index, sorted(self.order))])
        return x if self.rank else op.Squeeze(x, [0])

    def per_segment(self, state: Any, initial: Any) -> Any:
        """The state that each segment starts from, in a row of its own."""
        if initial is not None and _rank(initial) == self.rank > 0:
            state = self._flipped(op.Transpose(state, perm=self.order))
        return self._with_rows(state, op.Shape(_rows(self.offsets, 1)))

    def restarts(self, starts: Any) -> tuple[Any, Any]:
        """For each position, whether it is its segment's first, and that segment's start."""
        ends, one = _rows(self.offsets, 1), _cast(1, _INDEX)
        zeros = op.Expand(_cast(0, _INDEX), op.Add(self.length, one))
        ending = op.ScatterElements(zeros, ends, op.Expand(one, op.Shape(ends)), reduction="add")
        segment = _rows(op.CumSum(ending, _cast(0, _INDEX)), 0, -1)
        is_first = op.Equal(op.Gather(self.offsets, segment), self._positions(self.length))
        return self._column(is_first), op.Gather(starts, segment)

    def run(self, name: str, wide: DataType, *inputs: Any) -> Any:
        """The one `Scan` for all ops. It starts with an idle step, as it cannot take no steps."""
        number = "double[]" if wide == DataType.DOUBLE else "int64[]"
        parameters = "".join(f", {number} {x}" for x in ("seed", "x", "gate")[: len(inputs) - 1])
        body = parse_graph(f"""
            {name} ({number} state, bool[] restart{parameters})
                    => ({number} after, {number} shown) {{
                before = Where(restart, seed, state)
                {_STEPS[name]}
                shown = Identity(after)
            }}""")
        one, zero = _cast([1], _INDEX), _cast(0, wide)
        idle = [_cast(True, DataType.BOOL), *[zero] * (len(inputs) - 1)]
        rows = [
            op.Concat(self._with_rows(first, one), self._with_rows(x, self.length), axis=0)
            for first, x in zip(idle, inputs, strict=True)
        ]
        state = op.Squeeze(self._with_rows(zero, one), [0])
        outputs = op.Scan(state, *rows, body=from_proto(body), num_scan_inputs=len(rows))
        # Some releases of the exporter give a Scan only its first output.
        node: Any = (outputs if isinstance(outputs, Value) else outputs[0]).producer()
        node.resize_outputs(2)
        return node.outputs[1]

    def indices(self, x: Any, extrema: Any) -> Any:
        """The latest position at which the extremum was set, as each segment's first sets it."""
        is_record = op.Or(op.Equal(x, extrema), op.Not(op.Equal(x, x)))
        none = _cast(-1, _INDEX)
        records = op.Where(is_record, self._column(self._positions(self.length)), none)
        latest = _rows(self.run("cummax", _INDEX, _cast(False, DataType.BOOL), none, records), 1)
        return op.Sub(op.Add(self.length, none), latest) if self.reverse else latest

    def final(self, starts: Any, after: Any) -> Any:
        begins, ends = _rows(self.offsets, 0, -1), _rows(self.offsets, 1)
        count = op.Shape(ends)
        last = op.Add(op.Sub(ends, _cast(1, _INDEX)), count)
        chosen = op.Where(op.Less(begins, ends), last, self._positions(count))
        states = op.Gather(op.Concat(starts, after, axis=0), chosen)
        return self.given_order(states) if self.has_offsets else op.Squeeze(states, [0])


def _lengths_to_offsets(lengths: Any, dtype: DataType) -> Any:
    padded = op.Pad(lengths, [1, 0], None, _cast([-1], _INDEX))
    return op.CumSum(padded, _cast(-1, _INDEX))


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
