"""Scheduling for a model with recurrent layers, whose sequences have a state beside their pages.

Pages can be shared up to any token, but a state only where a copy of it was kept. So a chunk is cut
where another prompt parts from it, and leaves its state in a snapshot. The sequence's next chunk
and the other prompts then all start from that snapshot, and nothing is ever copied. A request
with a later round, as of labels, leaves a snapshot for it in the same way.
"""

import heapq
from dataclasses import dataclass

from rowmill.engine.plan import Budget, Plan
from rowmill.engine.prefix_tree import Match, PrefixTree
from rowmill.engine.scheduler import Scheduler
from rowmill.engine.sequence import S, Sequence


@dataclass(eq=False)
class Snapshot:
    """The state after `tokens`."""

    root: int
    tokens: list[int]
    depth: float
    state: int
    users: int = 0  # the chunks, planned or still to plan, that start from it

    def begins(self, sequence: Sequence, limit: int) -> bool:
        length = len(self.tokens)
        return (
            length <= limit
            and self.root == sequence.root
            and self.depth >= sequence.depth
            and self.tokens[-1] == sequence.tokens[length - 1]
            and self.tokens == sequence.tokens[:length]
        )


@dataclass
class Cursor:
    """Where a running sequence's state is."""

    state: int
    source: Snapshot | None  # where its next chunk starts, if not from `state`
    latest: int  # the position of the last snapshot that it read or wrote


class RecurrentScheduler(Scheduler[S]):
    """Each of `budget.sequences` has a state of its own, and the other `states` are snapshots."""

    def __init__(
        self, tree: PrefixTree, budget: Budget, long_after: int | None, states: int
    ) -> None:
        super().__init__(tree, budget, long_after)
        self.snapshots: list[Snapshot] = []  # least recently used first
        self.free_states = list(range(states))  # a heap: low numbers keep the memory small
        self._most_snapshots = states - budget.sequences
        self._cursors: dict[Sequence, Cursor] = {}
        self._reading: list[Snapshot] = []  # in the step that is being planned
        self._writing: list[Snapshot] = []

    def commit(self, plan: Plan[S]) -> None:
        super().commit(plan)
        for snapshot in self._reading:
            snapshot.users -= 1
        self._reading, self._writing = [], []

    def undo(self) -> None:
        super().undo()
        while self.snapshots:
            heapq.heappush(self.free_states, self.snapshots.pop().state)

    def let_go(self, sequence: Sequence) -> None:
        super().let_go(sequence)
        if cursor := self._cursors.pop(sequence, None):
            heapq.heappush(self.free_states, cursor.state)
            if cursor.source:
                cursor.source.users -= 1

    def _carry(self, sequences: list[S], plan: Plan[S]) -> None:
        super()._carry(sequences, plan)
        plan.states_before = [self._cursors[sequence].state for sequence in sequences]
        plan.states_after = list(plan.states_before)

    def _has_slot(self) -> bool:
        """A sequence that is leaving still has its state."""
        return len(self.running) < self.budget.sequences

    def _must_wait(self, candidate: S, prefilling: list[S]) -> bool:
        in_use = sum(snapshot.users > 0 for snapshot in self.snapshots) if candidate.forks_at else 0
        if in_use and in_use >= self._most_snapshots:  # it could leave none for its next round
            return True
        unwritten = any(s.begins(candidate, candidate.reusable) for s in self._writing)
        return unwritten or super()._must_wait(candidate, prefilling)

    def _match(self, sequence: S) -> Match:
        size, match = self.tree.page_size, super()._match(sequence)
        sequence.matched = match.length(size)
        if source := self._longest_snapshot(sequence, match.length(size)):
            match = match.cut(len(source.tokens), size)
            if match.partial is None or self._can_copy(match.partial, self._spare(sequence, match)):
                return match
        return Match([], None, 0)

    def _admit(self, sequence: S, plan: Plan[S]) -> bool:
        if not super()._admit(sequence, plan):
            return False
        if source := self._longest_snapshot(sequence, sequence.computed):
            source.users += 1
            self.snapshots.remove(source)
            self.snapshots.append(source)
        state = heapq.heappop(self.free_states)
        self._cursors[sequence] = Cursor(state, source, sequence.computed)
        return True

    def _advance(self, sequence: S, count: int, plan: Plan[S]) -> int:
        cursor = self._cursors[sequence]
        if source := cursor.source:
            self._reading.append(source)
        plan.states_before.append(source.state if source else cursor.state)
        cursor.source = snapshot = self._new_snapshot(sequence, cursor, count)
        plan.states_after.append(snapshot.state if snapshot else cursor.state)
        if snapshot:
            cursor.latest = len(snapshot.tokens)
            count = cursor.latest - sequence.computed
        return super()._advance(sequence, count, plan)

    def _new_snapshot(self, sequence: S, cursor: Cursor, count: int) -> Snapshot | None:
        """One for the first parting within `count` tokens. Less than a page is computed again."""
        first = max(sequence.computed + 1, cursor.latest + self.tree.page_size)
        last = min(sequence.computed + count, sequence.forks_at or len(sequence.tokens) - 1)
        if first > last:
            return None
        partings = (
            self.waiting.parting(sequence, first, last),
            sequence.matched,
            sequence.forks_at,
        )
        position = min((at for at in partings if at and first <= at <= last), default=None)
        if position is None:
            return None
        if (kept := self._longest_snapshot(sequence, position)) and len(kept.tokens) == position:
            cursor.latest = position
            return self._new_snapshot(sequence, cursor, count)
        if len(self.snapshots) >= self._most_snapshots:
            oldest = next((snapshot for snapshot in self.snapshots if not snapshot.users), None)
            if oldest is None:
                return None
            self.snapshots.remove(oldest)
            heapq.heappush(self.free_states, oldest.state)
        state = heapq.heappop(self.free_states)
        snapshot = Snapshot(sequence.root, sequence.tokens[:position], sequence.depth, state, 1)
        self.snapshots.append(snapshot)
        self._writing.append(snapshot)
        return snapshot

    def _longest_snapshot(self, sequence: S, limit: int) -> Snapshot | None:
        fitting = (snapshot for snapshot in self.snapshots if snapshot.begins(sequence, limit))
        return max(fitting, key=lambda snapshot: len(snapshot.tokens), default=None)
