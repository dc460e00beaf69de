"""The steps of all-to-all, and so of gather and scatter: each block goes straight to its rank.

For n ranks and N bytes, a rank moves N (n - 1) / n bytes, and sends one message a round to each
rank on another host. Nothing is combined, so passing through a host's leader would save no bytes.
"""

from torch_ext.distributed.planner.staging import Staging
from torch_ext.distributed.schedule import (
    Buffer,
    Copy,
    Finish,
    Place,
    Receive,
    Send,
    Signal,
    Step,
    Wait,
)
from torch_ext.distributed.topology import Topology

_INPUT, _OUTPUT = Place(Buffer.INPUT), Place(Buffer.OUTPUT)


def all_to_all(topology: Topology, rank: int) -> tuple[list[Step], Staging]:
    host = topology.host_of(rank)
    # Starting after oneself keeps all the ranks from serving the same one at once.
    peers = (*range(rank + 1, topology.size), *range(rank))
    near = tuple(peer for peer in peers if peer in host)
    far = tuple(peer for peer in peers if peer not in host)
    outbox, inbox = len(near), len(peers)

    # A turn reads what the host staged in the turn before and then stages, so ranks meet once.
    steps: list[Step] = [Copy((rank,), _OUTPUT, _INPUT)]
    if near:
        # Slot i is for the i-th next rank of the host, so the i-th previous has ours in slot i.
        reads = [
            Copy((peer,), _OUTPUT, _stage(i, peer), lag=1) for i, peer in enumerate(near[::-1])
        ]
        steps = [Wait(near, 0, lag=1), *reads, *steps, Copy(near, _stage(0), _INPUT), Signal(0)]
    if far:
        # As in emission.py, a turn lies between a Receive, its Send and their Finish.
        steps += [Receive(peer, 0, (peer,), _stage(i)) for i, peer in enumerate(far, inbox)]
        steps.append(Copy(far, _stage(outbox), _INPUT, lag=1))
        steps += [Send(peer, 0, (peer,), _stage(i), lag=1) for i, peer in enumerate(far, outbox)]
        steps += [Finish(0, lag=2), Copy(far, _OUTPUT, _stage(inbox), lag=2)]
    return steps, Staging(len(peers) + len(far), 0, depth=3 if far else 2)


def _stage(slot: int, rank: int | None = None) -> Place:
    return Place(Buffer.STAGE, slot, rank)
