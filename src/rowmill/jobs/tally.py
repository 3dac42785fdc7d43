"""Counts over a job's output: error rows, labels, and accuracy where the input has the truth."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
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

    def add(self, predicted: str | None, truth: str) -> None:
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

    def add(
        self,
        answers: Sequence[Mapping[str, Any]],
        known: Mapping[int, Sequence[str | None]],
        failed: Mapping[int, str],
    ) -> None:
        """By index in `answers`: a row's true label for each verdict, and an error row's place."""
        self.rows += len(answers)
        self.failed += len(failed)
        for index, place in islice(failed.items(), SHOWN_ERRORS - len(self.errors)):
            error = answers[index]["error"]
            self.errors[place] = error["message"] if isinstance(error, dict) else error
        self.truncated += len([1 for fields in answers if fields.get("truncated")])
        if not self._writes_labels:
            self.cut += [fields.get("finish_reason") for fields in answers].count("length")
        doubtful: set[int] = set()
        for number, counts in enumerate(self.counts):
            verdict = counts.verdict
            counts.predicted.update(predicted := list(map(verdict.predicted, answers)))
            for index, truths in known.items():
                if (truth := truths[number]) is not None:
                    counts.add(predicted[index], truth)
            for index, fields in enumerate(answers if verdict.probs else ()):
                if (probs := fields[verdict.probs or ""]) and max(probs.values()) < DOUBTFUL_BELOW:
                    doubtful.add(index)
        self.doubtful += len(doubtful)
