"""Accuracies, with their 95% intervals."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

_Z = 1.96


def wilson(share: float, trials: float) -> tuple[float, float, float]:
    """The share, and the ends of its interval."""
    centre = share + _Z**2 / (2 * trials)
    reach = _Z * math.sqrt(share * (1 - share) / trials + (_Z / (2 * trials)) ** 2)
    low, high = ((centre + sign * reach) / (1 + _Z**2 / trials) for sign in (-1, 1))
    return share, max(0.0, min(share, low)), min(1.0, max(share, high))


def balanced_accuracy(
    truths: Sequence[Hashable], guesses: Sequence[Hashable]
) -> tuple[float, float, float]:
    """The mean of each true label's recall. A rare label widens the interval as it should."""
    rows = Counter(truths)
    right = Counter(truth for truth, guess in zip(truths, guesses, strict=True) if truth == guess)
    share = sum(right[label] / count for label, count in rows.items()) / len(rows)
    return wilson(share, len(rows) ** 2 / sum(1 / count for count in rows.values()))
