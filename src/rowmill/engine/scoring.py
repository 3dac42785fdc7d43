"""Scoring labels: each one's probability if decoding could spell nothing but the labels.

The labels' tokens form a tree, and only its forks need the model. Where one label is the start of
another, the model's end tokens stand for stopping there.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from rowmill.backends.step import Answer, Pooled, Probe, Query, Scores
from rowmill.engine.generation import NOT_FINITE
from rowmill.engine.group import Branch, SequenceGroup
from rowmill.engine.pooling import StateSums
from rowmill.engine.request import Request, Result
from rowmill.errors import PromptError

Tokens = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Junction:
    """A place where the labels part."""

    path: Tokens
    onward: Tokens
    stops: Tokens  # the end tokens, if a label ends here


@lru_cache(maxsize=8)
def junctions(labels: tuple[Tokens, ...], end_tokens: frozenset[int]) -> tuple[Junction, ...]:
    whole = set(labels)
    if () in whole or len(whole) < len(labels):
        raise PromptError("Labels must not be empty, and no two may have the same tokens.")
    onward: defaultdict[Tokens, set[int]] = defaultdict(set)
    for label in labels:
        for length, token in enumerate(label):
            onward[label[:length]].add(token)
    if not end_tokens and not whole.isdisjoint(onward):
        raise PromptError("One label starts another, and the model has no end token.")
    return tuple(
        Junction(path, tuple(sorted(tokens)), tuple(sorted(end_tokens)) if path in whole else ())
        for path, tokens in sorted(onward.items())
        if path in whole or len(tokens) > 1 or (not path and len(labels) == 1)
    )


class Scoring(SequenceGroup):
    def __init__(
        self, request: Request, adapter: int, end_tokens: frozenset[int], sums: StateSums | None
    ) -> None:
        super().__init__(request)
        # For each fork, the chance of each next token, and under None that of stopping.
        self.chances: dict[Tokens, dict[int | None, float]] = {}
        for junction in junctions(request.labels, end_tokens):
            Fork(self, adapter, junction)
        self.sums = self.branches[0].sums = sums

    def result(self) -> Result:
        probs = tuple(self._probability(label) for label in self.request.labels)
        return Result(
            self.request.id,
            len(self.request.prompt),
            label_probs=probs,
            states=self.sums.states if self.sums else b"",
        )

    def _probability(self, label: Tokens) -> float:
        turns = ((label[:length], token) for length, token in enumerate((*label, None)))
        return math.prod(self.chances[path][token] for path, token in turns if path in self.chances)


class Fork(Branch):
    def __init__(self, group: Scoring, adapter: int, junction: Junction) -> None:
        super().__init__(group, adapter, junction.path)
        self._scoring = group
        self._junction = junction

    def queries(self, count: int) -> list[Query]:
        return [Probe(self._junction.onward + self._junction.stops)]

    def accept(self, answer: Answer) -> None:
        if isinstance(answer, Pooled):
            assert self.sums is not None
            self.sums.accept(answer)
            return
        assert isinstance(answer, Scores)
        if not all(map(math.isfinite, answer.logits)):
            raise PromptError(NOT_FINITE)
        onward = self._junction.onward
        top = max(answer.logits)
        mass = [math.exp(logit - top) for logit in answer.logits]
        total = math.fsum(mass)
        chances: dict[int | None, float] = {
            token: share / total for token, share in zip(onward, mass, strict=False)
        }
        chances[None] = math.fsum(mass[len(onward) :]) / total
        self._scoring.chances[self._junction.path] = chances
        self.finished = True
