"""`rowmill eval`: an ordinary job for each model, on the rows whose answers are known."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rowmill.errors import RefusedError
from rowmill.formats.row import Row
from rowmill.jobs.files import open_journal
from rowmill.jobs.job import Job
from rowmill.jobs.metrics import Judged, metrics
from rowmill.jobs.opening import open_job
from rowmill.jobs.preparing import engine_settings
from rowmill.jobs.progress import ProgressBar
from rowmill.jobs.route import Route
from rowmill.jobs.summary import savings
from rowmill.jobs.survey import check_input
from rowmill.jobs.wording import count, printable
from rowmill.options import Options
from rowmill.planning.launch import check_pool_fits, open_pool
from rowmill.tasks.questions.asking import ScoredAsker
from rowmill.tasks.questions.task import QuestionsTask
from rowmill.tasks.task import Fields

log = logging.getLogger(__name__)

_FROM_REPORT = ("model", "backend", "rows", "failed_rows", "rows_per_second", "fit_seconds")
_SAVINGS = ("reused_rows", "proxy")


def evaluate(input: Sequence[str] | None, each_model: Sequence[Options]) -> dict[str, Any]:
    """The options differ only in their model."""
    with open_job(input, each_model[0]) as (job, source):
        if not job.task.verdicts:
            raise RefusedError(
                "eval measures choices among labels. Add --labels, or give the task a choice, "
                "yes_no or score question."
            )
        if isinstance(task := job.task, QuestionsTask):
            for asker in task.askers:
                if not isinstance(asker, ScoredAsker):
                    log.info("%s is written, not chosen, so it is left out.", asker.question.name)
            task.askers = [asker for asker in task.askers if isinstance(asker, ScoredAsker)]
        total = check_input(job, source).rows
        tests = _count_tests(job, source.name)
        among = sum(map(job.is_example, job.rows()))
        if among:
            log.info("%s of %s are among the examples, and so no test.", f"{among:,}", count(total))
        models = [_run(job, options.model, tests) for options in each_model]
    return {"input": source.name, "rows": tests, "rows_among_examples": among, "models": models}


def _tests(job: Job) -> Iterator[Row]:
    for row in job.rows():
        if any(job.known_answer(verdict, row) in verdict.labels for verdict in job.task.verdicts):
            yield row


def _count_tests(job: Job, name: str) -> int:
    verdicts = job.task.verdicts
    answers = ((v, job.known_answer(v, row)) for row in job.rows() for v in verdicts)
    strangers = dict.fromkeys(a for v, a in answers if a is not None and a not in v.labels)
    listed = ", ".join(map(printable, list(strangers)[:5]))
    if strangers:
        log.warning("Answers that are none of the labels are left out, such as %s.", listed)
    if not (tests := sum(1 for _ in _tests(job))):
        columns = " or ".join(verdict.name for verdict in verdicts)
        raise RefusedError(
            f"{name} has no row to test on: one that is not among the examples, and has one of the "
            f"labels in a column named {columns}, or in the one that --label-field names."
        )
    return tests


def _run(given: Job, model: str, tests: int) -> dict[str, Any]:
    verdicts = given.task.verdicts
    judged: list[list[Judged]] = [[] for _ in verdicts]

    def collect(_: object, index: int, row: Row, fields: Fields) -> None:
        text = " ".join(str(row.fields.get(row.key(name) or "", "")) for name in given.task.needs)
        for verdict, found in zip(verdicts, judged, strict=True):
            if (truth := given.known_answer(verdict, row)) in verdict.labels:
                predicted, probs = verdict.predicted(fields), fields.get(verdict.probs or "")
                sure, place = probs and probs[predicted], given.place(row)
                found.append(Judged(row.line, text[:200], truth, predicted, sure, place))

    options = replace(given.options, model=model)
    job = replace(given, options=options, rows=lambda: _tests(given), write=collect)
    settings = engine_settings(job)
    with (
        open_journal(None, None, restart=False) as journal,
        open_pool(options, settings, labels=job.task.labels) as executor,
        ProgressBar(tests) as progress,
    ):
        check_pool_fits(options, settings, executor)
        route = Route(job, executor, journal, lambda found: progress.advance(len(found)))
        report, _ = route.run(None, tests)
    for line in savings(report):
        log.info("%s", line)
    questions = {
        verdict.name: report.questions[verdict.name] | metrics(verdict, found)
        for verdict, found in zip(verdicts, judged, strict=True)
        if found
    }
    return {name: report[name] for name in (*_FROM_REPORT, *_SAVINGS)} | {"questions": questions}
