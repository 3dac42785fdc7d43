"""The coordinator's side of a job: what it takes from a row, and what it writes for it."""

import datetime
import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Protocol

from rowmill.engine.request import Sampling
from rowmill.errors import PromptError
from rowmill.executors.protocol import RowCodec
from rowmill.formats.output import Writer
from rowmill.formats.row import Row, spellings
from rowmill.jobs.answers import Answer, counted
from rowmill.jobs.codec import PromptCodec, Unpicked
from rowmill.jobs.identity import function_name
from rowmill.jobs.options import Options
from rowmill.jobs.prompting import Prompting
from rowmill.jobs.queue import Payload
from rowmill.jobs.summary import printable
from rowmill.text.template import field_text


class Task(Protocol):
    needs: tuple[str, ...]  # fields that some row must have
    added: tuple[str, ...]  # as the output names them
    labels: tuple[str, ...]

    def settings(self) -> dict[str, Any]:
        """Those that decide the answers, by their flags' names, unless at their defaults."""

    def codec(self, date: datetime.date) -> RowCodec: ...

    def payload(self, row: Row) -> Payload:
        """Raises PromptError for a bad row."""

    def failure(self, message: str) -> dict[str, Any]:
        """An error row's fields, for the journal."""

    def settle(self, answer: Any) -> Answer:
        """From what the codec answered."""

    def write(self, writer: Writer, index: int, row: Row, fields: Mapping[str, Any]) -> None: ...


class PromptTask:
    """One prompt, filled in from each row."""

    def __init__(self, job: Prompting, options: Options) -> None:
        self._job = job
        self._prefix = options.output_prefix or ""
        self.needs = job.template.fields
        self.added = tuple(self._prefix + name for name in job.answers.fields)
        self.labels = job.answers.labels

    def settings(self) -> dict[str, Any]:
        job, answers = self._job, self._job.answers
        usual = asdict(Sampling(max_new_tokens=job.usual_new_tokens))
        sampling = {name: v for name, v in asdict(job.sampling).items() if v != usual[name]}
        pick = answers.pick if isinstance(answers.pick, str) else function_name(answers.pick)
        settings = {
            "prompt": None if job.built_in else job.template.text,
            "text_field": job.built_in and self.needs[0],
            "system": job.system,
            "raw": job.raw,
            "labels": answers.labels,
            "label_mode": answers.labels and not answers.scored and "generate",
            "max_input_tokens": job.max_input_tokens,
            "pick": pick != "first" and pick,
            "output_prefix": self._prefix,
        }
        return {name: value for name, value in settings.items() if value} | sampling

    def codec(self, date: datetime.date) -> RowCodec:
        job = self._job
        if isinstance(job.answers.pick, str):
            return PromptCodec(job, date)
        # A lambda, or a function of the user's script, cannot be sent to a worker.
        return PromptCodec(
            replace(job, answers=replace(job.answers, pick="first")), date, picks=False
        )

    def payload(self, row: Row) -> Payload:
        if row.problem is not None:
            raise PromptError(row.problem)
        return tuple([_text(row, name) for name in self.needs])

    def failure(self, message: str) -> dict[str, Any]:
        return self._job.answers.failure(message)

    def settle(self, answer: Answer | Unpicked) -> Answer:
        if isinstance(answer, Answer):
            return answer
        return counted(self._job.answers.of(answer.result, answer.truncated), [answer.result])

    def write(self, writer: Writer, index: int, row: Row, fields: Mapping[str, Any]) -> None:
        if self._prefix:
            fields = {self._prefix + name: value for name, value in fields.items()}
        writer.write(row, fields)


def _text(row: Row, name: str) -> str:
    key = row.key(name)
    if key is None:
        if several := spellings(name, row.fields):
            listed = " and ".join(f'"{printable(other)}"' for other in several[:5])
            raise PromptError(f'Its fields {listed} could each be "{name}". Name one exactly.')
        raise PromptError(f'It has no field "{name}".')
    value = row.fields[key]
    text = "" if isinstance(value, float) and math.isnan(value) else field_text(value)
    if not text or text.isspace():
        raise PromptError(f'Its field "{key}" is empty.')
    return text
