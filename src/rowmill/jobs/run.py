"""A file job from end to end: check the input, answer its rows, write them in order."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

from rowmill.backends.cpu import kernels
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.executors.executor import Executor
from rowmill.formats.output import check_output
from rowmill.formats.protocol import Source
from rowmill.jobs.files import check_side_files, open_journal
from rowmill.jobs.job import Job
from rowmill.jobs.journal import Journal
from rowmill.jobs.loaded import LoadedModel, borrow, job_options
from rowmill.jobs.opening import Input, names_of, open_job
from rowmill.jobs.preparing import engine_settings
from rowmill.jobs.progress import ProgressBar
from rowmill.jobs.report import Report, write_report
from rowmill.jobs.route import Route
from rowmill.jobs.summary import summary
from rowmill.jobs.survey import check_input
from rowmill.jobs.wording import count
from rowmill.options import Options
from rowmill.paths import target_of
from rowmill.planning.launch import check_pool_fits, open_pool

log = logging.getLogger(__name__)

_STANDARD_OUTPUT = "standard output"
_LONG_SECONDS = 30

PathLike = str | os.PathLike[str]


def run(input: Input = None, output: PathLike | None = None, **settings: Any) -> Report:
    """Run a model over every row of `input`, and write the results to `output` in order.

    `input` is a file, a folder, a glob, or a list of these. The keyword arguments are the flags of
    `rowmill run`, with underscores. `model` may also be an LLM, `schema` a dict or a Pydantic
    model, and `pick` a function that scores a sample. A row that fails becomes an error row,
    counted in the report's `failed_rows`. Whatever stops the job raises a RowmillError, and the
    same call then resumes it.
    """
    options, llm = job_options(settings)
    if not isinstance(output, str | os.PathLike | None):
        raise RefusedError(f"The output must be a file's path, not {type(output).__name__}.")
    return run_job(names_of(input) or None, output, options, llm)


def run_job(
    input: Input, output: PathLike | None, options: Options, llm: LoadedModel | None = None
) -> Report:
    target = target_of(output)
    if not options.show_prompt:
        check_output(target)  # before a folder is read, which may take long
    with open_job(input, options, target) as (job, source):
        if options.show_prompt:
            from rowmill.jobs.showing import show_prompt

            return show_prompt(job, source)
        check_output(target, source)
        check_side_files(options, target, [source.path, options.task, options.examples])
        if options.mock and target is not None and target.exists():
            log.warning("%s exists, and will be replaced by answers that are not real.", target)
        with open_journal(source, target, options.restart) as journal:
            return answer_job(job, source, journal, target, str(target or _STANDARD_OUTPUT), llm)


def answer_job(
    job: Job,
    source: Source,
    journal: Journal,
    target: Path | None,
    destination: str,
    llm: LoadedModel | None = None,
) -> Report:
    """With no `target`, the rows go to standard output, unless the job has a `write` of its own."""
    options, engine = job.options, engine_settings(job)
    if options.mock:
        log.warning("--mock answers by keywords. No model is loaded, so the results are not real.")
    with borrow(llm) if llm else open_pool(options, engine, labels=job.task.labels) as executor:
        survey = check_input(job, source)
        check_output(target, source, rows=survey.rows, fields=survey.names, added=job.added)
        if journal.rows < survey.rows and llm is None:
            check_pool_fits(options, engine, executor)
            _warn_if_slow(job, engine, executor, survey.rows, journal.rows)
        prints = destination == _STANDARD_OUTPUT and sys.stdout.isatty()
        with ProgressBar(survey.rows, journal.rows, bar=not prints) as progress:
            route = Route(
                job,
                executor,
                journal,
                lambda outcomes: progress.advance(len(outcomes), show=bool(executor.started)),
            )
            report, tally = route.run(target, survey.rows)
    log.info("%s", summary(report, tally, destination))
    write_report(options.report, report)
    return report


def _warn_if_slow(
    job: Job, engine: EngineSettings, executor: Executor, rows: int, done: int
) -> None:
    """With no kernels a job can take a hundred times as long, so it says how long that is."""
    options, on_cpu = job.options, all(worker.device == "cpu" for worker in executor.workers)
    if options.mock or options.url or options.ray or not on_cpu or kernels.available():
        return
    from rowmill.jobs.forecast import expected_seconds
    from rowmill.planning.wording import spell_seconds

    seconds = (expected_seconds(job, engine) or 0) * (rows - done) / rows
    if seconds > _LONG_SECONDS:
        log.warning(
            "Without the CPU kernels, %s will take about %s. Ctrl-C keeps the finished rows.",
            count(rows - done, "row"),
            spell_seconds(seconds),
        )
