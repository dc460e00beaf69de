"""A ring, which sums every rank once, in an order that depends on the block."""

from torch_ext.distributed.algorithms.merge import Merge


def ring(size, member):
    phases = []
    for phase in range(size - 1):
        merges = []
        for sender in ((member - 1) % size, member):
            pair = (sender, (sender + 1) % size)
            part = (sender - phase - 1) % size
            merges.append(Merge((part,), pair, pair[1], combined=pair[:1] if phase else ()))
        phases.append(merges)
    return phases
