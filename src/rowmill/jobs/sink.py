"""Each input row meets its answer, in order, and is written."""

from base64 import b64decode

from rowmill.errors import RowmillError
from rowmill.formats.output import Writer
from rowmill.formats.values import Float32s
from rowmill.jobs.job import Job
from rowmill.jobs.journal import Journal
from rowmill.jobs.tally import Tally
from rowmill.tasks.task import CUT

PAGE_ROWS = 1024


class Sink:
    """Writes only what the journal has committed, so a resumed job takes the very same path."""

    def __init__(self, job: Job, journal: Journal, writer: Writer) -> None:
        self._job = job
        self._rows = job.rows()
        self._journal = journal
        self._writer = writer
        self._tally = Tally(
            job.task.verdicts, embeds=job.options.embed, documents=job.gets_passages
        )

    def write_some(self) -> bool:
        """A page at most, so that the workers are not kept waiting. Says whether it wrote any."""
        job, tally, before = self._job, self._tally, self._tally.rows
        prefix, verdicts = job.options.output_prefix, job.task.verdicts
        for fields, row in zip(self._journal.answers(before, PAGE_ROWS), self._rows, strict=False):
            tally.cut += fields.pop(CUT, False)
            if len(fields) < len(job.task.fields):  # from a release that had fewer
                fields = dict.fromkeys(job.task.fields) | fields
            for name in job.task.vectors:
                fields[name] = fields[name] and Float32s(b64decode(fields[name]))
            if job.write is not None:
                job.write(self._writer, tally.rows, row, fields)
            else:
                added = {prefix + name: v for name, v in fields.items()} if prefix else fields
                self._writer.write(row, added)
            truths = [job.known_answer(verdict, row) for verdict in verdicts]
            tally.add(job.place(row), fields, truths)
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
