"""Decides which tokens each step computes, and in which pages. It touches no tensors."""

import math
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import Generic

from rowmill.engine.fairness import displaced_by, fair_order
from rowmill.engine.prefix_tree import Match, Page, PrefixTree
from rowmill.engine.sequence import Sequence
from rowmill.engine.waiting import S, Waiting

LEAST_LOGIT_ROWS = 64  # for scored prompts in a step, however few slots are free


@dataclass(frozen=True)
class Budget:
    step_tokens: int
    sequences: int  # at most step_tokens, so that every running sequence can decode in every step
    idle_pages: int = 0  # kept for reuse though no waiting sequence shares them
    # For a server: the most prompt tokens in a step that also decodes.
    beside_decode: int | None = None

    @property
    def serving(self) -> bool:
        return self.beside_decode is not None


@dataclass(frozen=True, slots=True)
class Chunk(Generic[S]):
    sequence: S
    start: int
    stop: int
    outputs: int  # how many of its last tokens need logits


@dataclass
class Plan(Generic[S]):
    chunks: list[Chunk[S]] = field(default_factory=list)
    copies: dict[int, int] = field(default_factory=dict)  # slot to fill: slot to read
    sources: list[Page] = field(default_factory=list)  # held until the copies are made
    unfit: list[S] = field(default_factory=list)  # dropped: too large for the cache even alone
    windowed_copies: dict[int, int] = field(default_factory=dict)
    states_before: list[int] = field(default_factory=list)  # for each chunk, as in `States`
    states_after: list[int] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(chunk.stop - chunk.start for chunk in self.chunks)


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

    @property
    def available_pages(self) -> int:
        return self.tree.available_pages

    def root_for(self, sequence: Sequence, gained: int = 0) -> int:
        """LongRoPE changes every key of a long sequence, so those have a tree for each adapter."""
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
        plan: Plan[S] = Plan()
        if self._long_after is not None:
            for sequence in [s for s in self.running if s.root != self.root_for(s)]:
                self._start_again(sequence)
        decoding = sum(sequence.pending == 1 for sequence in self.running)
        room = self.budget.step_tokens - decoding  # for prompt tokens
        shortest = None
        if (beside_decode := self.budget.beside_decode) is not None:
            # Newcomers get up to half, the prompt nearest its end half of the rest, and the oldest
            # what is left. Nobody can join a step that has begun, so long prompts take short ones.
            room = min(room, beside_decode) if decoding else room
            if shortest := min(self._prefilling(), key=attrgetter("pending"), default=None):
                longest = max(room, shortest.pending)
                room -= self._admit_waiting(plan, room // 2, longest, displacing=True)
                room = min(room, self.budget.step_tokens // 2 or 1)
            else:
                room -= self._admit_waiting(plan, room, displacing=True)
            if any(not chunk.sequence.pending for chunk in plan.chunks):  # it waits for a token
                room = min(room, beside_decode)
        reserved = min(room // 2, shortest.pending) if shortest else 0

        # A newcomer starts only if all the running ones fit beside it, so none is preempted now.
        preemptions, newcomers = self.preemptions, len(plan.chunks)
        for sequence in islice(self.running, len(self.running) - newcomers):
            decodes = sequence.pending == 1
            reserved = 0 if sequence is shortest else reserved
            count = 1 if decodes else min(self._most(sequence, plan), room - reserved)
            if count and self._make_room(sequence, count, plan):  # it may shorten the list's end
                count = self._advance(sequence, count, plan)
                room -= 0 if decodes else count
        if self.preemptions == preemptions:
            self._admit_waiting(plan, room)
        return plan

    def commit(self, plan: Plan[S]) -> None:
        """The step has run. Call this before removing the sequences that it finished."""
        for page in plan.sources:
            self.tree.release([page])

    def tidy(self) -> None:
        """Free the idle pages that the budget has no room for and no waiting sequence shares."""
        if self._untidy:
            self.tree.prune(self.budget.idle_pages, self.waiting.any_starts_with)
            self._untidy = False

    def plan_ahead(self, sequences: list[S]) -> Plan[S] | None:
        """Plan a step for tokens that are still being chosen, if decoding is all there is to do."""
        if not sequences or any(sequence.pending for sequence in self.running):
            return None
        if self.waiting and len(sequences) < self.budget.sequences:
            return None
        if self.waiting and self.budget.serving:
            first = fair_order(self.waiting, self.running)[0]
            if displaced_by(first, self.running):
                return None
        if self._long_after is not None and any(s.root != self.root_for(s, 1) for s in sequences):
            return None
        if sum(self._pages_short(sequence, 1) for sequence in sequences) > self.available_pages:
            return None
        for sequence in sequences:
            if self._pages_short(sequence, 1):
                self._add_page(sequence)
        return Plan([Chunk(s, s.computed, s.computed + 1, 1) for s in sequences])

    def confirm(self, ahead: Plan[S]) -> None:
        """The tokens that `plan_ahead` left open are now known."""
        for chunk in ahead.chunks:
            if not chunk.sequence.done:
                self.fill(chunk.sequence, 1)

    def undo(self, plan: Plan[S]) -> None:
        """The step failed part way, so no page of a running sequence can be trusted."""
        self.commit(plan)
        while self.running:
            self._preempt()
        self.tree.clear()

    def fill(self, sequence: Sequence, count: int) -> None:
        """Enter the next `count` tokens in the sequence's pages, taking new ones as needed."""
        size, stop = self.tree.page_size, sequence.computed + count
        while (start := sequence.computed) < stop:
            if start == len(sequence.pages) * size:
                self._add_page(sequence)
            sequence.computed = min(stop, (start // size + 1) * size)
            self.tree.extend(sequence.pages[-1], sequence.tokens[start : sequence.computed])

    def share(self, sequence: Sequence, pages: list[Page]) -> None:
        """Start an empty sequence on pages that hold a prefix of it."""
        self.tree.acquire(pages)
        sequence.pages += pages
        sequence.page_ids.extend(page.id for page in pages)
        sequence.computed = min(len(pages) * self.tree.page_size, len(sequence.tokens))

    def let_go(self, sequence: Sequence) -> None:
        self.tree.release(sequence.pages)
        del sequence.pages[:], sequence.page_ids[:]
        sequence.computed = 0
        self._untidy = True

    def _prefilling(self) -> list[S]:
        return [sequence for sequence in self.running if sequence.pending > 1]

    def _admit_waiting(
        self, plan: Plan[S], room: int, longest: float = math.inf, *, displacing: bool = False
    ) -> int:
        """Start sequences of a rank up to `longest`, and return the tokens planned for them."""
        used = 0
        if room <= 0 or not self.waiting or not (displacing or self._has_slot()):
            return used
        prefilling = self._prefilling()
        for newcomer in self._line():
            # An unfit sequence takes its request's others with it, so none of them may start now.
            if used >= room or plan.unfit:
                break
            if newcomer.rank > longest or self._must_wait(newcomer, prefilling):
                continue
            oldest = next(iter(self.waiting))
            while not (self._has_slot() and self._admit(newcomer, plan)):
                if not (displacing and self._displace(newcomer, plan)):
                    return used
            oldest.rank -= newcomer.pending  # so that its turn comes, however long it is
            used += self._advance(newcomer, min(self._most(newcomer, plan), room - used), plan)
            prefilling += [newcomer] if newcomer.pending > 1 else []
            if displacing:  # a long prompt must not lengthen a short one's step
                longest = min(longest, room)
        return used

    def _line(self) -> list[S]:
        if self.budget.serving:
            return fair_order(self.waiting, self.running)
        return list(islice(self.waiting, 2 * self.budget.sequences))

    def _has_slot(self) -> bool:
        return len(self.running) < self.budget.sequences

    def _displace(self, newcomer: S, plan: Plan[S]) -> bool:
        """Pause a sequence for this one, if that is fair. Only a short prompt takes its pages."""
        if self._has_slot() and newcomer.pending > self.budget.step_tokens:
            return False
        other = displaced_by(newcomer, self.running, {chunk.sequence for chunk in plan.chunks})
        if other is None:
            return False
        self._start_again(other, first=False)
        self.preemptions += 1
        return True

    def _must_wait(self, candidate: S, prefilling: list[S]) -> bool:
        return any(overlaps(candidate, other) for other in prefilling)

    def _match(self, sequence: S) -> Match:
        return self.tree.match(sequence.root, sequence.tokens, sequence.reusable, sequence.depth)

    def _spare(self, sequence: S, match: Match) -> int:
        """The pages left over if this sequence and the running ones get all that they need."""
        tree = self.tree
        needed = tree.pages_for(len(sequence.tokens)) - sum(page.users > 0 for page in match.pages)
        promised = sum(self._pages_short(s, s.pending) for s in self.running if s.pending)
        return tree.available_pages - promised - needed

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
        return spare > 0 or page.users > 0

    def _copy(self, sequence: S, source: Page, count: int, plan: Plan[S]) -> None:
        size = self.tree.page_size
        self.tree.acquire([source])
        plan.sources.append(source)
        self.fill(sequence, count)
        add_copies(plan.copies, source.id * size, sequence.pages[-1].id * size, count)

    def _make_room(self, sequence: S, count: int, plan: Plan[S]) -> bool:
        """Preempt the youngest sequences until this one's chunk fits, or it is the youngest."""
        while self._pages_short(sequence, count) > self.available_pages:
            if len(self.running) == 1:
                self._drop(sequence, plan)
                return False
            if self._preempt() is sequence:
                return False
        return True

    def _advance(self, sequence: S, count: int, plan: Plan[S]) -> int:
        """Plan a chunk of about `count` tokens, and return how many it has."""
        start = sequence.computed
        self.fill(sequence, count)
        outputs = max(0, sequence.computed - sequence.first_output)
        plan.chunks.append(Chunk(sequence, start, sequence.computed, outputs))
        return count

    def _most(self, sequence: S, plan: Plan[S]) -> int:
        """The longest chunk that it may have. A scored prompt's is bounded by its logits."""
        if not sequence.scores_prompt:
            return sequence.pending
        rows = max(self.budget.sequences - len(self.running), LEAST_LOGIT_ROWS)
        rows -= sum(chunk.outputs for chunk in plan.chunks if chunk.sequence.scores_prompt)
        return min(sequence.pending, sequence.first_output - sequence.computed + max(1, rows))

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

    def _add_page(self, sequence: Sequence) -> None:
        parent = sequence.pages[-1] if sequence.pages else self.tree.root(sequence.root)
        page = self.tree.new_page(parent, sequence.depth)
        sequence.pages.append(page)
        sequence.page_ids.append(page.id)


def add_copies(copies: dict[int, int], source: int, target: int, count: int) -> None:
    for offset in range(count):  # a copy of a copy reads the original
        copies[target + offset] = copies.get(source + offset, source + offset)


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
