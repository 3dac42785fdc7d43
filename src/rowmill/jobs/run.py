"""A file job from end to end: check the input, answer its rows, write them in order."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from rowmill.errors import RefusedError
from rowmill.formats.output import check_output, open_writer
from rowmill.formats.source import Source, open_source
from rowmill.jobs.crew import check_crew_fits, open_crew
from rowmill.jobs.delivery import Delivery
from rowmill.jobs.identity import check_same_job, model_settings
from rowmill.jobs.intake import check_input, rows_of
from rowmill.jobs.journal import Journal, journal_path
from rowmill.jobs.options import READING, SAMPLE_ROWS, Options, PathLike
from rowmill.jobs.prompting import prompting, remarks
from rowmill.jobs.report import Report, check_report_path, rate, write_report
from rowmill.jobs.sample import write_sample
from rowmill.jobs.summary import count, summary
from rowmill.jobs.tally import Tally
from rowmill.jobs.tasks import PromptTask, Task
from rowmill.jobs.work import Figures, Work

log = logging.getLogger(__name__)

LABEL_FIELD = "label"


def run(input: PathLike | None = None, output: PathLike | None = None, **settings: Any) -> Report:
    """Run a model over every row of `input`, and write the results to `output` in order.

    The keyword arguments are the flags of `rowmill run`, with underscores. `schema` may also be a
    dict or a Pydantic model, and `pick` a function that scores a sample. A row that fails becomes
    an error row, counted in the report's `failed_rows`. Whatever stops the job raises a
    RowmillError, and the same call then resumes it.
    """
    options = Options.from_keywords(settings)
    for name, path in (("input", input), ("output", output)):
        if not isinstance(path, str | os.PathLike | None):
            raise RefusedError(f"The {name} must be a file's path, not {type(path).__name__}.")
    target = None if output is None or os.fspath(output) == "-" else Path(output).expanduser()
    with open_input(input, options) as (source, task):
        check_output(target, source)
        _check_side_files(options, source, target)
        with _open_journal(source, target, options.restart) as journal:
            return _complete(options, source, task, journal, target)


@contextmanager
def open_input(input: PathLike | None, options: Options) -> Iterator[tuple[Source, Task]]:
    job = prompting(options)
    if input is not None and options.sample is not None:
        raise RefusedError("Give an input or --sample, not both. For its first rows, use --limit.")
    if input is None and options.sample is None and not options.mock:
        raise RefusedError("There is no input. Name a file, or try generated reviews: --sample")
    with ExitStack() as stack:
        if input is None:
            input = Path(stack.enter_context(tempfile.TemporaryDirectory()), "sample.jsonl")
            write_sample(input, rows := options.sample or SAMPLE_ROWS)
            log.info("The input is %s.", count(rows, "generated review"))
        reading = options.given(*READING)
        source = stack.enter_context(open_source(input, job.template.fields, **reading))
        if source.openai_batch and job.built_in and options.text_field is None:
            from rowmill.jobs.batch import BatchTask

            log.info("%s is an OpenAI Batch file. --model answers every line.", source.name)
            yield source, BatchTask(options, source.name)
            return
        for remark in remarks(options, job):
            log.warning("%s", remark)
        yield source, PromptTask(job, options)


def _check_side_files(options: Options, source: Source, target: Path | None) -> None:
    """The job writes and removes files of its own, and none of them may be the user's."""

    def is_input(path: Path) -> bool:
        return os.path.exists(path) and source.is_at(path)  # noqa: PTH110 (Path's can raise)

    if target is not None and is_input(journal_path(target)):
        raise RefusedError(f"{source.name} has the name of the output's journal. Rename it.")
    if options.report is not None:
        report = Path(options.report).expanduser()
        check_report_path(report)
        others = [target, target and journal_path(target), options.prompt_file, options.schema]
        taken = [os.path.realpath(path) for path in others if isinstance(path, str | os.PathLike)]
        if is_input(report) or os.path.realpath(report) in taken:
            raise RefusedError(f"--report {report} would replace a file of this job. Rename it.")


@contextmanager
def _open_journal(source: Source, target: Path | None, restart: bool) -> Iterator[Journal]:
    if target is None:  # rows on standard output cannot be taken back, so nothing resumes
        with (
            tempfile.TemporaryDirectory() as folder,
            Journal(Path(folder, "journal"), durable=False) as journal,
        ):
            yield journal
        return
    journal = Journal(journal_path(target), restart=restart, vouch=source.check_unchanged)
    try:
        with journal:
            yield journal
    except BaseException as error:
        if journal.rows and not isinstance(error, RefusedError):
            kept = count(journal.rows, "finished row")
            log.warning("%s has %s. Run the same command to resume.", journal.path, kept)
        raise


def _complete(
    options: Options, source: Source, task: Task, journal: Journal, target: Path | None
) -> Report:
    resumed = journal.rows
    if options.mock:
        log.warning("--mock answers by keywords. No model is loaded, so the results are not real.")
    with open_crew(options, task.codec(journal.date), task.labels) as pool:
        survey = check_input(source, task, options)
        check_output(target, source, rows=survey.rows, fields=survey.names, added=task.added)
        if resumed < survey.rows:
            check_crew_fits(pool, options)
        check_same_job(journal, _identity(options, source, task))
        if resumed:
            log.info("Resuming: %s of %s are done.", f"{resumed:,}", count(survey.rows))
        with open_writer(target, source, task.added) as writer:
            label_field = options.label_field or LABEL_FIELD
            delivery = Delivery(rows_of(source, options.limit), task, journal, writer, label_field)
            figures = Work(task, journal, unit=source.unit, total=survey.rows).run(
                rows_of(source, options.limit),
                pool,
                timeout=options.timeout,
                bar=target is not None or not sys.stdout.isatty(),
                each_turn=partial(_write_some, delivery, flush=target is None),
            )
            pool.close()
            tally = delivery.finish(survey.rows)
    for note in writer.notes:
        log.info("%s", note)
    report = _report(options, figures, tally, resumed)
    log.info("%s", summary(report, tally, str(target or "standard output"), source.unit))
    if options.report is not None:
        write_report(Path(options.report).expanduser(), report)
    return report


def _write_some(delivery: Delivery, *, flush: bool) -> None:
    if delivery.write_some() and flush:
        sys.stdout.flush()


def _identity(options: Options, source: Source, task: Task) -> dict[str, Any]:
    reading = {name: value for name, value in source.reading.items() if value is not None}
    settings = model_settings(options) | task.settings() | options.given("limit")
    return {"input": source.digest(), **reading, **settings}


def _report(options: Options, figures: Figures, tally: Tally, resumed: int) -> Report:
    seconds = figures.inference_seconds
    return Report(
        rows=tally.rows,
        failed_rows=tally.failed,
        resumed_rows=resumed,
        load_seconds=figures.load_seconds,
        inference_seconds=seconds,
        rows_per_second=rate(tally.rows - resumed, seconds),
        prompt_tokens=figures.prompt_tokens,
        computed_prompt_tokens=figures.computed_prompt_tokens,
        output_tokens=figures.output_tokens,
        output_tokens_per_second=rate(figures.output_tokens, seconds),
        accuracy=tally.accuracy,
        confusion=tally.table() or None,
        model=None if options.mock else os.fspath(options.model),
        backend=figures.backend,
        workers=[asdict(worker) for worker in figures.workers],
    )
