"""Sequences that have no pages yet: in the order of their turn, and searchable by prefix."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from operator import attrgetter
from typing import Generic

from rowmill.engine.prefix_tree import common_length
from rowmill.engine.sequence import S, Sequence

by_content = attrgetter("root", "tokens")


class Waiting(Generic[S]):
    def __init__(self) -> None:
        self._turns: OrderedDict[S, None] = OrderedDict()
        self._sorted: list[S] | None = None  # kept from the first search on

    def __len__(self) -> int:
        return len(self._turns)

    def __iter__(self) -> Iterator[S]:
        return iter(self._turns)

    def __contains__(self, sequence: S) -> bool:
        return sequence in self._turns

    def add(self, sequence: S, *, first: bool = False) -> None:
        self._turns[sequence] = None
        if first:
            self._turns.move_to_end(sequence, last=False)
        if self._sorted is not None:
            insort(self._sorted, sequence, key=by_content)

    def remove(self, sequence: S) -> None:
        del self._turns[sequence]
        if self._sorted is not None:
            start = bisect_left(self._sorted, by_content(sequence), key=by_content)
            del self._sorted[self._sorted.index(sequence, start)]

    def any_starts_with(self, root: int, prefix: list[int]) -> bool:
        ordered = self._by_content()
        index = bisect_left(ordered, (root, prefix), key=by_content)
        if index == len(ordered):
            return False
        found = ordered[index]
        return found.root == root and found.tokens[: len(prefix)] == prefix

    def parting(self, sequence: Sequence, first: int, last: int) -> int | None:
        """The earliest position, from `first` to `last`, where a waiting one parts from `sequence`.

        That is how many of its tokens the waiting one could take from the cache.
        """
        ordered, prefix = self._by_content(), sequence.tokens[:first]
        low, high = (
            bisect_left(ordered, (sequence.root, tokens), key=by_content)
            for tokens in (prefix, [*prefix[:-1], prefix[-1] + 1])
        )
        # Of all that begin with the prefix, the first or the last in order is the least alike.
        ends = (ordered[low], ordered[high - 1]) if low < high else ()
        rest = sequence.tokens[first : last + 1]
        lengths = (
            min(other.reusable, first + common_length(other.tokens[first : last + 1], rest))
            for other in ends
        )
        return min((length for length in lengths if first <= length <= last), default=None)

    def _by_content(self) -> list[S]:
        if self._sorted is None:
            self._sorted = sorted(self._turns, key=by_content)
        return self._sorted
