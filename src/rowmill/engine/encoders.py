"""Scheduling for an encoder, whose every token depends on all the others."""

from rowmill.engine.plan import Plan
from rowmill.engine.prefix_tree import Match
from rowmill.engine.scheduler import Scheduler
from rowmill.engine.sequence import S


class EncoderScheduler(Scheduler[S]):
    """A sequence is one chunk and shares nothing. One longer than a step has a step to itself."""

    def tidy(self) -> None:
        self.tree.clear()

    def _must_wait(self, candidate: S, prefilling: list[S]) -> bool:
        return False

    def _match(self, sequence: S) -> Match:
        return Match([], None, 0)

    def _admit(self, sequence: S, plan: Plan[S]) -> bool:
        taken = sum(chunk.stop for chunk in plan.chunks)
        if taken and taken + len(sequence.tokens) > self.budget.step_tokens:
            return False
        return super()._admit(sequence, plan)

    def _advance(self, sequence: S, count: int, plan: Plan[S]) -> int:
        return super()._advance(sequence, sequence.pending, plan)
