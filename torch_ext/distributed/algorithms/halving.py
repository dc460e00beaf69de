"""Recursive halving with distance doubling, in binary blocks (Rabenseifner, 2004).

For k members and N bytes, a member sends N (k - 1) / k bytes in ceil(log2 k) phases, with one
message a phase if k is a power of two.

In the phase at distance d, neighbouring groups of d members join, and each member keeps half of its
parts. If k is no power of two, the last group is short: 7 members form blocks of 4, 2 and 1, which
join from the smallest up. That is the fixed tree. Folding the extra members into the first ones
beforehand, as MPI libraries do, is another.
"""

from torch_ext.distributed.algorithms.merge import Merge


def halving(size: int, member: int) -> list[list[Merge]]:
    phases = []
    held = [0]  # The member holds the parts that equal one of these, modulo the distance.
    for phase in range((size - 1).bit_length()):
        distance = 1 << phase
        left = member - member % (2 * distance)
        right = left + distance
        halves = [first for start in held for first in (start, start + distance) if first < size]
        merges = []
        if right < size:
            for first in halves:
                pair = (_holder(left, distance, first, size), _holder(right, distance, first, size))
                keeper = pair[1] if first & distance else pair[0]
                combined = () if distance == 1 else pair[:1] if right == size - 1 else pair
                merges.append(Merge(range(first, size, 2 * distance), pair, keeper, combined))
            halves = [merge.parts[0] for merge in merges if merge.keeper == member]
        held = halves
        phases.append(merges)
    return phases


def _holder(start: int, length: int, part: int, size: int) -> int:
    """Who holds `part` in the group of `length` members from `start`, which `size` may cut off."""
    while length := length // 2:
        if part & length and start + length < size:
            start += length
    return start
