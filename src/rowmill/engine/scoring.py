"""Scoring labels: the probability that the model's answer begins with each, renormalised.

Where one label begins another, an answer counts for the longest label that it begins with.

The tree of the labels' tokens is opened in rounds. The probability of a node's first token bounds
that of all the labels below it, so nodes that cannot matter stay closed. A round is chosen only
when the one before is complete, so the result does not depend on how steps are batched.
"""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from operator import add

from rowmill.backends.step import Answer, Pooled, Probe, Query, Scores
from rowmill.engine.group import NOT_FINITE, Branch, SequenceGroup
from rowmill.engine.label_tree import Node, Tokens, label_tree
from rowmill.engine.pooling import StateSums
from rowmill.engine.request import Request, Result
from rowmill.errors import PromptError

PRUNING_ERROR = 1e-3  # the most that closed nodes can change any label's probability
# A label that begins longer ones keeps at least this share of its path: float32 resolves no less.
_LEAST_SHARE = 1e-6


def log_sum(logs: Collection[float]) -> float:
    top = max(logs)
    return top + math.log(math.fsum(math.exp(value - top) for value in logs))


@lru_cache(maxsize=64)
def _first_round(labels: tuple[Tokens, ...], exact: bool) -> tuple[Node, tuple[Probe, ...], bool]:
    """The labels' root, its probes, and whether there may be another round."""
    root = label_tree(labels)
    # What comes before the first fork, and the softmax's total there, scale every label alike. A
    # label that ends at the fork needs the total, to know what is left for it.
    last = Probe(root.probes[-1].tokens, normalised=root.label is not None)
    return root, root.probes if exact else (last,), any(child.probes for child in root.children)


class Scoring(SequenceGroup):
    """Unless the request is exact, all log-probabilities here lack one common term."""

    def __init__(self, request: Request, adapter: int, sums: StateSums | None) -> None:
        super().__init__(request)
        self._adapter = adapter
        self._sums = sums
        self._bias = request.label_bias or (0.0,) * len(request.labels)
        self._opened: dict[Node, float] = {}  # the log-probability of its path; parents first
        self._closed: dict[Node, float] = {}  # that of its path[:start]
        root, probes, forks = _first_round(request.labels, request.exact_labels)
        first = Opening(self, adapter, root, 0.0, probes)
        first.sums = sums
        if forks:
            first.forks_at = len(first.tokens)

    def opened(self, node: Node, logprob: float, onward: Sequence[float]) -> None:
        """`logprob` is that of the node's path, and `onward` has each child's first token's."""
        self._opened[node] = logprob
        for index, child in enumerate(node.children):
            (self._closed if child.probes else self._opened)[child] = logprob + onward[index]

    def next_round(self) -> list[Branch]:
        if not self._closed:
            return []
        wanted = list(self._closed) if self.request.exact_labels else self._worth_opening()
        return [
            Opening(self, self._adapter, node, self._closed.pop(node), node.probes)
            for node in wanted
        ]

    def result(self) -> Result:
        logprobs = self._logprobs()
        scores = list(map(add, logprobs, self._bias))
        top = max(scores)
        mass = [math.exp(score - top) for score in scores]
        total = math.fsum(mass)
        log_total = math.log(total)
        return self.counted(
            label_probs=tuple([share / total for share in mass]),
            label_scores=tuple([score - top - log_total for score in scores]),
            label_mass=min(1.0, math.exp(log_sum(logprobs))) if self.request.exact_labels else None,
            states=self._sums.states if self._sums else b"",
        )

    def _logprobs(self) -> list[float]:
        """The labels below a closed node share its probability equally."""
        logprobs = [0.0] * len(self._bias)
        for node, logprob in self._closed.items():
            for member in node.members:
                logprobs[member] = logprob - math.log(len(node.members))
        for node, logprob in reversed(self._opened.items()):
            if node.label is not None:
                if node.children:
                    longer = log_sum([logprobs[m] for m in node.members if m != node.label])
                    logprob += math.log(max(-math.expm1(longer - logprob), _LEAST_SHARE))
                logprobs[node.label] = logprob
        return logprobs

    def _worth_opening(self) -> list[Node]:
        """All but the least likely closed nodes, whose bounds together are negligible."""
        bias, logprobs = self._bias, self._logprobs()
        bounds = {}
        for node, logprob in self._closed.items():
            # What the node's labels do not take falls to the label above, with that one's bias.
            takers = node.members if node.above is None else [*node.members, node.above]
            bounds[node] = logprob + max(bias[label] for label in takers)
        known = [logprobs[n.label] + bias[n.label] for n in self._opened if n.label is not None]
        most = log_sum([*known, *bounds.values()])
        nodes = sorted(bounds, key=lambda node: (bounds[node], node.path))
        skipped = 0.0
        for index, node in enumerate(nodes):
            skipped += math.exp(bounds[node] - most)
            if skipped > PRUNING_ERROR * (1 - skipped):
                return nodes[index:]
        return []


class Opening(Branch):
    """Computes a node's path in one pass, with a probe at each of its last positions."""

    def __init__(
        self, group: Scoring, adapter: int, node: Node, logprob: float, probes: Sequence[Probe]
    ) -> None:
        super().__init__(group, adapter, node.path if node.children else node.path[:-1])
        self._scoring = group
        self._node = node
        self._logprob = logprob
        self._probes = list(probes)  # those not yet answered

    @property
    def first_output(self) -> int:
        return len(self.tokens) - len(self._probes)

    def queries(self, count: int) -> list[Query]:
        return [*self._probes[:count]]

    def accept(self, answer: Answer) -> None:
        if isinstance(answer, Pooled):
            assert self.sums is not None
            self.sums.accept(answer)
            return
        assert isinstance(answer, Scores)
        if not all(map(math.isfinite, answer.logits)):
            raise PromptError(NOT_FINITE)
        del self._probes[0]
        self.finished = not self._probes
        forks = self.finished and bool(self._node.children)
        if not forks:
            self._logprob += answer.logits[0]
        if self.finished:
            self._scoring.opened(self._node, self._logprob, answer.logits if forks else ())
