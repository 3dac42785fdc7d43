"""Fixes each question's fit before the first row, from the task and the examples alone."""

import logging
import random
from collections.abc import Collection, Sequence
from dataclasses import replace

from rowmill.tasks.questions.asking import Asker, ScoredAsker
from rowmill.tasks.questions.fit import Fit
from rowmill.tasks.questions.measuring import (
    Measure,
    MeasuringTask,
    bias_from,
    forms_needed,
    probes,
)
from rowmill.tasks.questions.wording import EMBEDDED, TURNS
from rowmill.tasks.shots import Shot, those_that_fit

log = logging.getLogger(__name__)

MOST_WRITTEN_SHOTS = 8

_WAYS = {
    EMBEDDED: "A head is fitted to their embeddings",
    "none": "They do not beat the model's own answers, so they only calibrate those",
    "prompt": "They work best in the prompt",
    "head": "They work best through a head on the model's hidden states",
    "both": "They work best both in the prompt and through a head on the model's hidden states",
}


def fit_written(examples: Sequence[Shot], room: int) -> Fit:
    """Written answers cannot be compared, so the first few that fit in `room` bytes are shown."""
    shots = tuple(_shown(examples, room)[:MOST_WRITTEN_SHOTS])
    return Fit("prompt", shots=shots, examples=len(shots)) if shots else Fit()


def _shown(examples: Sequence[Shot], room: int) -> list[Shot]:
    shots = those_that_fit(examples, room)
    if examples and not shots:
        log.warning("Every example is too long to be shown in the prompt, so none is used.")
    return shots


def fit_question(
    asker: Asker,
    examples: Sequence[Shot],
    labels: Sequence[str],
    measure: Measure,
    lengths: Collection[bool],
    thinking: bool,
    room: int,
) -> Fit:
    """`labels` are as the examples spell them. `lengths` has `is_long` of each state to come."""
    if not isinstance(asker, ScoredAsker):
        return fit_written(examples, room)
    if TURNS in asker.wording.usual:
        return _fit_at_endpoint(asker, examples, labels, room)
    task = MeasuringTask(asker, thinking)
    if examples:
        from rowmill.tasks.questions.embedded import fit_to_embeddings
        from rowmill.tasks.questions.learning import Learner

        index = {label: number for number, label in enumerate(labels)}
        numbered = [(item, index[answer]) for item, answer in examples]
        fit = fit_to_embeddings(asker, numbered, measure)
        return fit or Learner(asker, task, measure, room).learn(numbered, lengths)
    forms = forms_needed(asker.usual_fit.weights, lengths)
    found = {form: measure(task, probes(asker, form)) for form in forms}
    return replace(asker.usual_fit, biases={form: bias_from(asker, found[form]) for form in forms})


def _fit_at_endpoint(
    asker: ScoredAsker, examples: Sequence[Shot], labels: Sequence[str], room: int
) -> Fit:
    """Nothing is measured: an endpoint gives no hidden states, and few of the labels' scores."""
    from rowmill.tasks.questions.learning import MOST_SHOTS, interleaved

    numbered = interleaved([(item, labels.index(answer)) for item, answer in examples])
    spoken = [(item, asker.wording.labels[label]) for item, label in numbered]
    shots = _shown(spoken, room)[:MOST_SHOTS]
    random.Random(0).shuffle(shots)  # or the model would learn that the labels take turns
    way = "prompt" if shots else "none"
    return replace(asker.usual_fit, way=way, shots=tuple(shots), examples=len(shots))


def describe(name: str, fit: Fit, scored: bool) -> str:
    """What a person should know of a fit to examples."""
    opening = f"{name}: {fit.examples:,} example{'s' * (fit.examples != 1)}."
    if not scored or TURNS in fit.weights:
        return f"{opening} They are shown in the prompt."
    if fit.accuracy is None:
        return f"{opening} That is too few to test on, so they are not used. Give 30 or more."
    accuracy, low, high = fit.accuracy
    way = EMBEDDED if fit.head and fit.head.form == EMBEDDED else fit.way
    return (
        f"{opening} {_WAYS[way]}. Expect a balanced accuracy of about {accuracy:.0%} "
        f"(95% interval: {low:.0%} to {high:.0%})."
    )
