"""Each input row meets its answer, in order, and is written."""

from base64 import b64decode

from rowmill.errors import RowmillError
from rowmill.formats.output import Writer
from rowmill.formats.row import Row
from rowmill.formats.values import Float32s
from rowmill.jobs.job import Job
from rowmill.jobs.journal import Journal
from rowmill.jobs.tally import Tally
from rowmill.tasks.task import CUT, Fields

PAGE_ROWS = 1024
# What the journal's JSON may hold that an output spells in another way, or leaves out.
_RESPELLED = ("\\u", "NaN", "Infinity", f'"{CUT}"')


class Sink:
    """Writes only what the journal has committed, so a resumed job takes the very same path."""

    def __init__(self, job: Job, journal: Journal, writer: Writer) -> None:
        self._job = job
        self._rows = job.rows()
        self._journal = journal
        self._writer = writer
        self._without_answers: set[str] = set()  # the fields of a row that had no known answer
        self._tally = Tally(
            job.task.verdicts, embeds=job.options.embed, documents=job.gets_passages
        )

    def write_some(self) -> bool:
        """A page at most, so that the workers are not kept waiting. Says whether it wrote any."""
        job, tally = self._job, self._tally
        answers, texts = self._journal.page(tally.rows, PAGE_ROWS)
        copy = self._writer.write_json if self._are_as_written(answers, texts) else None
        if copy is None:
            answers = [self._restored(fields) for fields in answers]
        count, places, known = 0, {}, {}
        for fields, text, row in zip(answers, texts, self._rows, strict=False):
            if copy is not None:
                copy(row, text)
            else:
                self._write(tally.rows + count, row, fields)
            if fields["error"]:
                places[count] = job.place(row)
            if row.fields.keys() != self._without_answers:
                known[count] = self._known_answers(row)
            count += 1
        tally.add(answers[:count], known, places)
        return count > 0

    def _write(self, index: int, row: Row, fields: Fields) -> None:
        if self._job.write is not None:
            self._job.write(self._writer, index, row, fields)
        elif prefix := self._job.options.output_prefix:
            self._writer.write(row, {prefix + name: value for name, value in fields.items()})
        else:
            self._writer.write(row, fields)

    def _known_answers(self, row: Row) -> list[str | None]:
        job = self._job
        if not job.has_answer_field(row):
            self._without_answers = set(row.fields)
        return [job.known_answer(verdict, row) for verdict in job.task.verdicts]

    def _are_as_written(self, answers: list[Fields], texts: list[str]) -> bool:
        """Whether the journal's JSON is just what encoding these rows' new fields would give."""
        job = self._job
        if job.write or job.options.output_prefix or job.task.vectors:
            return False
        whole, start = "".join(texts), f'{{"{job.task.fields[0]}": '  # release 0.1.0 has no space
        return (
            set(map(len, answers)) == {len(job.added)}
            and all(text.startswith(start) for text in texts)
            and not any(mark in whole for mark in _RESPELLED)
        )

    def _restored(self, fields: Fields) -> Fields:
        task = self._job.task
        self._tally.cut += fields.pop(CUT, False)
        if len(fields) < len(task.fields):  # from a release that had fewer
            fields = dict.fromkeys(task.fields) | fields
        for name in task.vectors:
            fields[name] = fields[name] and Float32s(b64decode(fields[name]))
        return fields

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
