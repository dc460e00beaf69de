"""Lowers one rank's phases to the steps of a schedule, in four passes.

1. routing.py says what the rank exchanges with each peer, and at which lag.
2. emission.py drafts the steps of each exchange, in slots from staging.py.
3. `_resolve` cuts each draft into steps on consecutive slots.
4. `_pipelined` reorders the simplest schedules for speed.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise

from torch_ext.distributed.planner.composition import Phase, block_order
from torch_ext.distributed.planner.emission import INPUT, OUTPUT, Draft, Emitter, Move
from torch_ext.distributed.planner.routing import route
from torch_ext.distributed.planner.staging import Staging
from torch_ext.distributed.schedule import (
    Buffer,
    Collective,
    Copy,
    Place,
    Receive,
    Reduce,
    Send,
    Signal,
    Step,
    Wait,
)
from torch_ext.distributed.topology import Level, Topology

# A large schedule names the same few places millions of times.
_place = lru_cache(maxsize=1 << 14)(Place)


def lower(
    topology: Topology,
    rank: int,
    collective: Collective,
    phases: Sequence[Phase],
    shared: bool,
    replicated: bool,
) -> tuple[list[Step], Staging]:
    has_network, gathers = len(topology.hosts) > 1, collective is Collective.ALL_GATHER
    order = block_order(topology)
    staging = Staging(0, 0, depth=2 + has_network)
    if len(topology.host_of(rank)) > 1:
        if has_network or not shared:
            staging.slots[Buffer.STAGE] = topology.size
        # What passes from one phase to the next is in no caller's tensor, shared or not.
        if sum(phase.level is Level.HOST for phase in phases) > 1:
            staging.slots[Buffer.STAGE if gathers else Buffer.PARTIAL] = topology.size

    exchanges = route(phases, rank, collective, replicated, lag=int(has_network))
    reductions = sum(exchange.reduces for exchange in exchanges)
    emitter = Emitter(rank, topology.size, staging)
    # Even a lone rank reduces, to apply PREMUL_SUM's factor.
    own = Move(Copy if gathers else Reduce, [order.index(rank)], (OUTPUT, INPUT), int(has_network))
    drafts: dict[int, Iterable[Draft]] = {} if phases else {0: [own]}
    for exchange in exchanges[:reductions][::-1] + exchanges[reductions:]:
        tag, own_copy = exchange.tag, [own] * (gathers and exchange.tag == 0)
        if not exchange.phase.merges:
            drafts[tag] = own_copy
        elif exchange.reduces:
            drafts[tag] = list(emitter.reduce(exchange, tag == reductions - 1, shared))
        else:
            # Only an all-reduce shares its OUTPUT.
            drafts[tag] = list(
                emitter.broadcast(exchange, own_copy, shared and not (gathers and tag))
            )

    resolved = {tag: list(_resolve(each, order)) for tag, each in drafts.items()}
    steps: list[Step] = [s for each in resolved.values() for s in each if type(s) is Receive]
    steps += [s for tag in sorted(resolved) for s in resolved[tag] if type(s) is not Receive]
    return _pipelined(steps) if len(phases) == 1 and not (has_network or shared) else steps, staging


def _resolve(drafts: Iterable[Draft], order: Sequence[int]) -> Iterator[Step]:
    """Cuts each Move wherever the slots of some operand stop being consecutive."""
    for draft in drafts:
        if not isinstance(draft, Move):
            yield draft
            continue
        kind, positions, operands, lag, peer_and_tag = draft
        cuts = {0, len(positions)}
        for _, slots, _ in operands if len(positions) > 1 else ():
            if slots is not None:
                row = [slots[position] for position in positions]
                cuts.update(i for i in range(1, len(row)) if row[i] != row[i - 1] + 1)
        for start, stop in pairwise(sorted(cuts)):
            blocks, first = tuple(map(order.__getitem__, positions[start:stop])), positions[start]
            places = [_place(b, slots[first] if slots else 0, rank) for b, slots, rank in operands]
            if kind is Copy:
                yield Copy(blocks, places[0], places[1], lag)
            elif kind is Reduce:
                yield Reduce(blocks, places[0], tuple(places[1:]), lag)
            else:
                yield (Send if kind is Send else Receive)(*peer_and_tag, blocks, places[0], lag)


def _pipelined(steps: Sequence[Step]) -> list[Step]:
    """Puts off what follows each Signal by one turn, so that ranks meet once a turn.

    Between meetings, all the copies and the Reduce then run side by side, and a core is faster at
    that than at each in turn. Staging the input comes last: the executor starts such a batch with
    its Reduce, and in other orders some alignments of the tensors halve the speed.
    """

    def order(step: Step) -> int:
        if isinstance(step, Copy):
            return (step.source.buffer, step.target.buffer) == (Buffer.INPUT, Buffer.STAGE)
        return -1 if isinstance(step, Wait) else 2 if isinstance(step, Signal) else 0

    lags = accumulate((isinstance(step, Signal) for step in steps[:-1]), initial=0)
    lagging = [replace(step, lag=lag) for step, lag in zip(steps, lags, strict=True)]
    return sorted(lagging, key=order)
