"""Scoring labels: each one's probability if decoding could spell nothing but the labels.

The labels' tokens form a tree, and only its forks need the model. Where one label is the start of
another, the model's end tokens stand for stopping there.
"""

import math
from collections import defaultdict

from rowmill.backends.step import Answer, Probe, Scores
from rowmill.engine.generation import NOT_FINITE
from rowmill.engine.request import Request, Result
from rowmill.engine.task import Branch, Task
from rowmill.errors import PromptError

Tokens = tuple[int, ...]


class Scoring(Task):
    def __init__(self, request: Request, adapter: int, end_tokens: frozenset[int]) -> None:
        super().__init__(request)
        if not all(request.labels) or len(set(request.labels)) < len(request.labels):
            raise PromptError("Labels must not be empty, and no two may have the same tokens.")
        # For each fork, the chance of each next token, and under None that of stopping.
        self.chances: dict[Tokens, dict[int | None, float]] = {}
        onward: defaultdict[Tokens, set[int]] = defaultdict(set)
        for label in request.labels:
            for length, token in enumerate(label):
                onward[label[:length]].add(token)
        for path, tokens in sorted(onward.items()):
            may_stop = path in request.labels
            if may_stop and not end_tokens:
                raise PromptError("One label starts another, and the model has no end token.")
            if may_stop or len(tokens) > 1 or (not path and len(request.labels) == 1):
                stops = sorted(end_tokens) if may_stop else []
                Fork(self, adapter, path, sorted(tokens), stops)

    def result(self) -> Result:
        probs = tuple(self._probability(label) for label in self.request.labels)
        return Result(self.request.id, len(self.request.prompt), label_probs=probs)

    def _probability(self, label: Tokens) -> float:
        turns = ((label[:length], token) for length, token in enumerate((*label, None)))
        return math.prod(self.chances[path][token] for path, token in turns if path in self.chances)


class Fork(Branch):
    def __init__(
        self, task: Scoring, adapter: int, path: Tokens, onward: list[int], stops: list[int]
    ) -> None:
        super().__init__(task, adapter, path)
        self._scoring = task
        self._path = path
        self._onward = onward
        self._stops = stops

    def query(self) -> Probe:
        return Probe((*self._onward, *self._stops))

    def accept(self, answer: Answer) -> None:
        assert isinstance(answer, Scores)
        if not all(map(math.isfinite, answer.logits)):
            raise PromptError(NOT_FINITE)
        top = max(answer.logits)
        mass = [math.exp(logit - top) for logit in answer.logits]
        total = math.fsum(mass)
        chances: dict[int | None, float] = {
            token: share / total for token, share in zip(self._onward, mass, strict=False)
        }
        chances[None] = math.fsum(mass[len(self._onward) :]) / total
        self._scoring.chances[self._path] = chances
        self.finished = True
