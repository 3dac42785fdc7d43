"""A file job from end to end: check the input, answer its rows, write them in order."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from rowmill.errors import RefusedError
from rowmill.formats.output import check_output
from rowmill.formats.source import Source, open_source
from rowmill.jobs.choosing import choose_task, warn_of_idle_options
from rowmill.jobs.files import check_side_files, open_journal, target_of
from rowmill.jobs.job import Job
from rowmill.jobs.progress import ProgressBar
from rowmill.jobs.report import Report, write_report
from rowmill.jobs.route import Route
from rowmill.jobs.sample import write_sample
from rowmill.jobs.summary import count, summary
from rowmill.jobs.survey import check_input
from rowmill.options import SAMPLE_ROWS, Options, group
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
    target, engine = target_of(output), options.engine_settings()
    with ExitStack() as stack:
        job, source = stack.enter_context(open_job(input, options))
        check_output(target, source)
        check_side_files(options, target, [source.path])
        journal = stack.enter_context(open_journal(source, target, options.restart))
        if options.mock:
            log.warning(
                "--mock answers by keywords. No model is loaded, so the results are not real."
            )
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
        log.info("%s", summary(report, tally, str(target or "standard output"), job.unit))
        write_report(options.report, report)
    return report


@contextmanager
def open_job(input: PathLike | None, given: Options) -> Iterator[tuple[Job, Source]]:
    task, options = choose_task(given)
    if input is not None and options.sample is not None:
        raise RefusedError("Give an input or --sample, not both. For its first rows, use --limit.")
    if input is None and options.sample is None and not options.mock:
        raise RefusedError("There is no input. Name a file, or try generated reviews: --sample")
    with ExitStack() as stack:
        if input is None:
            input = Path(stack.enter_context(tempfile.TemporaryDirectory()), "sample.jsonl")
            write_sample(input, count_ := options.sample or SAMPLE_ROWS)
            log.info("The input is %s.", count(count_, "generated review"))
        reading = options.given(*group("reading"))
        source = stack.enter_context(open_source(input, task.needs, **reading))
        rows, identity = partial(islice, source, options.limit), partial(_identity, source)
        if source.openai_batch and not given.given("prompt", "prompt_file", "text_field"):
            from rowmill.openai.batch import BatchTask, LineWriter

            log.info("%s is an OpenAI Batch file. --model answers every line.", source.name)
            batch = BatchTask(given, source.name)
            yield Job(batch, given, rows, source, identity, LineWriter()), source
        else:
            warn_of_idle_options(options, task)
            yield Job(task, options, rows, source, identity), source


def _identity(source: Source) -> dict[str, Any]:
    reading = {name: value for name, value in source.reading.items() if value is not None}
    return {"input": source.digest(), **reading}
