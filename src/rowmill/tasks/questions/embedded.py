"""A scored question on an embedding model, which can only have a head on the state's embedding."""

import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowmill.engine.request import Result
from rowmill.errors import RefusedError
from rowmill.tasks.questions.asking import ScoredAsker, StateEmbedder
from rowmill.tasks.questions.fit import Fit, Head
from rowmill.tasks.questions.learning import (
    HEAD_WEIGHT,
    LEAST_COMPARED,
    LEAST_WEIGHT,
    MOST_FITTED,
    Example,
    interleaved,
)
from rowmill.tasks.questions.measuring import Measure
from rowmill.tasks.questions.regression import Ridge, blend
from rowmill.tasks.questions.wording import EMBEDDED, Form
from rowmill.tasks.shots import Item
from rowmill.tasks.statistics import balanced_accuracy
from rowmill.tasks.task import Fields, ModelView, Task, Work


class StatesTask(Task):
    """On a language model it computes nothing, and gives neither states nor an error."""

    def __init__(self, form: Form) -> None:
        super().__init__(fields=("states", "error"))
        self._form = form

    def open(self, model: ModelView, date: datetime.date) -> None:
        self._embedder = StateEmbedder(model, self._form) if model.made_to_embed else None

    def encode(self, item: Item, row: int) -> Work:
        posed = self._embedder and self._embedder.pose(item)
        return Work(posed.requests if posed else (), posed)

    def finish(self, state: Any, results: Sequence[Result]) -> Fields:
        error = results[0].error if results else None
        return {"states": state.states(results) if results and not error else None, "error": error}


def fit_to_embeddings(asker: ScoredAsker, given: Sequence[Example], measure: Measure) -> Fit | None:
    """None if the model is a language model. Only a worker can tell, since it has the files."""
    wording, examples = asker.wording, interleaved(given)[:MOST_FITTED]
    task, count = StatesTask(wording.forms[EMBEDDED]), len(wording.labels)
    [first] = measure(task, [examples[0][0]])
    if first["states"] is None and first["error"] is None:
        return None
    trained = list(dict.fromkeys([*examples, *wording.label_examples(EMBEDDED)]))
    found = zip(trained, measure(task, [item for item, _ in trained]), strict=True)
    states = {example: fields["states"] for example, fields in found if fields["error"] is None}
    truths = [label for item, label in examples if (item, label) in states]
    if len(truths) < LEAST_COMPARED:
        raise RefusedError(
            f'An embedding model answers from examples alone, and "{asker.question.name}" has '
            f"{len(truths)} that it can use. Give at least {LEAST_COMPARED}, and better 30 or more."
        )
    ridge = Ridge(np.stack([*states.values()]), np.array([label for _, label in states]), count)
    held_out = ridge.held_out[: len(truths)]
    [weight], _ = blend(held_out[None], np.array(truths), np.array([HEAD_WEIGHT]))
    weights = ridge.weights * max(weight, LEAST_WEIGHT)
    return Fit(
        "head",
        head=Head.of(EMBEDDED, (), ridge.centre, ridge.spread, weights),
        examples=len(truths),
        accuracy=balanced_accuracy(truths, held_out.argmax(axis=1).tolist()),
    )
