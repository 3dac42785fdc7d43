"""The middle of a job: every row that the journal lacks goes through the workers and into it."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from rowmill.errors import PromptError
from rowmill.executors.pool import Pool
from rowmill.formats.row import Row
from rowmill.jobs.answers import to_json
from rowmill.jobs.dispatch import Dispatcher, Killer
from rowmill.jobs.journal import Journal
from rowmill.jobs.progress import progress_bar
from rowmill.jobs.queue import WINDOW_ROWS, Payload, RowQueue, Rows
from rowmill.jobs.report import WorkerFigures
from rowmill.jobs.summary import count
from rowmill.jobs.tasks import Task

log = logging.getLogger(__name__)


@dataclass
class Figures:
    """Of this run alone, not of those that it resumes."""

    backend: str | None = None
    load_seconds: float = 0.0
    inference_seconds: float = 0.0
    prompt_tokens: int = 0
    computed_prompt_tokens: int = 0
    output_tokens: int = 0
    workers: list[WorkerFigures] = field(default_factory=list)


class Work:
    def __init__(self, task: Task, journal: Journal, *, unit: str, total: int) -> None:
        self._task = task
        self._journal = journal
        self._unit = unit
        self._total = total
        self._done = journal.rows
        self._passed: Rows = {}  # a row that an earlier run answered, once one has been read

    def run(
        self,
        rows: Iterable[Row],
        pool: Pool,
        *,
        timeout: float,
        bar: bool,
        each_turn: Callable[[], None],
    ) -> Figures:
        journal, figures, began = self._journal, Figures(), time.perf_counter()
        queue = RowQueue(self._unfinished(rows))
        dispatcher = Dispatcher(pool, queue, timeout=timeout, passed=self._passed)
        with ExitStack() as stack:
            advance, shown = None, self._done
            for answers in dispatcher.answers():
                if advance is None and dispatcher.started is not None:
                    self._announce(dispatcher)
                    advance = stack.enter_context(progress_bar(self._total, self._done, bar=bar))
                    shown = self._done
                for index, answer in answers:
                    self._record(index, answer, figures)
                if advance is not None:
                    advance(self._done - shown)
                    shown = self._done
                if journal.due:
                    journal.commit()
                each_turn()
        if dispatcher.started is not None:
            figures.load_seconds = dispatcher.started - began
            figures.inference_seconds = time.perf_counter() - dispatcher.started
        journal.commit()
        figures.backend = ", ".join(dispatcher.descriptions) or journal.recalled("backend")
        figures.workers = dispatcher.figures
        return figures

    def _unfinished(self, rows: Iterable[Row]) -> Iterator[tuple[int, Payload]]:
        """Bad rows go straight to the journal."""
        journal, finished = self._journal, set()
        for index, row in enumerate(rows):
            if index % WINDOW_ROWS == 0:
                finished = journal.finished(index, index + WINDOW_ROWS)
                if journal.due:  # a long run of bad rows must not pile up
                    journal.commit()
            if index not in finished:
                try:
                    yield index, self._task.payload(row)
                except PromptError as error:
                    self._fail(index, f"Bad input ({self._unit} {row.line}). {error}")
            elif not self._passed and not journal.answers(index, 1)[0]["error"]:
                self._passed[index] = self._task.payload(row)

    def _record(self, index: int, answer: object, figures: Figures) -> None:
        if isinstance(answer, Killer):
            self._fail(index, f"This row ended every worker that ran it: {answer.reason}")
            return
        settled = self._task.settle(answer)
        self._journal.add(index, settled.fields)
        self._done += 1
        figures.prompt_tokens += settled.prompt_tokens
        figures.computed_prompt_tokens += settled.computed_prompt_tokens
        figures.output_tokens += settled.output_tokens

    def _fail(self, index: int, message: str) -> None:
        self._journal.add(index, to_json(self._task.failure(message)))
        self._done += 1

    def _announce(self, dispatcher: Dispatcher) -> None:
        backend = ", ".join(dispatcher.descriptions)
        log.info("Running on %s, with %s.", backend, count(len(dispatcher.figures), "worker"))
        if (before := self._journal.remember("backend", backend)) != backend:
            log.warning("The finished rows ran on %s, so their last digits may differ.", before)
