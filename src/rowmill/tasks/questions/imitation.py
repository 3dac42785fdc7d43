"""Fits a cheap model's head to another model's answers to a scored question."""

from collections.abc import Sequence

import numpy as np

from rowmill.tasks.questions.asking import ScoredAsker
from rowmill.tasks.questions.embedded import StatesTask
from rowmill.tasks.questions.fit import Fit, Head
from rowmill.tasks.questions.fitting import fit_question
from rowmill.tasks.questions.measuring import Measure, Measurement, MeasuringTask
from rowmill.tasks.questions.regression import Array, centre_and_spread, features, log_softmax
from rowmill.tasks.questions.wording import BARE, EMBEDDED
from rowmill.tasks.shots import Item

EIGHTHS = (4, 6)  # the layers that are read of a language model
_RIDGES = (0.1, 0.3, 1.0, 3.0, 10.0)
_SCALES = np.geomspace(0.1, 100, 61)

Answered = tuple[Item, Sequence[float]]  # with each label's probability


def imitate(asker: ScoredAsker, answered: Sequence[Answered], measure: Measure) -> Fit:
    """A backend that gives no hidden states gets no head, and answers the question by itself."""
    items, form = [item for item, _ in answered], EMBEDDED
    found = measure(StatesTask(asker.wording.forms[form]), items)
    if all(fields["states"] is None for fields in found):  # it is a language model
        form, task = BARE, MeasuringTask(asker, thinking=False)
        [probe] = measure(task, [Measurement(form, ("a",) * len(items[0]), eighths=EIGHTHS)])
        trials = [Measurement(form, item, bias=None, eighths=EIGHTHS) for item in items]
        found = [] if probe["states"] is None else measure(task, trials)
    if not (read := [n for n, fields in enumerate(found) if fields["states"] is not None]):
        return fit_question(asker, (), (), measure, lengths=(False, True), thinking=False, room=0)
    states = np.stack([found[n]["states"] for n in read])
    arrays = fit_head(states, np.array([answered[n][1] for n in read]))
    return Fit("head", head=Head.of(form, EIGHTHS if form == BARE else (), *arrays))


def fit_head(states: Array, probs: Array) -> tuple[Array, Array, Array]:
    """A Head's centre, spread and weights, from [rows, parts, hidden] and [rows, labels].

    The rows are a random sample, so unlike examples they are not balanced. Leave-one-out scores
    choose the ridge, and then the scale at which their softmax is nearest to `probs`.
    """
    centre, spread = centre_and_spread(states)
    x = features(states.astype(float), centre, spread)
    targets = probs - 1 / probs.shape[1]
    values, vectors = np.linalg.eigh(x @ x.T)

    def solve(ridge: float) -> tuple[Array, Array]:
        """The dual weights, and each row's residual when it is left out."""
        shrunk = vectors / (values + ridge)
        dual = shrunk @ (vectors.T @ targets)
        return dual, dual / (shrunk * vectors).sum(axis=1, keepdims=True)

    dual, residuals = min(map(solve, _RIDGES), key=lambda solved: np.square(solved[1]).sum())
    scale = max(_SCALES, key=lambda s: (probs * log_softmax(s * (targets - residuals))).sum())
    return centre, spread, scale * dual.T @ x
