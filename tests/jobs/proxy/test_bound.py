"""The guarantee, on jobs in which every answer of the model and of the proxy is known."""

from itertools import combinations

import numpy as np
import pytest

from rowmill.jobs.proxy.bound import RISK, set_threshold
from rowmill.jobs.proxy.sampling import RowSample, draw

KINDS = ("ordinary", "sorted", "rare labels", "useless", "sure and wrong", "repeats", "ties")


def simulate(kind, seed):
    """The agreement that was asked for, that was stated and that came, and the proxy's share."""
    random = np.random.default_rng(seed)
    rows, asked = int(random.integers(1200, 3000)), float(random.choice([0.8, 0.9, 0.95]))
    shares = [0.94, 0.05, 0.01] if kind == "rare labels" else [0.5, 0.3, 0.2]
    labels, noise = random.choice(3, rows, p=shares), np.full(rows, random.uniform(0.35, 0.6))
    if kind == "sorted":  # by label, and the rows get harder
        labels, noise = np.sort(labels), np.linspace(0.05, 0.9, rows)
    vectors = np.eye(3)[labels] * (kind != "useless") + noise[:, None] * random.normal(
        size=(rows, 3)
    )
    if kind == "sure and wrong":  # the last rows look just like those of another label
        vectors[-rows // 5 :] = np.eye(3)[(labels[-rows // 5 :] + 1) % 3] * 3
    texts = np.arange(rows)
    if kind == "repeats":
        texts[rows // 2 :] = np.minimum(random.zipf(1.3, rows - rows // 2), rows // 2 - 1)

    drawn = draw(texts.astype(np.uint64), 3, asked, seed)
    head = np.linalg.lstsq(vectors[drawn.fitted], np.eye(3)[labels[drawn.fitted]], rcond=None)[0]
    scores = vectors @ head
    second, first = np.sort(scores)[:, -2:].T
    doubts = np.exp(second - first).round(1 if kind == "ties" else 9)
    wrong = scores.argmax(axis=1) != labels
    wrong[drawn.fitted] = False
    found = set_threshold(drawn, [doubts[text] for text in drawn.tested if wrong[text]], asked)
    trusted = doubts < found.doubt
    trusted[[*drawn.fitted, *drawn.tested]] = False
    return asked, found.bound, 1 - (trusted & wrong)[texts].mean(), trusted[texts].mean()


def test_the_agreement_falls_short_in_at_most_5_percent_of_1000_jobs():
    kinds = np.resize(KINDS, 1000)
    asked, stated, reached, share = np.array(list(map(simulate, kinds, range(1000)))).T
    assert (stated >= asked - 1e-9).all()
    assert 0 < (reached < stated - 1e-9).mean() <= RISK
    assert share[kinds == "ordinary"].mean() > 0.5 > 0.25 > share[kinds == "useless"].mean()


@pytest.mark.parametrize("mistakes", [4, 7, 10, 16])
def test_over_every_possible_sample_the_risk_holds(mistakes):
    """The first rows are the mistakes, and a row's number is its doubt."""
    samples, short, answered = list(combinations(range(16), 5)), 0, 0
    for sample in samples:
        drawn = RowSample(rows=20, distinct=20, fitted=[], tested=list(sample), pool=16)
        found = set_threshold(drawn, [row for row in sample if row < mistakes], 0.6)
        trusted = [row for row in range(16) if row < found.doubt and row not in sample]
        short += 1 - sum(row < mistakes for row in trusted) / 20 < found.bound - 1e-9
        answered += len(trusted)
    assert short <= RISK * len(samples) < answered


def test_a_test_too_small_to_show_anything_trusts_the_proxy_with_nothing():
    drawn = RowSample(rows=1000, distinct=1000, fitted=[], tested=list(range(20)), pool=1000)
    assert set_threshold(drawn, [], 0.95).doubt == 0


def test_the_sample_follows_the_rows_and_not_their_order():
    texts = np.arange(5000, dtype=np.uint64)
    first = draw(texts, 2, 0.9, 0)
    assert draw(texts[::-1], 2, 0.9, 0) == first != draw(texts, 2, 0.9, 1)
    assert not {*first.fitted} & {*first.tested}
    assert np.histogram(first.tested, 5, (0, 5000))[0].min() > len(first.tested) / 8
    longer = draw(np.arange(5050, dtype=np.uint64), 2, 0.9, 0)
    assert len({*longer.fitted} - {*first.fitted}) < 15
