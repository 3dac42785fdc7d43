"""Sequences that have no pages yet: in the order of their turn, and searchable by prefix."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from operator import attrgetter
from typing import Generic, TypeVar

from rowmill.engine.sequence import Sequence

S = TypeVar("S", bound=Sequence)
by_content = attrgetter("adapter", "tokens")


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

    def any_starts_with(self, adapter: int, prefix: list[int]) -> bool:
        index = bisect_left(self._sorted, (adapter, prefix), key=by_content)
        if index == len(self._sorted):
            return False
        found = self._sorted[index]
        return found.adapter == adapter and found.tokens[: len(prefix)] == prefix
