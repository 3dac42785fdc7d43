"""`rowmill.apply`: a job whose input and output are in memory."""

import logging
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from rowmill.errors import RefusedError
from rowmill.folders import cache_folder
from rowmill.formats.output import check_names
from rowmill.jobs.files import check_side_files
from rowmill.jobs.frames import ListSource, source_of
from rowmill.jobs.identity import identity
from rowmill.jobs.job import Job
from rowmill.jobs.journal import Journal
from rowmill.jobs.loaded import LoadedModel, job_options
from rowmill.jobs.opening import open_job
from rowmill.jobs.run import answer_job
from rowmill.jobs.wording import count
from rowmill.models.digest import text_digest
from rowmill.options import group
from rowmill.tasks.task import Fields

log = logging.getLogger(__name__)

KEPT_DAYS = 30  # of an interrupted call's answers

Rows = TypeVar("Rows")


def apply(data: Rows, **settings: Any) -> Rows:
    """Run a model over every row of `data`, and return a copy with the answers added.

    `data` is a pandas, Polars or Arrow table, or a list of dicts. The keyword arguments are those
    of `rowmill.run`, and `model` may be an LLM. A row that fails says why in its `error`. After an
    interrupt or an error, the same call goes on from the rows that were finished.
    """
    source = source_of(data)
    if hasattr(type(examples := settings.get("examples")), "columns"):
        settings["examples"] = [row.fields for row in source_of(examples)]
    options, llm = job_options(settings)
    for name in options.given(*group("reading")):
        raise RefusedError(f"{name} says how to read a file, and apply reads none. Leave it out.")
    with open_job(source, options) as (job, _):
        if options.show_prompt:
            from rowmill.jobs.showing import show_prompt

            show_prompt(job, source)
            return data
        check_side_files(options, None, [options.task, options.examples])
        check_names(source, source.names.values(), job.added, spread=source.format == "frame")
        known = (options.label_field, *(verdict.field for verdict in job.task.verdicts))
        source.narrow(job.task.needs, known)
        answers = _answers(job, source, llm) if len(source) else []
        return cast(Rows, source.with_answers(answers, job.added))


def _answers(job: Job, source: ListSource, llm: LoadedModel | None) -> list[Fields]:
    answers: list[Fields] = []
    prefix, settled = job.options.output_prefix, job.identity()

    def keep(_writer: object, _index: int, _row: object, fields: Fields) -> None:
        answers.append({prefix + name: v for name, v in fields.items()} if prefix else fields)

    job = replace(job, identity=lambda: settled, write=keep)
    journal = Journal(_journal_path(job), restart=job.options.restart)
    try:
        with journal:
            report = answer_job(job, source, journal, None, "the result", llm)
    except BaseException:
        if journal.rows:
            log.warning("%s kept. Make the same call to go on.", count(journal.rows, "row"))
        raise
    if report.failed_rows:
        log.warning("%s failed: see %serror.", count(report.failed_rows), prefix)
    return answers


def _journal_path(job: Job) -> Path:
    """Named after all that decides the answers, so that only the same call finds it."""
    folder = cache_folder() / "apply"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise RefusedError(
            f"Cannot make {folder}, where finished rows wait: {error.strerror}. "
            "Name another folder in the variable ROWMILL_CACHE_DIR."
        ) from error
    for old in folder.glob("*.journal*"):
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > KEPT_DAYS * 86_400:
                old.unlink()
    return folder / f"{text_digest(ascii(identity(job)))}.journal"
