"""Which of several samples to call the answer."""

from collections import Counter
from collections.abc import Sequence

from rowmill.engine.request import Sample
from rowmill.options import Pick


def pick(samples: Sequence[Sample], how: Pick) -> int:
    """The index of the best sample; the first, among equals.

    A vote ignores case and spacing, and the mean log-probability settles a tie.
    """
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
