"""Reductions on another backend's group, which only moves bytes. Our kernel does all the sums.

A message goes in pieces, so that the scratch is bounded. An element's bits do not depend on the
piece that it is in, or on which rank reduces it. Nothing here waits for the device.
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from torch_ext._compat.collectives import all_gather_single

# A piece may exist three times: packed, received and reduced.
_PIECE_BYTES = 8 << 20

# Up to this many bytes from all ranks together, saving a collective is worth more than the bytes.
_GATHER_ALL_BYTES = 1 << 20


def all_reduce(tensor: torch.Tensor, op: str, factor: float, group: dist.ProcessGroup) -> None:
    """Each rank reduces a part of each piece and all gather those, or all reduce a small tensor."""
    ranks, total = group.size(), tensor.numel()
    if 0 < ranks * tensor.nbytes <= _GATHER_ALL_BYTES:
        stacked = tensor.new_empty(ranks, *tensor.shape)
        packed = tensor.resolve_conj().resolve_neg().contiguous()
        all_gather_single(_bytes(stacked), _bytes(packed), group=group)
        tensor.copy_(torch.ops.torch_ext.reduce_ranks(stacked, op, factor))
        return
    scratch = _Scratch(tensor, -(-total // ranks), group)
    for start in range(0, total, ranks * scratch.part_length):
        length = min(ranks * scratch.part_length, total - start)
        in_place = _is_plain(tensor) and length % ranks == 0
        if in_place:
            piece = tensor.view(-1)[start : start + length]
        else:
            piece = scratch.packed[: length + -length % ranks]
            _bytes(piece[length:]).zero_()  # The padding must not show peers this process's memory.
            _pack(piece[:length], tensor, start)
        scratch.gather(piece, scratch.reduce(piece, op, factor))
        if not in_place:
            _unpack(piece[:length], tensor, start)


def reduce_scatter(
    output: torch.Tensor, input: torch.Tensor, op: str, factor: float, group: dist.ProcessGroup
) -> None:
    """A piece has the same stretch of every rank's block."""
    ranks, total = group.size(), output.numel()
    scratch = _Scratch(input, total, group)
    is_one_piece = total <= scratch.part_length
    overwrites_input = not is_one_piece and _overlaps_askew(output, input)
    target = output.new_empty(total) if overwrites_input else output
    for start in range(0, total, scratch.part_length):
        if is_one_piece and _is_plain(input):
            piece = input
        else:
            piece = scratch.packed[: ranks * min(scratch.part_length, total - start)]
            for rank, row in enumerate(piece.view(ranks, -1)):
                _pack(row, input, rank * total + start)
        _unpack(scratch.reduce(piece, op, factor), target, start)
    if overwrites_input:
        _unpack(target, output, 0)


class _Scratch:
    """Room for one piece, which has a part for each rank. All pieces of a call reuse it."""

    def __init__(self, like: torch.Tensor, block_length: int, group: dist.ProcessGroup) -> None:
        self._group, ranks = group, group.size()
        self.part_length = max(1, min(block_length, _PIECE_BYTES // like.element_size() // ranks))
        self.packed = like.new_empty(ranks * self.part_length)
        self._received = torch.empty_like(self.packed)
        self._reduced = like.new_empty(self.part_length)

    def reduce(self, piece: torch.Tensor, op: str, factor: float) -> torch.Tensor:
        """This rank's part of the reduction of a contiguous piece."""
        received = self._received[: piece.numel()].view(self._group.size(), -1)
        dist.all_to_all_single(_bytes(received), _bytes(piece), group=self._group)
        part = self._reduced[: received.size(1)]
        torch.ops.torch_ext.reduce_ranks_into(received, op, factor, part)
        return part

    def gather(self, piece: torch.Tensor, part: torch.Tensor) -> None:
        if not piece.is_cpu:
            all_gather_single(_bytes(piece), _bytes(part), group=self._group)
            return
        # Gloo's all-gather would make this copy too, but in new memory for each piece.
        copies = self._received[: len(piece)].view(-1, len(part)).copy_(part)
        dist.all_to_all_single(_bytes(piece), _bytes(copies), group=self._group)


def _bytes(contiguous: torch.Tensor) -> torch.Tensor:
    """No transport knows every dtype."""
    # One element counts as contiguous whatever its stride, but has no view as another dtype.
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values, in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _overlaps_askew(output: torch.Tensor, input: torch.Tensor) -> bool:
    """Whether writing one piece of `output` may destroy a later piece of `input`."""

    def end(tensor: torch.Tensor) -> int:
        last = sum(
            stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
        )
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    if end(output) <= input.data_ptr() or end(input) <= output.data_ptr():
        return False
    on_a_block = (output.data_ptr() - input.data_ptr()) % output.nbytes == 0
    return not (on_a_block and output.is_contiguous() and input.is_contiguous())


def _pack(flat: torch.Tensor, tensor: torch.Tensor, start: int) -> None:
    for stretch, view in _pairs(flat, tensor, start):
        stretch.copy_(view)


def _unpack(flat: torch.Tensor, tensor: torch.Tensor, start: int) -> None:
    for stretch, view in _pairs(flat, tensor, start):
        view.copy_(stretch)


def _pairs(
    flat: torch.Tensor, tensor: torch.Tensor, start: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Matches `flat` with `tensor.flatten()[start:]`, in views: flattening could copy all of it."""
    if tensor.dim() <= 1 or tensor.is_contiguous():
        yield flat, tensor.view(-1)[start : start + len(flat)]
        return
    row_length = tensor.numel() // len(tensor)
    while len(flat):
        row, offset = divmod(start, row_length)
        rows = 0 if offset else len(flat) // row_length
        length = rows * row_length or min(row_length - offset, len(flat))
        if rows:
            yield flat[:length].view(rows, *tensor.shape[1:]), tensor[row : row + rows]
        else:
            yield from _pairs(flat[:length], tensor[row], offset)
        flat, start = flat[length:], start + length
