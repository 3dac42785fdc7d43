"""Counts over a job's output: error rows, labels, and accuracy where the input has the truth."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rowmill.text.template import field_text

SHOWN_ERRORS = 5
MAX_TRUTHS = 50  # distinct values that are none of the labels; the rest are counted as one
OTHER = "(other)"
NO_LABEL = "(none)"


class Tally:
    def __init__(self, labels: Sequence[str] = ()) -> None:
        self.labels = tuple(labels)
        self.rows = self.failed = self.truncated = self.cut = 0
        self.errors: dict[int, str] = {}  # the first few, by line
        self.predicted: Counter[str | None] = Counter()
        self.confusion: dict[str, Counter[str | None]] = {label: Counter() for label in labels}
        self._by_spelling = {label.strip().casefold(): label for label in labels}

    def add(self, line: int, fields: Mapping[str, Any], truth: object = None) -> None:
        """A row with a true label and no predicted one is wrong."""
        self.rows += 1
        if error := fields["error"]:
            self.failed += 1
            if len(self.errors) < SHOWN_ERRORS:
                self.errors[line] = error["message"] if isinstance(error, dict) else error
        if fields.get("truncated"):
            self.truncated += 1
        if fields.get("finish_reason") == "length" and (not self.labels or "label_probs" in fields):
            self.cut += 1
        if not self.labels:
            return
        predicted = fields["predicted_label"]
        self.predicted[predicted] += 1
        if truth is not None and (text := field_text(truth).strip()):
            self._row_of(text)[predicted] += 1

    def _row_of(self, truth: str) -> Counter[str | None]:
        if truth not in self.confusion:
            truth = self._by_spelling.get(truth.casefold(), truth)
        if truth not in self.confusion:
            truth = truth if len(self.confusion) < len(self.labels) + MAX_TRUTHS else OTHER
            self.confusion.setdefault(truth, Counter())
        return self.confusion[truth]

    @property
    def judged(self) -> int:
        return sum(row.total() for row in self.confusion.values())

    @property
    def right(self) -> int:
        return sum(self.confusion[label][label] for label in self.labels)

    @property
    def accuracy(self) -> float | None:
        return self.right / self.judged if self.judged else None

    def table(self) -> dict[str, dict[str, int]]:
        """True label to predicted label to rows."""
        return {
            truth: {NO_LABEL if label is None else label: n for label, n in row.items()}
            for truth, row in self.confusion.items()
            if row
        }
