"""Draws the rows on which a proxy is fitted, and the others on which it is tested."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LEAST_FITTED, MOST_FITTED = 200, 2000
ROWS_A_LABEL = 10
MOST_TESTED = 10_000
_LEAST_MISTAKES = 6  # that the test would meet at the very limit; below 3 it can show nothing

Digests = NDArray[np.uint64]


@dataclass(frozen=True)
class RowSample:
    """Rows are named by a digest of their text, so that equal rows go the same way."""

    rows: int
    distinct: int
    fitted: list[int]  # each once
    tested: list[int]  # one for each row that was drawn
    pool: int  # the rows that those were drawn from


def draw(digests: Digests, labels: int, agreement: float, seed: int) -> RowSample:
    """The start of a random order of all the rows.

    A row's place follows from its text, the seed and how many equal rows precede it. So the file's
    own order plays no part, and a few new rows leave most of the sample as it was.
    """
    texts, counts = np.unique(digests, return_counts=True)
    ordered = np.repeat(texts, counts)
    copies = np.arange(len(ordered)) - np.repeat(np.cumsum(counts) - counts, counts)
    places = _mixed(_mixed(ordered + np.uint64(seed % 2**64)) + copies.astype(np.uint64))
    ordered = ordered[np.argsort(places, kind="stable")]
    fitted: dict[int, None] = {}
    wanted, drawn = _fitted_rows(len(texts), labels), 0
    while len(fitted) < wanted and drawn < len(ordered):
        more = ordered[drawn : drawn + wanted - len(fitted)].tolist()
        fitted.update(dict.fromkeys(more))
        drawn += len(more)
    tested = ordered[drawn : drawn + _tested_rows(len(ordered), agreement)].tolist()
    return RowSample(len(ordered), len(texts), list(fitted), tested, len(ordered) - drawn)


def _fitted_rows(texts: int, labels: int) -> int:
    """Each doubling hands the proxy a few percent more of the rows, so a long file gets more."""
    return min(max(round(5 * math.sqrt(texts)), ROWS_A_LABEL * labels, LEAST_FITTED), MOST_FITTED)


def _tested_rows(rows: int, agreement: float) -> int:
    """A test of n rows costs n, and its margin costs about 0.4 * rows / sqrt(n * (1 - agreement)).

    This is where their sum is least.
    """
    best = (0.2 * rows / math.sqrt(1 - agreement)) ** (2 / 3)
    return math.ceil(max(min(best, MOST_TESTED), _LEAST_MISTAKES / (1 - agreement)))


def _mixed(x: Digests) -> Digests:
    """SplitMix64's last step."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
