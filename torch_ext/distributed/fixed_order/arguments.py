"""Checks a call on another backend's group before any data moves."""

import torch
import torch.distributed as dist

_FIELD_BYTES = 48  # Holds PREMUL_SUM with any factor.


def check_arguments(
    caller: str,
    output: torch.Tensor,
    input: torch.Tensor,
    op: str,
    factor: float,
    group: dist.ProcessGroup,
) -> None:
    """CPU ranks compare their calls first, so that none is left waiting for one that raised."""
    ranks = group.size() if caller == "reduce_scatter" else 1
    error: Exception | None = None
    if input.layout != torch.strided or output.layout != torch.strided:
        error = TypeError(f"{caller}: only dense tensors can be reduced in the fixed order")
    elif output.dtype != input.dtype:
        error = TypeError(
            f"{caller}: the output is {_dtype(output)}, but the input {_dtype(input)}"
        )
    elif output.device != input.device:
        error = ValueError(
            f"{caller}: the output is on {output.device}, but the input on {input.device}"
        )
    elif input.numel() != ranks * output.numel():
        error = ValueError(
            f"{caller}: with {ranks} ranks and an output of {output.numel()} elements, "
            f"the input needs {ranks * output.numel()}, but has {input.numel()}"
        )
    elif _overlaps_itself(output):
        error = ValueError(
            f"{caller}: elements of the output share memory (shape {list(output.shape)}, "
            f"strides {list(output.stride())}); pass a clone"
        )
    if input.device.type == "cpu":
        call = {
            "collective": caller,
            "dtype": _dtype(input),
            "op": f"{op}({factor!r})" if op == "PREMUL_SUM" else op,
            "size": f"an input of {input.numel()} elements",
            "output size": f"{output.numel()} elements",
            "arguments": "tensors that it refused" if error else "valid tensors",
        }
        try:
            _require_agreement(caller, call, group)
        except dist.DistBackendError as disagreement:
            raise disagreement from error
    if error:
        raise error


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether some dimension steps by less than the span of those with smaller strides."""
    span = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= span:
            return tensor.numel() > 0
        span += stride * (size - 1)
    return False


def _require_agreement(caller: str, call: dict[str, str], group: dist.ProcessGroup) -> None:
    """Gloo would return garbage for another dtype, and abort the process on another size."""
    header = bytearray("".join(value.ljust(_FIELD_BYTES) for value in call.values()), "ascii")
    own = header * group.size()
    heard = own.copy()
    received, sent = (torch.frombuffer(each, dtype=torch.uint8) for each in (heard, own))
    dist.all_to_all_single(received, sent, group=group)
    if heard == own:
        return
    fields = [
        heard[i : i + _FIELD_BYTES].decode().strip() for i in range(0, len(heard), _FIELD_BYTES)
    ]
    ranks = dist.get_process_group_ranks(group)
    for index, what in enumerate(call):
        values = fields[index :: len(call)]
        for rank, value in zip(ranks, values, strict=True):
            if value != values[0]:
                raise dist.DistBackendError(
                    f"{caller}: ranks disagree on {what}: "
                    f"rank {ranks[0]} passed {values[0]}, rank {rank} passed {value}"
                )
