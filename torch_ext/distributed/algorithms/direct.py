"""Direct exchange: every member sends each part straight to its owner.

For k members and N bytes, a member sends k - 1 messages and N (k - 1) / k bytes, in one phase.
"""

from torch_ext.distributed.algorithms.merge import Merge


def direct(size: int, member: int) -> list[list[Merge]]:
    everyone = range(size)
    # Starting after oneself keeps all the members from sending to the same owner at once.
    owners = [*range(member + 1, size), *range(member + 1)]
    return [[Merge((owner,), everyone, owner) for owner in owners]]
