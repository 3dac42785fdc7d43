"""Scheduling for a model with sliding windows, which frees the pages that fall behind them.

The layers with a window have pages of their own. Each belongs to a page of the tree, whose tokens
it holds, and may be freed long before it. A prefix can be shared if its last window is still there.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Container

from rowmill.engine.plan import Budget, Plan, add_copies
from rowmill.engine.prefix_tree import Match, Page, PrefixTree
from rowmill.engine.scheduler import Scheduler
from rowmill.engine.sequence import S, Sequence


class WindowedPages:
    """Each is free, held (it has users) or idle. The methods take the tree's page that owns one."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.users: Counter[Page] = Counter()  # of the held ones
        self.idle: OrderedDict[Page, None] = OrderedDict()  # longest idle first
        self.shared: set[Page] = set()  # those that stay idle when a window passes them
        self._freed: list[int] = []  # a heap: reusing low ids keeps the backend's memory small

    @property
    def available(self) -> int:
        return self.total - len(self.users)

    def add(self, page: Page) -> int:
        """A windowed page, with one user, for a new page. The caller has checked `available`."""
        if len(self.users) + len(self.idle) == self.total:
            self.free(next(iter(self.idle)))
        used = len(self.users) + len(self.idle)
        page.windowed_id = heapq.heappop(self._freed) if self._freed else used
        self.users[page] = 1
        return page.windowed_id

    def acquire(self, page: Page) -> None:
        self.idle.pop(page, None)
        self.users[page] += 1
        self.shared.add(page)

    def release(self, page: Page) -> None:
        self.users[page] -= 1
        if not self.users[page]:
            del self.users[page]
            self.idle[page] = None

    def free(self, page: Page) -> None:
        if page.windowed_id is not None:
            del self.idle[page]
            self.shared.discard(page)
            heapq.heappush(self._freed, page.windowed_id)
            page.windowed_id = None


class WindowScheduler(Scheduler[S]):
    """A sequence holds the windowed pages of `pages[passed:]`."""

    def __init__(
        self, tree: PrefixTree, budget: Budget, long_after: int | None, window: int, pages: int
    ) -> None:
        super().__init__(tree, budget, long_after)
        self.windowed = WindowedPages(pages)
        self._window = window
        tree.on_free = self.windowed.free

    @property
    def available_pages(self) -> int:
        return min(super().available_pages, self.windowed.available)

    def plan(self) -> Plan[S]:
        self._slide()
        return super().plan()

    def plan_ahead(self, carried: list[S], resting: Container[S] = ()) -> Plan[S] | None:
        self._slide()
        return super().plan_ahead(carried, resting)

    def commit(self, plan: Plan[S]) -> None:
        for page in plan.sources:
            self.windowed.release(page)
        super().commit(plan)

    def share(self, sequence: Sequence, pages: list[Page]) -> None:
        super().share(sequence, pages)
        sequence.passed = self._first_seen(sequence.computed)
        sequence.windowed_ids.extend([0] * sequence.passed)
        for page in pages[sequence.passed :]:
            assert page.windowed_id is not None
            self.windowed.acquire(page)
            sequence.windowed_ids.append(page.windowed_id)

    def let_go(self, sequence: Sequence) -> None:
        for page in reversed(sequence.pages[sequence.passed :]):
            self.windowed.release(page)
        del sequence.windowed_ids[:]
        sequence.passed = 0
        super().let_go(sequence)

    def _match(self, sequence: S) -> Match:
        size, match = self.tree.page_size, super()._match(sequence)
        sequence.matched = match.length(size)
        usable = kept_from = 0
        for count, page in enumerate(match.pages, 1):
            if page.windowed_id is None:
                kept_from = count
            elif kept_from <= self._first_seen(count * size):
                usable = count
        if usable == len(match.pages) and match.partial and match.partial.windowed_id is not None:
            return match
        return match.cut(usable * size, size)

    def _spare(self, sequence: S, match: Match) -> int:
        # However long it is, a sequence holds no more than its window and a step's tokens.
        most = self.tree.pages_for(self._window + self.budget.step_tokens) + 2
        passed = self._first_seen(len(match.pages) * self.tree.page_size)
        held = sum(page in self.windowed.users for page in match.pages[passed:])
        needed = min(most, self.tree.pages_for(len(sequence.tokens)) - passed - held)
        promised = sum(min(most, self._pages_short(s, s.pending)) for s in self._due)
        return min(super()._spare(sequence, match), self.windowed.available - promised - needed)

    def _can_copy(self, page: Page, spare: int) -> bool:
        return spare > 0 or page in self.windowed.users

    def _copy(self, sequence: S, source: Page, count: int, plan: Plan[S]) -> None:
        assert source.windowed_id is not None
        self.windowed.acquire(source)
        super()._copy(sequence, source, count, plan)
        size, target = self.tree.page_size, sequence.windowed_ids[-1]
        add_copies(plan.windowed_copies, source.windowed_id, target, count, size)

    def _add_page(self, sequence: Sequence) -> Page:
        page = super()._add_page(sequence)
        sequence.windowed_ids.append(self.windowed.add(page))
        return page

    def _first_seen(self, position: int) -> int:
        """The first page that a query at `position` reads."""
        return max(0, position - self._window + 1) // self.tree.page_size

    def _slide(self) -> None:
        """Release the windowed pages that each running sequence's window has passed."""
        size, reach = self.tree.page_size, self._window - 1
        for sequence in self.running:
            while sequence.passed < (sequence.computed - reach) // size:
                page = sequence.pages[sequence.passed]
                self.windowed.release(page)
                if self._precedes_parting(sequence):
                    self.windowed.shared.add(page)
                if page not in self.windowed.shared:
                    self.windowed.free(page)
                sequence.windowed_ids[sequence.passed] = 0
                sequence.passed += 1

    def _precedes_parting(self, sequence: S) -> bool:
        """Whether a prompt that parts from this one would see the page that is being passed."""
        first = sequence.passed * self.tree.page_size + 1
        last = first + self._window + 2 * self.tree.page_size
        if first <= sequence.matched <= last:
            return True
        return self.waiting.parting(sequence, first, last) is not None
