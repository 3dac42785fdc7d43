"""Each input row meets its answer, in order, and is written."""

from collections.abc import Iterable

from rowmill.errors import RowmillError
from rowmill.formats.output import Writer
from rowmill.formats.row import Row
from rowmill.jobs.journal import Journal
from rowmill.jobs.tally import Tally
from rowmill.jobs.tasks import Task

PAGE_ROWS = 1024


class Delivery:
    """Writes only what the journal has committed, so a resumed job takes the very same path."""

    def __init__(
        self, rows: Iterable[Row], task: Task, journal: Journal, writer: Writer, label_field: str
    ) -> None:
        self._rows = iter(rows)
        self._task = task
        self._journal = journal
        self._writer = writer
        self._label_field = label_field
        self._tally = Tally(task.labels)

    def write_some(self) -> bool:
        """A page at most, so that the workers are not kept waiting. Says whether it wrote any."""
        task, tally = self._task, self._tally
        before = tally.rows
        for fields, row in zip(self._journal.answers(before, PAGE_ROWS), self._rows, strict=False):
            task.write(self._writer, tally.rows, row, fields)
            key = row.key(self._label_field) if task.labels else None
            tally.add(row.line, fields, None if key is None else row.fields[key])
        return tally.rows > before

    def finish(self, total: int) -> Tally:
        while self.write_some():
            pass
        # Reading to the end also lets the source notice that the file has changed.
        if next(self._rows, None) is not None or self._tally.rows != total:
            raise RowmillError(
                f"The answers stop after row {self._tally.rows:,} of {total:,}, so no output was "
                "written. Run the same command again."
            )
        return self._tally
