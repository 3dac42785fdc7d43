"""How good one question's answers are, on rows whose true answers are known."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from rowmill.tasks.statistics import balanced_accuracy, wilson
from rowmill.tasks.verdicts import Verdict

BINS = 10
MISTAKES = 10


@dataclass(frozen=True, slots=True)
class Judged:
    line: int
    text: str
    truth: str
    predicted: str | None  # None for an error row, which counts as wrong
    probability: float | None  # of the predicted label
    place: str  # the line in words, with its file if there are several


def metrics(verdict: Verdict, rows: Sequence[Judged]) -> dict[str, Any]:
    truths, guesses = [row.truth for row in rows], [row.predicted for row in rows]
    right = Counter(row.truth for row in rows if row.truth == row.predicted)
    support, given = Counter(truths), Counter(guesses)
    accuracy, *interval = wilson(right.total() / len(rows), len(rows))
    balanced, *balanced_interval = balanced_accuracy(truths, guesses)
    wrong = [row for row in rows if row.truth != row.predicted]
    wrong.sort(key=lambda row: -(row.probability or 0))
    bins = _calibration(rows)
    scored = sum(each["rows"] for each in bins)
    gaps = sum(each["rows"] * abs(each["accuracy"] - each["probability"]) for each in bins)
    return {
        "rows": len(rows),
        "accuracy": accuracy,
        "accuracy_interval": interval,
        "balanced_accuracy": balanced,
        "balanced_accuracy_interval": balanced_interval,
        "calibration_error": gaps / scored if scored else None,
        "calibration": bins,
        "labels": {
            label: {
                "rows": support[label],
                "precision": right[label] / given[label] if given[label] else None,
                "recall": right[label] / support[label] if support[label] else None,
            }
            for label in verdict.labels
        },
        "mistakes": [asdict(row) for row in wrong[:MISTAKES]],
    }


def _calibration(rows: Sequence[Judged]) -> list[dict[str, Any]]:
    """Rows by the probability of their answer, in bins of equal width."""
    bins: dict[int, list[Judged]] = {}
    for row in rows:
        if row.probability is not None:
            bins.setdefault(min(BINS - 1, int(row.probability * BINS)), []).append(row)
    return [
        {
            "from": number / BINS,
            "to": (number + 1) / BINS,
            "rows": len(found),
            "probability": fmean(row.probability or 0 for row in found),
            "accuracy": fmean(row.truth == row.predicted for row in found),
        }
        for number, found in sorted(bins.items())
    ]
