"""Which of several samples to call the answer."""

from collections import Counter
from collections.abc import Callable, Sequence

from rowmill.engine.request import Sample
from rowmill.errors import RefusedError

PICKS = ("first", "logprob", "vote")
Pick = str | Callable[[Sample], float]


def check_pick(how: object) -> None:
    if not callable(how) and how not in PICKS:
        raise RefusedError(
            f"There is no pick {how!r}. Use {', '.join(PICKS)}, or a function that scores a sample."
        )


def pick(samples: Sequence[Sample], how: Pick) -> int:
    """The index of the best sample; the first, among equals.

    A vote ignores case and spacing, and the mean log-probability settles a tie.
    """
    check_pick(how)
    indices = range(len(samples))
    if callable(how):
        return max(indices, key=lambda index: how(samples[index]))
    if how == "logprob":
        return max(indices, key=lambda index: samples[index].logprob)
    if how == "vote":
        ballots = [" ".join(sample.text.split()).casefold() for sample in samples]
        votes = Counter(ballots)
        return max(indices, key=lambda index: (votes[ballots[index]], samples[index].logprob))
    return 0
