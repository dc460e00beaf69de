"""Runs one round on symbols, and checks every access to memory."""

from collections import defaultdict
from collections.abc import Sequence

from torch_ext.distributed.schedule import (
    Buffer,
    Collective,
    Copy,
    Finish,
    Place,
    Receive,
    Reduce,
    Send,
)
from torch_ext.distributed.topology import Topology
from torch_ext.distributed.verifier.ordering import Precedence
from torch_ext.distributed.verifier.tree import Sums
from torch_ext.distributed.verifier.wiring import BlockName, Program

# Other values are the numbers of Sums.
_FINISHED = -1
_IN_FLIGHT = -2

# Looking a member up on its enum is slow, and these are used millions of times.
_INPUT, _OUTPUT, _STAGE, _PARTIAL = Buffer

_Move = Copy | Reduce | Send | Receive

_Read = tuple[int, int, int]
"""The reader's rank, and the times at which it starts and stops reading."""


class _Fault(Exception):
    """The cause alone. `Replay.run` adds the rank and the step."""


class _Cell:
    """One written chunk: a staging slot, or a block of OUTPUT."""

    __slots__ = ("block", "first_write", "last_write", "reads", "value", "written")

    def __init__(self, first_write: int) -> None:
        self.first_write = self.last_write = self.written = first_write
        """`written` is when the last write ends, which for a Receive is at its Finish."""
        self.block: BlockName = 0
        self.value = 0
        self.reads: list[_Read] = []
        """Those since the last write."""


