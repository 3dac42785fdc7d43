"""What a cache of a given size holds: pages, the pages of layers with a window, and states."""

from bisect import bisect_left
from dataclasses import dataclass

from rowmill.backends.protocol import PAGE_SIZE, Shape
from rowmill.backends.split import most_windowed_pages, split_cache
from rowmill.engine.allotment import MAX_SNAPSHOTS, Allotment
from rowmill.engine.plan import Budget
from rowmill.planning.workload import pages_for

_MOST_BYTES = 2**60


@dataclass(frozen=True)
class CacheSizes:
    shape: Shape
    budget: Budget
    page_bytes: int  # over all layers
    windowed_bytes: int  # the part of those that is freed behind a window
    state_bytes: int  # of one sequence, with any padding that the backend adds

    def allotment(self, limit_bytes: int) -> Allotment:
        """As `engine.allotment.allot` divides them."""
        shape, budget = self.shape, self.budget
        if shape.states:
            states = min(budget.sequences + MAX_SNAPSHOTS, limit_bytes // 2 // self.state_bytes)
            left = limit_bytes - states * shape.state_bytes
            return Allotment(left // self.page_bytes if states else 0, states=states)
        if shape.window:
            most = most_windowed_pages(
                shape.window, PAGE_SIZE, budget.step_tokens, budget.sequences
            )
            split = split_cache(limit_bytes, self.page_bytes, self.windowed_bytes, most)
            return Allotment(split.pages, split.windowed_pages)
        return Allotment(limit_bytes // self.page_bytes)

    def longest(self, limit_bytes: int) -> int:
        """The most tokens of one sequence that fit."""
        room = self.allotment(limit_bytes)
        if room.windowed_pages is None or room.windowed_pages >= self._sliding_pages:
            return room.pages * PAGE_SIZE
        return min(room.pages, room.windowed_pages) * PAGE_SIZE

    def least_bytes(self, tokens: int, unit: int = 1) -> int:
        """A limit in whole units that fits a sequence of `tokens`, where one less does not."""
        limits = range(0, _MOST_BYTES, unit)
        return unit * bisect_left(limits, True, key=lambda limit: self.longest(limit) >= tokens)

    def held_bytes(self, pages: int, windowed_pages: int, sequences: int) -> int:
        plain = pages * (self.page_bytes - self.windowed_bytes)
        return plain + windowed_pages * self.windowed_bytes + sequences * self.state_bytes

    def sequence_bytes(self, tokens: int) -> int:
        """The most that one sequence holds."""
        pages = pages_for(tokens)
        return self.held_bytes(pages, min(pages, self._sliding_pages), 1)

    @property
    def _sliding_pages(self) -> int:
        """The most windowed pages that a sequence holds: its window, and a step's tokens."""
        return pages_for((self.shape.window or 0) + self.budget.step_tokens) + 2
