"""Asks the model what fitting needs to know, and from that the model's leaning."""

import datetime
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rowmill.engine.request import Result
from rowmill.errors import RefusedError
from rowmill.tasks.questions.asking import Posed, ScoredAsker
from rowmill.tasks.questions.wording import LISTED, LISTED_AFTER
from rowmill.tasks.shots import Item, Shot
from rowmill.tasks.task import Fields, ModelView, Task, Work

EMPTY_STATES = ("N/A", "", "...")
MOST_LABELS_PROBED = 24

Measure = Callable[[Task, Sequence[Any]], list[Fields]]  # each item's fields, in order


@dataclass(frozen=True)
class Measurement:
    """The arguments of `ScoredAsker.pose`."""

    form: str
    item: Item
    shots: tuple[Shot, ...] = ()
    bias: Sequence[float] | None = ()
    eighths: Sequence[int] = ()


class MeasuringTask(Task):
    """An item is a Measurement. `states` is None where the backend gives none."""

    def __init__(self, asker: ScoredAsker, thinking: bool) -> None:
        super().__init__(fields=("scores", "states", "error"))
        self._asker = asker
        self._thinking = thinking

    def open(self, model: ModelView, date: datetime.date) -> None:
        self._asker.open(model, date, self._thinking)

    def encode(self, item: Measurement, row: int) -> Work:
        posed = self._asker.pose(item.form, item.item, item.shots, item.bias, item.eighths)
        return Work(posed.requests, (item, posed))

    def finish(self, state: tuple[Measurement, Posed], results: Sequence[Result]) -> Fields:
        asked, posed = state
        for result in results:
            if result.error is not None:
                return self.failure(result.error)
        return {
            "scores": posed.scores(results) if asked.bias else list(results[-1].label_scores),
            "states": posed.states(results) if posed.layers else None,
            "error": None,
        }

    def size(self, item: Measurement) -> int:
        return sum(map(len, item.item))

    def sort_key(self, item: Measurement) -> Any:
        return item.form, item.shots, item.item


def forms_needed(names: Collection[str], lengths: Collection[bool]) -> list[str]:
    """`lengths` has whether each state is long."""
    listed = [LISTED_AFTER if long else LISTED for long in sorted(set(lengths))]
    return [form for name in names for form in (listed if name == LISTED else [name])]


def probes(asker: ScoredAsker, form: str, shots: tuple[Shot, ...] = ()) -> list[Measurement]:
    """States that favour no label: empty ones, and then one for each label alike."""
    if asker.cases:
        return [Measurement(form, item, shots) for item in asker.cases]
    wording = asker.wording
    own = wording.examples if len(wording.labels) <= MOST_LABELS_PROBED and not shots else ()
    filled = wording.forms[form].filled
    return [Measurement(form, filled(text), shots) for text in (*EMPTY_STATES, *own)]


def bias_from(asker: ScoredAsker, found: Sequence[Fields]) -> list[float]:
    """What undoes the leaning that the probes show. Each of their two kinds counts half."""
    first = len(asker.cases or EMPTY_STATES)
    empty, own = found[:first], found[first:]
    for fields in empty:
        if fields["error"] is not None:
            how = ""
            if LISTED in asker.wording.forms and not asker.cases:
                how = (
                    f", even to an empty row. Its prompt lists all {len(asker.wording.labels):,} "
                    "labels, which a --prompt of your own need not"
                )
            raise RefusedError(
                f'The question "{asker.question.name}" cannot be put{how}. {fields["error"]}'
            )
    kinds = [empty, own] if own and not any(fields["error"] for fields in own) else [empty]
    return [
        -fmean(fmean(fields["scores"][label] for fields in kind) for kind in kinds)
        for label in range(len(asker.wording.labels))
    ]
