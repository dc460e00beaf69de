"""Symbolic sums, and the one tree that the backend promises."""

from collections import Counter
from collections.abc import Sequence

from torch_ext.distributed.topology import Topology


class Sums:
    """Gives each distinct tree of additions a number. Rank r's input is the number r."""

    def __init__(self, topology: Topology) -> None:
        self._ranks = topology.size
        self._numbers: dict[tuple[int, int], int] = {}
        # Being built first, the promised tree's subtrees are exactly the numbers up to its own.
        self.promised = self.combine(
            [self.combine([self.combine(host) for host in pod]) for pod in topology.pods]
        )

    def combine(self, values: Sequence[int]) -> int:
        """Adds neighbours, round after round."""
        numbers = self._numbers
        while len(values) > 1:
            pairs = zip(values[::2], values[1::2], strict=False)
            sums = [numbers.setdefault(pair, self._ranks + len(numbers)) for pair in pairs]
            values = sums + list(values[2 * len(sums) :])
        return values[0]

    def explain(self, value: int) -> str:
        """Says how a sum differs from the promised one."""
        uses = self._uses(value)
        if missing := [rank for rank in range(self._ranks) if not uses[rank]]:
            return f"lacks the input of {_name(missing)}"
        if repeated := [rank for rank in range(self._ranks) if uses[rank] > 1]:
            return f"holds the input of {_name(repeated)} more than once"
        stray = min(number for number in uses if number > self.promised)
        left, right = (
            _name([rank for rank in range(self._ranks) if side[rank]])
            for side in map(self._uses, list(self._numbers)[stray - self._ranks])
        )
        return f"holds every input once, but in the wrong order: it combines {left} with {right}"

    def _uses(self, value: int) -> Counter[int]:
        """How often each input and each partial sum occurs in `value`."""
        uses = Counter({value: 1})
        for (left, right), number in reversed(self._numbers.items()):
            if count := uses[number]:
                uses[left] += count
                uses[right] += count
        return uses


def _name(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"ranks {', '.join(map(str, ranks[:8]))}{more}"
