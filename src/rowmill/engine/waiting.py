"""Sequences that have no pages yet: in the order of their turn, and searchable by prefix."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from operator import attrgetter
from typing import Generic, TypeVar

from rowmill.engine.prefix_tree import common_length
from rowmill.engine.sequence import Sequence

S = TypeVar("S", bound=Sequence)
by_content = attrgetter("root", "tokens")


class Waiting(Generic[S]):
    def __init__(self) -> None:
        self._turns: OrderedDict[S, None] = OrderedDict()
        self._sorted: list[S] = []

    def __len__(self) -> int:
        return len(self._turns)

    def __iter__(self) -> Iterator[S]:
        return iter(self._turns)

    def __contains__(self, sequence: S) -> bool:
        return sequence in self._turns

    def add(self, sequence: S, *, first: bool = False) -> None:
        self._turns[sequence] = None
        self._turns.move_to_end(sequence, last=not first)
        insort(self._sorted, sequence, key=by_content)

    def remove(self, sequence: S) -> None:
        del self._turns[sequence]
        start = bisect_left(self._sorted, by_content(sequence), key=by_content)
        del self._sorted[self._sorted.index(sequence, start)]

    def any_starts_with(self, root: int, prefix: list[int]) -> bool:
        index = bisect_left(self._sorted, (root, prefix), key=by_content)
        if index == len(self._sorted):
            return False
        found = self._sorted[index]
        return found.root == root and found.tokens[: len(prefix)] == prefix

    def parting(self, sequence: Sequence, first: int, last: int) -> int | None:
        """The fewest tokens, from `first` to `last`, that a waiting one could take from another."""
        prefix = sequence.tokens[:first]
        low, high = (
            bisect_left(self._sorted, (sequence.root, tokens), key=by_content)
            for tokens in (prefix, [*prefix[:-1], prefix[-1] + 1])
        )
        # Of all that begin with the prefix, the first or the last in order is the least alike.
        ends = (self._sorted[low], self._sorted[high - 1]) if low < high else ()
        rest = sequence.tokens[first : last + 1]
        lengths = (
            min(other.reusable, first + common_length(other.tokens[first : last + 1], rest))
            for other in ends
        )
        return min((length for length in lengths if first <= length <= last), default=None)