class Replay:
    def __init__(
        self, topology: Topology, programs: Sequence[Program], precedence: Precedence
    ) -> None:
        self._programs = programs
        self._precedes = precedence.holds
        self._schedule = programs[0].schedule
        self._size = topology.size
        self._hosts = {rank: index for index, host in enumerate(topology.hosts) for rank in host}
        self._sums = Sums(topology)
        self._cells: list[list[dict[int, _Cell]]] = [[{} for _ in Buffer] for _ in programs]
        self._slots = {_STAGE: self._schedule.stage_slots, _PARTIAL: self._schedule.partial_slots}
        self._sent: list[dict[int, list[int]]] = [{} for _ in programs]
        # OUTPUT may be the memory of INPUT, so writing a block of the one destroys it in the other.
        self._destroyed: list[dict[int, int]] = [{} for _ in programs]
        self._input_reads: list[dict[int, list[_Read]]] = [defaultdict(list) for _ in programs]

    def run(self, rank: int, time: int) -> None:
        program = self._programs[rank]
        index = time % len(program.steps)
        step = program.steps[index]
        try:
            if isinstance(step, (Send, Receive)):
                self._start_transfer(program, time, index, step)
            elif isinstance(step, Copy):
                self._copy(rank, time, step)
            elif isinstance(step, Reduce):
                self._reduce(rank, time, step)
            elif isinstance(step, Finish):
                self._finish(program, index)
        except _Fault as fault:
            raise program.fault(index, str(fault)) from None

    def check_outputs(self) -> None:
        collective = self._schedule.collective
        for program, cells in zip(self._programs, self._cells, strict=True):
            only_own = collective is Collective.REDUCE_SCATTER
            for block in (program.rank,) if only_own else range(self._size):
                cell = cells[_OUTPUT].get(block)
                if cell is None:
                    raise program.fault(None, f"no step writes OUTPUT block {block}")
                if collective.reduces and cell.value != _FINISHED:
                    cause = f"leaves rank {cell.value}'s input, unreduced, in OUTPUT block {block}"
                    raise program.fault(cell.last_write, cause)

    def check_reuse(self, precedence: Precedence) -> None:
        """Checks round 0 against round `depth`, which `precedence` must reach."""
        depth = self._schedule.depth
        for program, cells in zip(self._programs, self._cells, strict=True):
            rank, shift = program.rank, depth * len(program.steps)
            for buffer in self._slots:
                for slot, cell in cells[buffer].items():
                    # Each read follows the last write, so that matters only if there is none.
                    for user, start, end in cell.reads or [(rank, cell.last_write, cell.written)]:
                        if not precedence.holds(user, end, rank, cell.first_write + shift):
                            other = self._programs[user].name(start)
                            raise program.fault(
                                cell.first_write,
                                f"race: in round r + {depth} it reuses {buffer.name} slot {slot}, "
                                f"which {other} of round r may still use",
                            )

    def _copy(self, rank: int, time: int, step: Copy) -> None:
        self._check_step(rank, step.blocks, step.target, (step.source,), in_place=False)
        if (step.target.buffer is _PARTIAL) != (step.source.buffer is _PARTIAL):
            raise _Fault("copies between PARTIAL and a buffer of another type")
        values = self._read(rank, (rank, time, time), step.source, step)
        own_input = step.source.buffer is _INPUT and step.source.rank in (None, rank)
        if step.target.buffer is _OUTPUT and not own_input:
            self._destroy_input(rank, time, step.blocks)
        self._write(rank, time, time, step.target, step, values)

    def _reduce(self, rank: int, time: int, step: Reduce) -> None:
        self._check_step(rank, step.blocks, step.target, step.sources, in_place=True)
        if not step.sources or not self._schedule.collective.reduces:
            raise _Fault("has nothing to reduce")
        read = (rank, time, time)
        operands = [self._read(rank, read, source, step) for source in step.sources]
        results = []
        previous, result = None, 0
        for block, values in zip(step.blocks, zip(*operands, strict=True), strict=True):
            if values != previous:
                if _FINISHED in values:
                    raise _Fault(f"reduces block {block} again after it was rounded")
                previous, result = values, self._sums.combine(values)
                if step.target.buffer is not _PARTIAL:
                    if result != self._sums.promised:
                        raise _Fault(f"the result for block {block} {self._sums.explain(result)}")
                    result = _FINISHED
            results.append(result)
        if step.target.buffer is _OUTPUT:
            self._destroy_input(rank, time, step.blocks)
        self._write(rank, time, time, step.target, step, results)

    def _start_transfer(
        self, program: Program, time: int, index: int, step: Send | Receive
    ) -> None:
        rank, end = program.rank, program.times[program.finish[index]]
        place = step.source if isinstance(step, Send) else step.target
        if place.buffer not in self._slots or place.rank not in (None, rank):
            raise _Fault("the network reaches only a rank's own STAGE and PARTIAL")
        self._check_blocks(step.blocks)
        if isinstance(step, Send):
            self._sent[rank][index] = self._read(rank, (rank, time, end), place, step)
        else:
            self._write(rank, time, end, place, step, [_IN_FLIGHT] * len(step.blocks))

    def _finish(self, program: Program, index: int) -> None:
        for started in program.transfers[index]:
            step = program.steps[started]
            if isinstance(step, Receive):
                cells = self._cells[program.rank][step.target.buffer]
                values = self._sent[step.peer].pop(program.partner[started])
                for slot, value in enumerate(values, step.target.slot):
                    cells[slot].value = value

    def _check_blocks(self, blocks: Sequence[int]) -> None:
        if len(blocks) == 1 and 0 <= blocks[0] < self._size:
            return
        if not blocks or min(blocks) < 0 or max(blocks) >= self._size:
            raise _Fault(f"needs blocks from 0 to {self._size - 1}, but has {list(blocks)}")
        if len(set(blocks)) < len(blocks):
            raise _Fault("names a block twice")

    def _check_step(
        self,
        rank: int,
        blocks: Sequence[int],
        target: Place,
        sources: Sequence[Place],
        in_place: bool,
    ) -> None:
        self._check_blocks(blocks)
        if target.buffer is _INPUT:
            raise _Fault("writes to INPUT")
        if target.rank not in (None, rank):
            raise _Fault(f"writes to a buffer of rank {target.rank}")
        for source in sources:
            if source.buffer is target.buffer and source.rank in (None, rank):
                distance = abs(source.slot - target.slot)
                if distance < len(blocks) and (distance or not in_place):
                    raise _Fault(f"its target overlaps a source in {target.buffer.name}")

    def _keys(self, owner: int, place: Place, blocks: Sequence[int]) -> Sequence[int]:
        """The slots or blocks that a step touches, once they are known to be in bounds."""
        buffer = place.buffer
        if buffer in self._slots:
            stop = place.slot + len(blocks)
            if place.slot < 0 or stop > self._slots[buffer]:
                raise _Fault(
                    f"out of bounds: slots {place.slot} to {stop - 1} of {buffer.name}, "
                    f"which has {self._slots[buffer]}"
                )
            return range(place.slot, stop)
        if place.slot:
            raise _Fault(f"out of bounds: slot {place.slot} of {buffer.name}, which has no slots")
        one_block = Collective.ALL_GATHER if buffer is _INPUT else Collective.REDUCE_SCATTER
        if self._schedule.collective is one_block and list(blocks) != [owner]:
            raise _Fault(
                f"out of bounds: blocks {list(blocks)} of rank {owner}'s {buffer.name}, "
                f"which holds only block {owner}"
            )
        return blocks

    def _check_visible(self, rank: int, owner: int, buffer: Buffer) -> None:
        if self._hosts.get(owner) != self._hosts[rank]:
            raise _Fault(f"reads the memory of rank {owner}, which is not on this host")
        if buffer not in self._slots:
            all_reduce = self._schedule.collective is Collective.ALL_REDUCE
            if not self._schedule.shared or (buffer is _OUTPUT and not all_reduce):
                raise _Fault(f"reads rank {owner}'s {buffer.name}, which is not shared")

    def _read(self, rank: int, read: _Read, place: Place, step: _Move) -> list[int]:
        owner = rank if place.rank is None else place.rank
        blocks, names = step.blocks, self._programs[rank].contents(step)
        if owner != rank:
            self._check_visible(rank, owner, place.buffer)
        keys = self._keys(owner, place, blocks)
        if place.buffer is _INPUT:
            for name in names if names is not blocks else ():
                if isinstance(name, tuple) and name[0] != owner:
                    raise _Fault(f"wrong offset: takes rank {owner}'s INPUT for block {name}")
            return self._read_input(rank, read, owner, blocks)

        cells = self._cells[owner][place.buffer]
        values = []
        ordered = -1
        for key, block in zip(keys, names, strict=True):
            cell = cells.get(key)
            if cell is None:
                raise _Fault(f"reads {_name(owner, place, key)}, which may still be unwritten")
            if cell.written > ordered:
                if not self._precedes(owner, cell.written, rank, read[1]):
                    writer = self._programs[owner].name(cell.last_write)
                    raise _Fault(f"race: reads {_name(owner, place, key)} as {writer} writes it")
                ordered = cell.written
            if cell.block != block:
                raise _Fault(
                    f"wrong offset: takes {_name(owner, place, key)} for block {block}, "
                    f"but it holds block {cell.block}"
                )
            cell.reads.append(read)
            values.append(cell.value)
        return values

    def _read_input(self, rank: int, read: _Read, owner: int, blocks: Sequence[int]) -> list[int]:
        destroyed = self._destroyed[owner]
        for block in destroyed.keys() & blocks if destroyed else ():
            raise _Fault(
                f"reads rank {owner}'s INPUT block {block}, which "
                f"{self._programs[owner].name(destroyed[block])} overwrites if OUTPUT is in place"
            )
        if owner != rank:
            for block in blocks:
                self._input_reads[owner][block].append(read)
        return [owner] * len(blocks)

    def _destroy_input(self, rank: int, time: int, blocks: Sequence[int]) -> None:
        for block in blocks:
            for reader, start, end in self._input_reads[rank].pop(block, ()):
                if not self._precedes(reader, end, rank, time):
                    raise _Fault(
                        f"race: if OUTPUT is in place, it overwrites INPUT block {block} "
                        f"as {self._programs[reader].name(start)} reads it"
                    )
            self._destroyed[rank][block] = time

    def _write(
        self, rank: int, time: int, end: int, place: Place, step: _Move, values: list[int]
    ) -> None:
        cells, names = self._cells[rank][place.buffer], self._programs[rank].contents(step)
        for key, block, value in zip(
            self._keys(rank, place, step.blocks), names, values, strict=True
        ):
            cell = cells.get(key)
            if cell is None:
                cell = cells[key] = _Cell(time)
            else:
                for user, start, stop in ((rank, cell.last_write, cell.written), *cell.reads):
                    if not self._precedes(user, stop, rank, time):
                        other = self._programs[user].name(start)
                        raise _Fault(f"race: writes {_name(rank, place, key)} as {other} uses it")
                cell.reads = []
            cell.block, cell.value, cell.last_write, cell.written = block, value, time, end


def _name(owner: int, place: Place, key: int) -> str:
    unit = "block" if place.buffer is _OUTPUT else "slot"
    return f"rank {owner}'s {place.buffer.name} {unit} {key}"
