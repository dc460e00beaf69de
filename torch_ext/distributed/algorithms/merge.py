"""The terms in which an algorithm is written.

An algorithm is a reduce-scatter among the `size` members of one level: the ranks of a host, the
hosts of a pod, or the pods. Every member starts with a value for each of `size` parts, and after
the last phase member p holds part p, combined over all members in the fixed tree. Buffers,
messages, pipelining, all-gather and the cost are all derived from that.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Merge(NamedTuple):
    """`members` hand their values of `parts` to `keeper`, one of them, who combines them."""

    parts: Sequence[int]
    members: range | tuple[int, ...]
    """In the order of the tree."""
    keeper: int
    combined: tuple[int, ...] = ()
    """The members whose values come out of an earlier merge, and so have the accumulator's type."""


Algorithm = Callable[[int, int], list[list[Merge]]]
"""Maps (size, member) to the merges that involve that member, phase by phase.

Every member gets the same number of phases, and parts are complete only in the last. What a
member hands over in one phase is either all combined or all untouched.
"""
