"""The end of a job: each input row meets its answer, in order, and is written."""

from collections.abc import Iterable

from rowmill.errors import RowmillError
from rowmill.formats.output import Writer
from rowmill.formats.row import Row
from rowmill.jobs.journal import Journal
from rowmill.jobs.tally import Tally
from rowmill.jobs.tasks import Task


class Delivery:
    def __init__(self, rows: Iterable[Row], task: Task, journal: Journal, label_field: str) -> None:
        self._rows = iter(rows)
        self._task = task
        self._journal = journal
        self._label_field = label_field
        self.tally = Tally(task.labels)

    def catch_up(self, writer: Writer) -> None:
        """Write every row up to the first that has no answer yet."""
        task, tally = self._task, self.tally
        for fields, row in zip(self._journal.answers(tally.rows), self._rows, strict=False):
            task.write(writer, tally.rows, row, fields)
            key = row.key(self._label_field) if task.labels else None
            tally.add(row.line, fields, None if key is None else row.fields[key])

    def finish(self, writer: Writer, total: int) -> Tally:
        self.catch_up(writer)
        # Reading to the end also lets the source notice that the file has changed.
        if self.tally.rows != total or next(self._rows, None) is not None:
            raise RowmillError(
                f"The answers stop after row {self.tally.rows:,} of {total:,}, so no output was "
                "written. Run the same command again."
            )
        return self.tally
