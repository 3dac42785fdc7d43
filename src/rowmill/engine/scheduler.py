"""Decides which tokens each step computes, and in which pages. It touches no tensors."""

import math
from collections.abc import Container
from itertools import islice
from operator import attrgetter
from typing import Generic

from rowmill.engine.fairness import displaced_by, fair_order
from rowmill.engine.plan import Budget, Chunk, Plan, add_copies
from rowmill.engine.prefix_tree import Match, Page, PrefixTree
from rowmill.engine.sequence import S, Sequence
from rowmill.engine.waiting import Waiting

LEAST_LOGIT_ROWS = 64  # for scored prompts in a step, however few slots are free


class Scheduler(Generic[S]):
    """Tokens enter the tree when they are planned, so rows admitted in one step share them.

    A job's sequences start in the order in which they came, and a server's in `fair_order`.
    """

    def __init__(self, tree: PrefixTree, budget: Budget, long_after: int | None = None) -> None:
        self.tree = tree
        self.budget = budget
        self.waiting: Waiting[S] = Waiting()
        self.running: list[S] = []  # oldest first
        self.preemptions = 0
        self._long_after = long_after
        self._untidy = False
        # While a step is planned:
        self._due: list[S] = []  # the running sequences that may have tokens left to plan
        self._leaving = 0  # how many are sure to end with the step before, and so need no slot

    @property
    def available_pages(self) -> int:
        return self.tree.available_pages

    def root_for(self, sequence: Sequence, gained: int = 0) -> int:
        """The tree for its pages, once it has `gained` more tokens.

        Each adapter has a tree. LongRoPE changes every key of a long sequence, so each adapter
        has a second tree for those, with a negative id.
        """
        long = self._long_after is not None and len(sequence.tokens) + gained > self._long_after
        return -1 - sequence.adapter if long else sequence.adapter

    def add(self, sequence: S, *, first: bool = False) -> None:
        sequence.root = self.root_for(sequence)
        if self.budget.serving:
            sequence.rank = sequence.pending - self._match(sequence).length(self.tree.page_size)
        self.waiting.add(sequence, first=first)

    def remove(self, sequence: S) -> None:
        """The sequence finished or was aborted."""
        if sequence.done:
            return
        sequence.done = True
        if sequence.pages:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.let_go(sequence)

    def plan(self) -> Plan[S]:
        if self._long_after is not None:
            for sequence in [s for s in self.running if s.root != self.root_for(s)]:
                self._start_again(sequence)
        return self._complete(Plan(), list(self.running))

    def plan_ahead(self, carried: list[S], resting: Container[S] = ()) -> Plan[S] | None:
        """Plan a step while the one before runs. None if a sequence would have to be preempted.

        Of the sequences that wait for their answers, the `carried` ones go on, and the others end.
        Those that are `resting` need their answers before their next chunk.
        """
        size = self.tree.page_size
        need_pages = [s for s in carried if not s.computed % size]
        if len(need_pages) > self.available_pages or self._may_displace():
            return None
        if self._long_after is not None and any(s.root != self.root_for(s, 1) for s in carried):
            return None
        due = [s for s in self.running if s.computed < len(s.tokens)]
        for sequence in need_pages:
            self._enter(sequence, sequence.computed)
            self._add_page(sequence)
        plan: Plan[S] = Plan(ahead=True)
        self._carry(carried, plan)
        self._leaving = len(self.running) - len(carried) - len(due)
        return self._complete(plan, due, resting)

    def commit(self, plan: Plan[S]) -> None:
        """Release the pages that the step copies from. No later step can run before it."""
        for page in plan.sources:
            self.tree.release([page])

    def tidy(self) -> None:
        """Free the idle pages that the budget has no room for and no waiting sequence shares."""
        if self._untidy:
            budget = self.budget
            self.tree.prune(budget.idle_pages, self.waiting.any_starts_with, budget.cheap_pages)
            self._untidy = False

    def undo(self) -> None:
        """The latest step failed part way, so no page of a running sequence can be trusted."""
        while self.running:
            self._preempt()
        self.tree.clear()

    def fill(self, sequence: Sequence, count: int) -> None:
        """Enter the next `count` tokens in the sequence's pages, taking new ones as needed."""
        sequence.computed += count
        self._enter(sequence, sequence.computed)

    def share(self, sequence: Sequence, pages: list[Page]) -> None:
        """Start an empty sequence on pages that hold a prefix of it."""
        self.tree.acquire(pages)
        sequence.pages += pages
        sequence.page_ids.fromlist([page.id for page in pages])
        sequence.computed = min(len(pages) * self.tree.page_size, len(sequence.tokens))

    def let_go(self, sequence: Sequence) -> None:
        """Release its pages. They stay in the tree, idle, unless another sequence uses them."""
        # Its last token is left out, since the step that was to compute that may have failed.
        self._enter(sequence, min(sequence.computed, len(sequence.tokens) - 1))
        self.tree.release(sequence.pages)
        del sequence.pages[:], sequence.page_ids[:]
        sequence.computed = 0
        self._untidy = True

    def _complete(self, plan: Plan[S], due: list[S], resting: Container[S] = ()) -> Plan[S]:
        """Add chunks of the running sequences that are `due`, and of newcomers."""
        self._due = due
        prefilling = self._prefilling()
        decoding = len(plan.carried) + len(due) - len(prefilling)
        room = self.budget.step_tokens - decoding  # for prompt tokens
        shortest = None
        if (beside_decode := self.budget.beside_decode) is not None:
            # Newcomers get up to half, the prompt nearest its end half of the rest, and the oldest
            # what is left. Nobody can join a step that has begun, so long prompts take short ones.
            room = min(room, beside_decode) if decoding else room
            if shortest := min(prefilling, key=attrgetter("pending"), default=None):
                longest = max(room, shortest.pending)
                room -= self._admit_waiting(plan, room // 2, longest, displacing=True)
                room = min(room, self.budget.step_tokens // 2 or 1)
            else:
                room -= self._admit_waiting(plan, room, displacing=True)
            if any(not chunk.sequence.pending for chunk in plan.chunks):  # it waits for a token
                room = min(room, beside_decode)
        reserved = min(room // 2, shortest.pending) if shortest else 0

        # A newcomer starts only if all the running ones fit beside it, so none is preempted now.
        preemptions = self.preemptions
        for sequence in due:
            if not sequence.pages or sequence in resting:  # without pages, it was preempted
                continue
            decodes = sequence.pending == 1
            reserved = 0 if sequence is shortest else reserved
            count = 1 if decodes else min(self._most(sequence, plan), room - reserved)
            if count and self._make_room(sequence, count, plan):
                count = self._advance(sequence, count, plan)
                room -= 0 if decodes else count
        if self.preemptions == preemptions and (prefilling or not decoding or self._group_fits()):
            self._admit_waiting(plan, room)
        self._due, self._leaving = [], 0
        return plan

    def _carry(self, sequences: list[S], plan: Plan[S]) -> None:
        plan.carried = sequences
        for sequence in sequences:
            sequence.computed += 1

    def _may_displace(self) -> bool:
        """Whether the server is too full for all who wait, and the first has a right to room."""
        if not (self.waiting and self.budget.serving):
            return False
        if len(self.running) + len(self.waiting) <= self.budget.sequences:
            everyone = [*self.running, *self.waiting]
            if sum(self._pages_short(s, s.pending + 1) for s in everyone) <= self.available_pages:
                return False
        return displaced_by(fair_order(self.waiting, self.running)[0], self.running) is not None

    def _group_fits(self) -> bool:
        """Whether there are slots for `budget.group` newcomers, or for all who wait."""
        free = self.budget.sequences - len(self.running) + self._leaving
        return free >= min(self.budget.group, len(self.waiting))

    def _prefilling(self) -> list[S]:
        return [sequence for sequence in self._due if sequence.pending > 1]

    def _admit_waiting(
        self, plan: Plan[S], room: int, longest: float = math.inf, *, displacing: bool = False
    ) -> int:
        """Start sequences of a rank up to `longest`, and return the tokens planned for them."""
        used = 0
        if room <= 0 or not self.waiting or not (displacing or self._has_slot()):
            return used
        self._due = [sequence for sequence in self._due if sequence.pages and sequence.pending]
        prefilling, serving = self._prefilling(), self.budget.serving
        for newcomer in self._line():
            # An unfit sequence takes its request's others with it, so none of them may start now.
            if used >= room or plan.unfit:
                break
            if newcomer.rank > longest or self._must_wait(newcomer, prefilling):
                continue
            oldest = next(iter(self.waiting)) if serving else None
            while not (self._has_slot() and self._admit(newcomer, plan)):
                if plan.ahead or not (displacing and self._displace(newcomer, plan)):
                    return used
            if oldest is not None:
                oldest.rank -= newcomer.pending  # so that its turn comes, however long it is
            used += self._advance(newcomer, min(self._most(newcomer, plan), room - used), plan)
            if pending := newcomer.pending:
                self._due.append(newcomer)
                prefilling += [newcomer] if pending > 1 else []
            if displacing:  # a long prompt must not lengthen a short one's step
                longest = min(longest, room)
        return used

    def _line(self) -> list[S]:
        if self.budget.serving:
            return fair_order(self.waiting, self.running)
        return list(islice(self.waiting, 2 * self.budget.sequences))

    def _has_slot(self) -> bool:
        return len(self.running) - self._leaving < self.budget.sequences

    def _displace(self, newcomer: S, plan: Plan[S]) -> bool:
        """Pause a sequence for this one, if that is fair. Only a short prompt takes its pages."""
        if self._has_slot() and newcomer.pending > self.budget.step_tokens:
            return False
        other = displaced_by(newcomer, self.running, {chunk.sequence for chunk in plan.chunks})
        if other is None:
            return False
        self._start_again(other, first=False)
        self._due = [sequence for sequence in self._due if sequence is not other]
        self.preemptions += 1
        return True

    def _must_wait(self, candidate: S, prefilling: list[S]) -> bool:
        """Whether it could share more of its prompt by starting later."""
        return bool(prefilling) and any(overlaps(candidate, other) for other in prefilling)

    def _match(self, sequence: S) -> Match:
        return self.tree.match(sequence.root, sequence.tokens, sequence.reusable, sequence.depth)

    def _spare(self, sequence: S, match: Match) -> int:
        """The pages left over if this sequence and the running ones get all that they need."""
        spare = self.tree.available_pages - self.tree.pages_for(len(sequence.tokens))
        for page in match.pages:
            spare += page.users > 0
        for other in self._due:
            spare -= self._pages_short(other, other.pending)
        return spare

    def _admit(self, sequence: S, plan: Plan[S]) -> bool:
        match = self._match(sequence)
        spare = self._spare(sequence, match)
        if spare < 0:
            if not self.running:
                self._drop(sequence, plan)
            return False
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.share(sequence, match.pages)
        self._untidy = True
        if match.partial is not None and self._can_copy(match.partial, spare):
            self._copy(sequence, match.partial, match.extra, plan)
        return True

    def _can_copy(self, page: Page, spare: int) -> bool:
        """The source is held until the step starts, which takes a spare page if it is idle."""
        return spare > 0 or page.users > 0

    def _copy(self, sequence: S, source: Page, count: int, plan: Plan[S]) -> None:
        """Give it a new page, filled with `count` tokens from `source`.

        They enter the tree with the sequence's first chunk, which is planned next.
        """
        self.tree.acquire([source])
        plan.sources.append(source)
        page = self._add_page(sequence)
        sequence.computed += count
        add_copies(plan.copies, source.id, page.id, count, self.tree.page_size)

    def _make_room(self, sequence: S, count: int, plan: Plan[S]) -> bool:
        """Preempt the youngest sequences until this one's chunk fits, or it is the youngest."""
        while self._pages_short(sequence, count) > self.available_pages:
            if plan.ahead:
                return False
            if len(self.running) == 1:
                self._drop(sequence, plan)
                return False
            if self._preempt() is sequence:
                return False
        return True

    def _advance(self, sequence: S, count: int, plan: Plan[S]) -> int:
        """Plan a chunk of about `count` tokens, and return how many it has."""
        start = sequence.computed
        sequence.computed = stop = start + count
        self._enter(sequence, stop)
        # When planning ahead, `first_output` may lie in the chunk before, which is unanswered yet.
        outputs = stop - max(start, sequence.first_output)
        plan.chunks.append(Chunk(sequence, start, stop, outputs if outputs > 0 else 0))
        return count

    def _most(self, sequence: S, plan: Plan[S]) -> int:
        """The longest chunk that it may have. A scored prompt's is bounded by its logits."""
        if not sequence.scores_prompt:
            return sequence.pending
        rows = max(self.budget.sequences - len(self.running), LEAST_LOGIT_ROWS)
        rows -= sum(chunk.outputs for chunk in plan.chunks if chunk.sequence.scores_prompt)
        unscored = max(0, sequence.first_output - sequence.computed)
        return min(sequence.pending, unscored + max(1, rows))

    def _start_again(self, sequence: S, *, first: bool = True) -> None:
        self.running.remove(sequence)
        self.let_go(sequence)
        self.add(sequence, first=first)

    def _preempt(self) -> S:
        sequence = self.running[-1]
        self._start_again(sequence)
        self.preemptions += 1
        return sequence

    def _drop(self, sequence: S, plan: Plan[S]) -> None:
        self.remove(sequence)
        plan.unfit.append(sequence)

    def _pages_short(self, sequence: Sequence, count: int) -> int:
        return self.tree.pages_for(sequence.computed + count) - len(sequence.pages)

    def _enter(self, sequence: Sequence, stop: int) -> None:
        """Tell the tree whatever it lacks of tokens[:stop]."""
        size, pages = self.tree.page_size, sequence.pages
        end = len(pages) * size  # of the last page
        start = end - size + len(pages[-1].tokens) if pages else 0
        while start < stop:
            if start == end:
                self._add_page(sequence)
                end += size
            self.tree.extend(pages[-1], sequence.tokens[start : end if end < stop else stop])
            start = end

    def _add_page(self, sequence: Sequence) -> Page:
        parent = sequence.pages[-1] if sequence.pages else self.tree.root(sequence.root)
        page = self.tree.new_page(parent, sequence.depth)
        sequence.pages.append(page)
        sequence.page_ids.append(page.id)
        return page


def overlaps(waiting: Sequence, running: Sequence) -> bool:
    """Whether `running` has yet to compute a token that `waiting` could take from it."""
    at = running.computed
    return (
        waiting.root == running.root
        and waiting.depth <= running.depth
        and waiting.reusable > at
        and waiting.tokens[at] == running.tokens[at]
        and waiting.tokens[:at] == running.tokens[:at]
    )
