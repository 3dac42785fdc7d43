"""A row's way: from the source, through the task and the executor, to the journal and the sink."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rowmill.errors import PromptError
from rowmill.executors.answering import WINDOW_ITEMS, Outcomes
from rowmill.executors.executor import Assignment, Executor, backends_of
from rowmill.formats.output import open_writer
from rowmill.jobs.identity import check_same_job, warn_of_other_arithmetic
from rowmill.jobs.job import Job
from rowmill.jobs.journal import Journal
from rowmill.jobs.model_check import check_model
from rowmill.jobs.preparing import open_shortener, prepare
from rowmill.jobs.recorder import Recorder
from rowmill.jobs.report import Report, rate
from rowmill.jobs.reuse.answering import Entry, OutcomeStream
from rowmill.jobs.reuse.cache import AnswerCache, open_store
from rowmill.jobs.sink import Sink
from rowmill.jobs.tally import Tally
from rowmill.jobs.wording import count
from rowmill.models.hub import plain_name
from rowmill.tasks.questions.fit import Fit

if TYPE_CHECKING:
    from rowmill.jobs.proxy.stage import ProxyStage

log = logging.getLogger(__name__)

_WORKER_FIGURES = ("device", "rows", "load_seconds", "busy_seconds", "lost")


class Route:
    """`watch` is given the new outcomes several times a second, even when there are none."""

    def __init__(
        self, job: Job, executor: Executor, journal: Journal, watch: Callable[[Outcomes], None]
    ) -> None:
        self._job = job
        self._executor = executor
        self._journal = journal
        self._watch = watch
        self._assignment = Assignment(job.task, journal.date, as_json=True)
        self._resumed = journal.rows
        self._announced = False

    def run(self, target: Path | None, total: int) -> tuple[Report, Tally]:
        """Answer the rows that the journal lacks, and write all `total` of them."""
        job, journal, proxy = self._job, self._journal, self._proxy()
        check_model(job)
        with ExitStack() as stack:
            store = stack.enter_context(open_store(job.options))
            # This check comes last, since it is where --restart drops the finished rows.
            check_same_job(journal, job, self._executor)
            if self._resumed:
                log.info("Resuming: %s of %s are done.", f"{self._resumed:,}", count(total))
            cache = AnswerCache(store, job.options, self._executor, journal.date)
            began = time.perf_counter()
            fits = prepare(job, self._executor, journal, cache)
            shorten = stack.enter_context(open_shortener(job, journal.date))
            reuser = cache.reuser(self._assignment, job.repeats)
            for worker in self._executor.workers:
                worker.rows = 0  # a fit's or a check's items are not the job's rows
            writer = stack.enter_context(open_writer(target, job.source, job.added))
            sink, prepared = Sink(job, journal, writer), time.perf_counter()
            recorder = Recorder(job, journal, store, self._watch)
            unfinished = partial(self._unfinished, recorder, shorten)
            take = partial(self._take, recorder, sink, target is None)
            if proxy is not None:
                proxy.run(reuser, cache, unfinished, take, shorten)
            take(reuser.stream(unfinished()), "model")
            ended = time.perf_counter()
            self._executor.close()
            tally = sink.finish(total)
        for note in writer.notes:
            log.info("%s", note)
        recorder.same_label.finish()
        report = self._report(tally, recorder, fits, began, prepared, ended)
        report["reused_rows"] = reuser.reused + (proxy.reused if proxy else 0)
        report["partly_reused_rows"] = reuser.partly_reused
        report["proxy"] = proxy and proxy.figures(total)
        return report, tally

    def _proxy(self) -> "ProxyStage | None":
        if self._job.options.proxy is None:
            return None
        from rowmill.jobs.proxy.stage import ProxyStage

        return ProxyStage(self._job, self._journal)

    def _take(
        self, recorder: Recorder, sink: Sink, flushes: bool, stream: OutcomeStream, answerer: str
    ) -> None:
        """Record all of a stream's outcomes, and write the rows that are next in order."""
        with closing(stream):
            for outcomes in stream:
                if not self._announced and self._executor.started is not None:
                    self._announce()
                recorder.record(outcomes, answerer)
                if sink.write_some() and flushes:
                    sys.stdout.flush()
        recorder.commit()

    def _unfinished(self, recorder: Recorder, shorten: Callable[[Any], Any]) -> Iterator[Entry]:
        """A pass over the rows that the journal lacks. Bad ones go straight to it.

        The first row that it holds with no error is known to work, so it is the executor's canary.
        """
        job, journal, finished, has_canary = self._job, self._journal, set(), False
        for index, row in enumerate(job.rows()):
            if index % WINDOW_ITEMS == 0:
                finished = journal.finished(index, index + WINDOW_ITEMS)
            if index not in finished:
                try:
                    yield index, shorten(job.item(row))
                except PromptError as error:
                    fields = job.task.failure(f"Bad input ({job.place(row)}). {error}")
                    recorder.record([(index, self._assignment.outcome(fields))], None)
            elif not has_canary and (has_canary := not journal.answers(index, 1)[0]["error"]):
                self._executor.set_canary(index, shorten(job.item(row)), self._assignment)

    def _announce(self) -> None:
        self._announced, backend = True, backends_of(self._executor)
        log.info("Running on %s, with %s.", backend, count(len(self._executor.workers), "worker"))
        warn_of_other_arithmetic(self._journal.setdefault("backend", backend), backend)

    def _report(
        self,
        tally: Tally,
        recorder: Recorder,
        fits: Mapping[str, Fit],
        began: float,
        prepared: float,
        ended: float,
    ) -> Report:
        """Times and tokens are those of this run alone, not of those that it resumes."""
        options, started = self._job.options, self._executor.started
        seconds = 0.0 if started is None else ended - max(started, prepared)
        only = tally.counts[0] if len(tally.counts) == 1 else None
        return Report(
            rows=tally.rows,
            failed_rows=tally.failed,
            resumed_rows=self._resumed,
            load_seconds=0.0 if started is None else max(0.0, started - began),
            inference_seconds=seconds,
            rows_per_second=rate(tally.rows - self._resumed, seconds),
            prompt_tokens=recorder.prompt_tokens,
            computed_prompt_tokens=recorder.computed_prompt_tokens,
            output_tokens=recorder.output_tokens,
            output_tokens_per_second=rate(recorder.output_tokens, seconds),
            accuracy=only and only.accuracy,
            confusion=only and only.table(),
            doubtful_rows=tally.doubtful,
            fit_seconds=0.0 if started is None else max(0.0, prepared - max(started, began)),
            questions=_questions(tally, fits),
            model=None if options.mock else plain_name(options.model),
            backend=backends_of(self._executor) or self._journal.get("backend"),
            workers=[
                {name: getattr(worker, name) for name in _WORKER_FIGURES}
                for worker in self._executor.workers
            ],
        )


def _questions(tally: Tally, fits: Mapping[str, Fit]) -> dict[str, Any]:
    """For each choice among labels."""
    figures = {}
    for counts in tally.counts:
        fit = fits.get(counts.verdict.name, Fit())
        expected, *interval = fit.accuracy or (None,)
        figures[counts.verdict.name] = {
            "examples": fit.examples,
            "way": fit.way,
            "expected_accuracy": expected,
            "expected_interval": interval or None,
            "accuracy": counts.accuracy,
            "confusion": counts.table(),
        }
    return figures
