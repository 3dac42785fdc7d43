"""What a job is, whichever command made it: rows, a task, and what to write for each row."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rowmill.errors import PromptError
from rowmill.executors.executor import Executor
from rowmill.formats.output import Writer
from rowmill.formats.protocol import Source
from rowmill.formats.row import Row
from rowmill.jobs.examples import Examples, text_key
from rowmill.jobs.items import item_of
from rowmill.jobs.journal import Journal
from rowmill.jobs.reuse.repeats import Repeats
from rowmill.options import Options
from rowmill.tasks.questions.fit import Fit
from rowmill.tasks.questions.task import QuestionsTask
from rowmill.tasks.task import Fields, Task
from rowmill.tasks.verdicts import Verdict

ANSWERED_BY = "answered_by"  # with a proxy: "model" or "proxy", and null for a bad row

Write = Callable[[Writer, int, Row, Fields], None]
Fitter = Callable[[Executor, Journal], Mapping[str, Fit]]


@dataclass(frozen=True)
class Job:
    task: Task
    options: Options  # with its defaults filled in
    rows: Callable[[], Iterator[Row]]  # a new pass
    source: Source | None  # whose layout the output takes over
    identity: Callable[[], Mapping[str, Any]]  # what else decides the answers, such as the input
    write: Write | None = None  # by default the row is written, with the task's fields added
    examples: Examples = field(default_factory=Examples)
    repeats: Repeats = field(default_factory=Repeats)  # the check of the input fills it
    fit: Fitter | None = None  # for a task that is fitted in a way of its own

    @property
    def unit(self) -> str:
        return self.source.unit if self.source else "question"

    @property
    def added(self) -> tuple[str, ...]:
        """The task's fields, as the output names them."""
        names = (*self.task.fields, *[ANSWERED_BY] * (self.options.proxy is not None))
        return () if self.write else tuple(self.options.output_prefix + name for name in names)

    @property
    def gets_passages(self) -> bool:
        """Whether a document that is too long is cut to passages, which needs a local tokenizer."""
        asks = isinstance(self.task, QuestionsTask) and not (self.options.mock or self.options.url)
        return asks and self.source is not None and self.source.documents

    def place(self, row: Row) -> str:
        return row.place or f"{self.unit} {row.line}"

    def item(self, row: Row) -> Any:
        """Raises PromptError for a bad row."""
        return item_of(self.task, row)

    def known_answer(self, verdict: Verdict, row: Row) -> str | None:
        """The true answer that the row holds. None if it has none, or is among the examples."""
        for name in self._answer_fields[verdict.field]:
            if (key := row.key(name)) is not None:
                is_example = self.examples.keys and self.is_example(row)
                return None if is_example else verdict.read(row.fields[key])
        return None

    def has_answer_field(self, row: Row) -> bool:
        return any(row.key(name) for names in self._answer_fields.values() for name in names)

    @cached_property
    def _answer_fields(self) -> dict[str, list[str]]:
        """For each verdict's field, where the input may have the answer, the likeliest first."""
        found, options = {}, self.options
        for verdict in self.task.verdicts:
            names = found[verdict.field] = [verdict.field] * (verdict.field != "predicted_label")
            if len(self.task.verdicts) == 1:
                names.insert(0 if "label_field" in options.named else 1, options.label_field)
        return found

    def is_example(self, row: Row) -> bool:
        try:
            return bool(self.examples.keys) and text_key(self.item(row)) in self.examples.keys
        except PromptError:
            return False
