"""A file job from end to end: check the input, answer its rows, write them in order."""

import logging
import os
import sys
from contextlib import ExitStack
from typing import Any

from rowmill.errors import RefusedError
from rowmill.formats.output import check_output
from rowmill.jobs.files import check_side_files, open_journal, target_of
from rowmill.jobs.opening import open_job
from rowmill.jobs.preparing import engine_settings
from rowmill.jobs.progress import ProgressBar
from rowmill.jobs.report import Report, write_report
from rowmill.jobs.route import Route
from rowmill.jobs.summary import summary
from rowmill.jobs.survey import check_input
from rowmill.options import Options
from rowmill.planning.launch import check_pool_fits, open_pool

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def run(input: PathLike | None = None, output: PathLike | None = None, **settings: Any) -> Report:
    """Run a model over every row of `input`, and write the results to `output` in order.

    The keyword arguments are the flags of `rowmill run`, with underscores. `schema` may also be a
    dict or a Pydantic model, and `pick` a function that scores a sample. A row that fails becomes
    an error row, counted in the report's `failed_rows`. Whatever stops the job raises a
    RowmillError, and the same call then resumes it.
    """
    options = Options.of(settings)
    for name, path in (("input", input), ("output", output)):
        if not isinstance(path, str | os.PathLike | None):
            raise RefusedError(f"The {name} must be a file's path, not {type(path).__name__}.")
    return run_job(input, output, options)


def run_job(input: PathLike | None, output: PathLike | None, options: Options) -> Report:
    target = target_of(output)
    with ExitStack() as stack:
        job, source = stack.enter_context(open_job(input, options))
        if options.show_prompt:
            from rowmill.jobs.showing import show_prompt

            return show_prompt(job, source)
        check_output(target, source)
        check_side_files(options, target, [source.path, options.task, options.examples])
        journal = stack.enter_context(open_journal(source, target, options.restart))
        if options.mock:
            log.warning(
                "--mock answers by keywords. No model is loaded, so the results are not real."
            )
        engine = engine_settings(job)
        executor = stack.enter_context(open_pool(options, engine, labels=job.task.labels))
        survey = check_input(job, source)
        check_output(target, source, rows=survey.rows, fields=survey.names, added=job.added)
        if journal.rows < survey.rows:
            check_pool_fits(options, engine, executor)
        bar = target is not None or not sys.stdout.isatty()
        with ProgressBar(survey.rows, journal.rows, bar=bar) as progress:
            route = Route(
                job,
                executor,
                journal,
                lambda outcomes: progress.advance(len(outcomes), show=bool(executor.started)),
            )
            report, tally = route.run(target, survey.rows)
        log.info("%s", summary(report, tally, str(target or "standard output")))
        write_report(options.report, report)
    return report
