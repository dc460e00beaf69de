"""The second pass of lowering: the steps of each exchange, with their staging slots.

Each network exchange is a stage of the pipeline. Its Receives start one turn ahead of its Sends, so
that the peer's go-ahead is never queued behind data, and it finishes one turn after them, so that
the link has the next round to carry meanwhile.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from torch_ext.distributed.planner.routing import Exchange
from torch_ext.distributed.planner.staging import Operand, Staging
from torch_ext.distributed.schedule import Buffer, Copy, Finish, Receive, Reduce, Send, Signal, Wait
from torch_ext.distributed.topology import Level

INPUT, OUTPUT = Operand(Buffer.INPUT), Operand(Buffer.OUTPUT)


class Move(NamedTuple):
    """A step that moves data, on positions whose slots need not be consecutive."""

    kind: type[Copy | Reduce | Send | Receive]
    positions: Sequence[int]
    operands: Sequence[Operand]
    """The target comes first."""
    lag: int
    peer_and_tag: tuple[int, int] = (0, 0)


Draft = Move | Signal | Wait | Finish


@dataclass
class Emitter:
    """Takes the reductions last to first, so that each writes where the next one wants to read."""

    rank: int
    size: int
    staging: Staging
    _staged_results: set[int] = field(default_factory=set)

    def reduce(self, exchange: Exchange, is_last: bool, shared: bool) -> Iterator[Draft]:
        tag, lag, phase, _, merges, given, expected, givers_of_input = exchange
        in_host = phase.level is Level.HOST
        done = lag if in_host else lag + 1
        kept = (position for merge in merges for position in merge.positions)
        target = OUTPUT if is_last else self.staging.write_partials(kept, done)
        buffers = {p: Buffer.STAGE if p in givers_of_input else Buffer.PARTIAL for p in expected}
        sources = {}
        if in_host:
            shown = sorted(set(chain(*given.values())))
            if self.rank not in givers_of_input:
                self.staging.read_partials(shown, lag, in_host)
            elif not shared:
                yield Move(Copy, shown, (Operand(Buffer.STAGE, range(self.size)), INPUT), lag)
            if tag > 0 or not shared:
                yield from _meet(exchange)
            for peer, buffer in buffers.items():
                sources[peer] = Operand(buffer, range(self.size), peer)
                if shared and peer in givers_of_input:
                    sources[peer] = INPUT._replace(rank=peer)
        else:
            yield from self._send(exchange, INPUT if self.rank in givers_of_input else None)
            for peer, positions in expected.items():
                sources[peer] = self.staging.allocate(buffers[peer], positions)
                yield Move(Receive, positions, (sources[peer],), lag - 1, (peer, tag))
            yield Finish(tag, done)
        for merge in merges:
            sources[self.rank] = INPUT
            if not phase.is_input(merge, self.rank):
                sources[self.rank] = self.staging.read_partials(merge.positions, done, in_host)
            yield Move(
                Reduce, merge.positions, (target, *map(sources.__getitem__, merge.ranks)), done
            )

    def broadcast(self, exchange: Exchange, own_copy: list[Move], shared: bool) -> Iterator[Draft]:
        """`own_copy` runs just after the given blocks are staged, while they are in cache."""
        tag, lag, phase, _, _, given, expected, _ = exchange
        source = INPUT if tag == 0 else OUTPUT
        if phase.level is not Level.HOST:
            yield from chain(self._send(exchange, source), own_copy)
            yield Finish(tag, lag + 1)
            arriving = list(chain(*expected.values()))
            inbox = self.staging.allocate(Buffer.STAGE, arriving)
            for peer, positions in expected.items():
                yield Move(Receive, positions, (inbox,), lag - 1, (peer, tag))
            yield Move(Copy, arriving, (OUTPUT, inbox), lag + 1)
            return
        if not shared:
            fresh = set(chain(*given.values())) - self._staged_results
            self._staged_results |= fresh
            staged = Operand(Buffer.STAGE, range(self.size))
            yield Move(Copy, sorted(fresh), (staged, source), lag)
            source = staged
        yield from own_copy
        if tag > 0 or not shared:
            yield from _meet(exchange)
        for peer, positions in expected.items():
            yield Move(Copy, positions, (OUTPUT, source._replace(rank=peer)), lag)

    def _send(self, exchange: Exchange, source: Operand | None) -> Iterator[Move]:
        """Sends each peer its positions of `source`, or of the partial results if that is None."""
        staging, lag = self.staging, exchange.lag
        messages = list(dict.fromkeys(map(tuple, exchange.given.values())))
        everything = tuple(chain(*messages))
        at_once = source is not None and len(set(everything)) == len(everything)
        outboxes = {}
        for positions in [everything] if at_once else messages:
            if source is None and staging.awaited.keys().isdisjoint(positions):
                outboxes[positions] = staging.read_partials(positions, lag + 1)
                continue
            # Messages that share only some blocks, as on uneven hosts, each need a copy.
            outbox = staging.allocate(Buffer.STAGE if source else Buffer.PARTIAL, positions)
            yield Move(
                Copy, positions, (outbox, source or staging.read_partials(positions, lag)), lag
            )
            outboxes[positions] = outbox
        for peer, message in exchange.given.items():
            outbox = outboxes[everything] if at_once else outboxes[tuple(message)]
            yield Move(Send, message, (outbox,), lag, (peer, exchange.tag))


def _meet(exchange: Exchange) -> tuple[Signal, Wait]:
    # Waiting for readers as well as writers is what frees the slots two rounds later.
    peers = tuple(sorted({*exchange.given, *exchange.expected}))
    return Signal(exchange.tag, exchange.lag), Wait(peers, exchange.tag, exchange.lag)
