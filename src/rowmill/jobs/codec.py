"""In a worker: from a row's texts to a request, and from its result to the row's fields."""

import datetime
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from rowmill.engine.protocol import Stepper
from rowmill.engine.request import Request, Result
from rowmill.executors.mock import MockEncoder, MockEngine
from rowmill.jobs.answers import Answer, counted
from rowmill.jobs.prompting import Prompting
from rowmill.jobs.queue import Payload

if TYPE_CHECKING:
    from rowmill.text.prompts import PromptEncoder


def open_encoder(engine: Stepper, date: datetime.date, thinking: bool | None) -> "PromptEncoder":
    """Shares the engine's tokenizer: a second one would cost a tenth of a start."""
    if isinstance(engine, MockEngine):
        return cast("PromptEncoder", MockEncoder())
    from rowmill.text.prompts import PromptEncoder

    tokenizer = getattr(engine, "tokenizer")  # noqa: B009 (no part of Stepper)
    return PromptEncoder(tokenizer, date=date, thinking=thinking, context=engine.context)


class Unpicked(NamedTuple):
    """In place of an Answer, where a function that only the parent has must pick the sample."""

    result: Result
    truncated: bool


class PromptCodec:
    """A RowCodec. A row is the text of each of the template's fields."""

    def __init__(self, prompting: Prompting, date: datetime.date, *, picks: bool = True) -> None:
        self._prompting = prompting
        self._date = date
        self._picks = picks
        self._truncated: set[int] = set()

    def open(self, engine: Stepper) -> None:
        answers, raw = self._prompting.answers, self._prompting.raw
        self._encoder = open_encoder(engine, self._date, False if answers.labels else None)
        self._labels = self._encoder.label_ids(answers.labels, raw=raw) if answers.scored else ()

    def requests(self, index: int, row: Payload, ids: Iterator[int]) -> Sequence[Request]:
        job = self._prompting
        encoded = self._encoder.encode_row(
            job.template,
            dict(zip(job.template.fields, row, strict=True)),
            raw=job.raw,
            system=job.system,
            max_tokens=job.max_input_tokens,
        )
        if encoded.truncated:
            self._truncated.add(index)
        return [Request(next(ids), encoded.ids, job.sampling, self._labels, row=index)]

    def answer(self, index: int, results: Sequence[Result]) -> Answer | Unpicked:
        truncated = index in self._truncated
        self._truncated.discard(index)
        if not self._picks:
            return Unpicked(results[0], truncated)
        return counted(self._prompting.answers.of(results[0], truncated), results)
