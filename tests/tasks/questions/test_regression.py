import numpy as np
import pytest

from rowmill.tasks.questions.regression import RIDGE, Ridge, balance, blend, features, log_softmax


def test_held_out_scores_are_those_of_a_head_fitted_without_the_row():
    rng = np.random.default_rng(0)
    states, labels = rng.normal(size=(14, 2, 5)), np.array([0] * 8 + [1] * 4 + [2] * 2)
    ridge = Ridge(states, labels, 3)
    x, share, targets = features(states, ridge.centre, ridge.spread), balance(labels), np.eye(3)
    for row in range(14):
        others = np.arange(14) != row
        weighted = x[others].T * share[others]
        normal = weighted @ x[others] + RIDGE * np.eye(x.shape[1])
        weights = np.linalg.solve(normal, weighted @ (targets[labels[others]] - 1 / 3))
        assert ridge.held_out[row] == pytest.approx(x[row] @ weights, abs=1e-6)


def test_a_blend_finds_the_true_odds_and_drops_noise():
    rng = np.random.default_rng(1)
    logits = 2 * rng.normal(size=(3000, 3))
    labels = np.array([rng.choice(3, p=p) for p in np.exp(log_softmax(logits))])
    weights, _ = blend(np.stack([4 * logits, rng.normal(size=(3000, 3))]), labels, np.ones(2))
    assert weights == pytest.approx([0.25, 0], abs=0.03)


def test_examples_that_are_all_right_give_no_certainty():
    labels = np.arange(10) % 2
    scores = 50 * np.eye(2)[labels]
    [weight], _ = blend(scores[None], labels, np.ones(1))
    assert 0.8 < np.exp(log_softmax(weight * scores)).max() < 0.999
