"""Counts over a job's output: error rows, labels, and accuracy where the input has the truth."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rowmill.tasks.verdicts import DOUBTFUL_BELOW, Verdict

SHOWN_ERRORS = 5
MAX_TRUTHS = 50  # distinct values that are none of the labels; the rest are counted as one
OTHER = "(other)"
NO_LABEL = "(none)"


class LabelCounts:
    """Of one choice among labels. A row with a true label and no predicted one is wrong."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self.predicted: Counter[str | None] = Counter()
        self.confusion: dict[str, Counter[str | None]] = {k: Counter() for k in verdict.labels}

    def add(self, predicted: str | None, truth: str | None) -> None:
        self.predicted[predicted] += 1
        if truth is None:
            return
        if truth not in self.confusion:
            truth = truth if len(self.confusion) < len(self.verdict.labels) + MAX_TRUTHS else OTHER
            self.confusion.setdefault(truth, Counter())
        self.confusion[truth][predicted] += 1

    @property
    def judged(self) -> int:
        return sum(row.total() for row in self.confusion.values())

    @property
    def right(self) -> int:
        return sum(self.confusion[label][label] for label in self.verdict.labels)

    @property
    def accuracy(self) -> float | None:
        """None also if no true label is one of ours: that field then means something else."""
        related = any(self.confusion[label] for label in self.verdict.labels)
        return self.right / self.judged if related else None

    def table(self) -> dict[str, dict[str, int]] | None:
        """True label to predicted label to rows."""
        if self.accuracy is None:
            return None
        return {
            truth: {NO_LABEL if label is None else label: n for label, n in row.items()}
            for truth, row in self.confusion.items()
            if row
        }


class Tally:
    def __init__(
        self, verdicts: Sequence[Verdict], *, embeds: bool = False, documents: bool = False
    ) -> None:
        self.embeds = embeds
        self.documents = documents  # a row that is too long gets passages
        self.counts = [LabelCounts(verdict) for verdict in verdicts]
        self.rows = self.failed = self.truncated = self.cut = self.doubtful = 0
        self.errors: dict[str, str] = {}  # the first few, by place
        self._writes_labels = any(verdict.probs is None for verdict in verdicts)

    def add(self, place: str, fields: Mapping[str, Any], truths: Sequence[str | None]) -> None:
        self.rows += 1
        if error := fields["error"]:
            self.failed += 1
            if len(self.errors) < SHOWN_ERRORS:
                self.errors[place] = error["message"] if isinstance(error, dict) else error
        if fields.get("truncated"):
            self.truncated += 1
        if fields.get("finish_reason") == "length" and not self._writes_labels:
            self.cut += 1
        doubtful = False
        for counts, truth in zip(self.counts, truths, strict=True):
            verdict = counts.verdict
            counts.add(verdict.predicted(fields), truth)
            if verdict.probs and (probs := fields[verdict.probs]):
                doubtful = doubtful or max(probs.values()) < DOUBTFUL_BELOW
        self.doubtful += doubtful
