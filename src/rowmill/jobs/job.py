"""What a job is, whichever command made it: rows, a task, and what to write for each row."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rowmill.errors import PromptError
from rowmill.formats.output import Writer
from rowmill.formats.row import Row, spellings
from rowmill.formats.source import Source
from rowmill.jobs.summary import printable
from rowmill.options import Options
from rowmill.tasks.task import Fields, Task

Write = Callable[[Writer, int, Row, Fields], None]


@dataclass(frozen=True)
class Job:
    task: Task
    options: Options  # with its defaults filled in
    rows: Callable[[], Iterator[Row]]  # a new pass
    source: Source | None  # whose layout the output takes over
    identity: Callable[[], Mapping[str, Any]]  # what else decides the answers, such as the input
    write: Write | None = None  # by default the row is written, with the task's fields added

    @property
    def unit(self) -> str:
        return self.source.unit if self.source else "question"

    @property
    def added(self) -> tuple[str, ...]:
        """The task's fields, as the output names them."""
        prefix = self.options.output_prefix
        return () if self.write else tuple(prefix + name for name in self.task.fields)

    def item(self, row: Row) -> Any:
        """Raises PromptError for a bad row."""
        if row.problem is not None:
            raise PromptError(row.problem)
        return self.task.item(row.fields, [_key(row, name) for name in self.task.needs])


def _key(row: Row, name: str) -> str:
    if (key := row.key(name)) is not None:
        return key
    if several := spellings(name, row.fields):
        listed = " and ".join(f'"{printable(other)}"' for other in several[:5])
        raise PromptError(f'Its fields {listed} could each be "{name}". Name one exactly.')
    raise PromptError(f'It has no field "{name}".')
