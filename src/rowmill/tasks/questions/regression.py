"""The arithmetic of fitting: a ridge head with its leave-one-out scores, and their calibration.

Every label weighs the same, however many examples it has: people pick examples, and seldom at
random, so their shares say little about the file's.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

RIDGE = 0.2  # beside features of length one
_BLEND_RIDGE = 1.0  # pulls a blend's weights towards the expected ones, against a few examples
_NEWTON_STEPS = 30


def centre_and_spread(states: Array) -> tuple[Array, Array]:
    """Each value's mean and standard deviation over the rows. No spread is 0."""
    spread = states.std(axis=0)
    spread = np.maximum(spread, 1e-3 * spread.mean() + 1e-9)
    return states.mean(axis=0).astype(np.float32), spread.astype(np.float32)


def features(states: Array, centre: Array, spread: Array) -> Array:
    """[rows, parts, hidden] to [rows, features].

    The parts are standardised, and scaled to equal lengths whose squares sum to 1. A constant 1
    follows them.
    """
    scaled = (states - centre) / spread
    scaled /= np.sqrt(np.square(scaled).sum(axis=2, keepdims=True) * scaled.shape[1]) + 1e-12
    return np.hstack([scaled.reshape(len(scaled), -1), np.ones((len(scaled), 1))])


def balance(labels: Array) -> Array:
    """Each row's weight. Their mean is one."""
    counts = np.bincount(labels)
    return np.asarray(len(labels) / np.count_nonzero(counts) / counts[labels])


class Ridge:
    """`held_out` has each row's scores from a head that was fitted to all the other rows."""

    def __init__(self, states: Array, labels: Array, count: int) -> None:
        self.centre, self.spread = centre_and_spread(states)
        x = features(states.astype(float), self.centre, self.spread)
        targets = np.eye(count)[labels] - 1 / count
        inverse = np.linalg.inv(x @ x.T + np.diag(RIDGE / balance(labels)))
        dual = inverse @ targets
        self.weights: Array = dual.T @ x
        self.held_out: Array = targets - dual / np.diag(inverse)[:, None]


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def blend(scores: Array, labels: Array, expected: Array) -> tuple[Array, float]:
    """The weights of [sources, rows, labels] scores whose softmax fits best, and its loss.

    The weights are not negative. As in Platt's scaling, the targets leave room for one more
    mistake than was seen, so that examples that are all right give no certainty.
    """
    rows, count = scores.shape[1:]
    share, doubt = balance(labels)[:, None], 1 / (rows + 2)
    targets = np.eye(count)[labels] * (1 - doubt) + doubt / count
    # In units of the expected weights, one ridge suits scores of any size.
    scaled = scores * expected[:, None, None]

    def loss(weights: Array) -> float:
        logs = log_softmax(np.tensordot(weights, scaled, 1))
        return float(
            _BLEND_RIDGE * np.square(weights - 1).sum() / 2 - (share * targets * logs).sum()
        )

    weights = np.ones(len(scores))
    for _ in range(_NEWTON_STEPS):
        probs = np.exp(log_softmax(np.tensordot(weights, scaled, 1)))
        slope = (scaled * share * (probs - targets)).sum(axis=(1, 2)) + _BLEND_RIDGE * (weights - 1)
        spread = scaled - (scaled * probs).sum(axis=2, keepdims=True)
        curve = np.einsum("ark,brk->ab", spread * share * probs, spread)
        curve += _BLEND_RIDGE * np.eye(len(weights))
        free, step = (weights > 0) | (slope < 0), np.zeros(len(weights))
        step[free] = np.linalg.solve(curve[np.ix_(free, free)], slope[free])
        trials = (np.maximum(0, weights - step / 2**halvings) for halvings in range(12))
        weights = min([weights, *trials], key=loss)
    return weights * expected, loss(weights) / rows
