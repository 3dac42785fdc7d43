"""The step loop: items become requests as the engine has room, and results become answers."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from rowmill.engine.protocol import Stepper
from rowmill.engine.request import Delta, Result
from rowmill.errors import PromptError, RefusedError
from rowmill.executors.backlog import Backlog
from rowmill.executors.executor import Assignment, Events, Refusal
from rowmill.executors.mock import MockEngine, MockView
from rowmill.tasks.task import ModelView, Unfinished, Work

FEED_SECONDS = 0.25  # tokenising stops for a step after this long, or the worker would look hung


@dataclass(slots=True)
class _Started:
    key: int
    work: Work
    results: list[Result] = field(default_factory=list)
    earlier: tuple[Result, ...] = ()  # of the item's earlier Work, for the token counts


class StepLoop:
    """Used from one thread at a time. Items stay as they came until the engine has room."""

    def __init__(self, engine: Stepper, model: ModelView | None = None) -> None:
        self.engine = engine
        self.busy_seconds = 0.0
        tokenizer: Any = getattr(engine, "tokenizer", None)
        view = MockView if isinstance(engine, MockEngine) else ModelView
        self._model = model or view(tokenizer, engine.context, engine.layers)
        self._assignment: Assignment | None = None
        self._refusal: Refusal | None = None
        self._waiting = Backlog()
        self._running: set[int] = set()  # keys
        self._started: dict[int, _Started] = {}  # by the id of each request without a result
        self._answers: list[tuple[int, Any]] = []

    @property
    def busy(self) -> bool:
        return self.engine.busy or bool(self._waiting or self._answers)

    @property
    def hungry(self) -> bool:
        return not self._waiting

    @property
    def unanswered(self) -> int:
        """0 once the engine is idle, so that an item that it dropped shows as missing."""
        return len(self._waiting) + len(self._running) if self.busy else 0

    def assign(self, assignment: Assignment) -> None:
        self._assignment, self._refusal = assignment, None
        try:
            assignment.task.open(self._model, assignment.date)
        except RefusedError as error:
            self._refusal = Refusal(str(error))

    def add(self, items: Mapping[int, Any]) -> None:
        if self._assignment is not None:
            self._waiting.add(items)
            return
        self._running.update(items)
        for request in items.values():
            self.engine.add(request)

    def cancel(self, keys: Collection[int]) -> None:
        """Also releases the pages that a finished Request holds."""
        ids = keys = set(keys)  # a bare Request's key is its id
        if self._assignment is not None:
            ids = {id_ for id_, started in self._started.items() if started.key in keys}
            self._answers += [(key, None) for key in self._waiting.drop(keys)]
        for id_ in ids:
            self._started.pop(id_, None)
            self.engine.abort(id_)
        self._answers += [(key, None) for key in keys if key in self._running]
        self._running -= keys

    def reset(self) -> None:
        """Forget every item, whatever state an interrupted call left them in."""
        for items in (self._waiting, self._running, self._started, self._answers):
            items.clear()
        self.engine.reset()

    def step(self) -> Events:
        began, deltas = time.perf_counter(), []
        if self._assignment is not None:
            self._feed(self._assignment)
        for event in self.engine.step() if self.engine.busy else ():
            if isinstance(event, Delta):
                deltas.append(event)
            elif self._assignment is None:
                self._answer(event.id, event)
            else:
                self._collect(self._assignment, event)
        answers, self._answers = self._answers, []
        self.busy_seconds += time.perf_counter() - began
        return Events(deltas, answers)

    def _feed(self, assignment: Assignment) -> None:
        engine, task, rows = self.engine, assignment.task, assignment.rows
        # The mock and an endpoint have views of their own, and no tokenizer to wait for.
        in_batches = self._refusal is None and type(self._model) is ModelView
        deadline = time.monotonic() + FEED_SECONDS
        while self._waiting and (engine.hungry or not engine.busy) and time.monotonic() < deadline:
            if len(self._running) == task.most_at_once:
                return
            key, item, tokenised = self._waiting.pop(task if in_batches else None)
            self._running.add(key)
            if self._refusal is not None:
                self._answer(key, self._refusal)
                continue
            try:
                row = key if rows is None else rows[key]
                work = (
                    task.encode_tokenised(tokenised, row) if tokenised else task.encode(item, row)
                )
            except PromptError as error:
                self._answer(key, assignment.outcome(task.failure(str(error))))
            except RefusedError as error:
                self._answer(key, Refusal(str(error)))
            else:
                self._start(assignment, _Started(key, work))

    def _start(self, assignment: Assignment, started: _Started) -> None:
        for request in started.work.requests:
            self._started[request.id] = started
            self.engine.add(request)
        if not started.work.requests:
            self._finish(assignment, started)

    def _collect(self, assignment: Assignment, result: Result) -> None:
        started = self._started.pop(result.id)
        started.results.append(result)
        if len(started.results) == len(started.work.requests):
            self._finish(assignment, started)

    def _finish(self, assignment: Assignment, started: _Started) -> None:
        key, work, results = started.key, started.work, started.results
        if len(results) > 1:
            by_id = {result.id: result for result in results}
            results = [by_id[request.id] for request in work.requests]
        if isinstance(fields := assignment.task.finish(work.state, results), Unfinished):
            self._answer(key, fields)
        elif isinstance(fields, Work):
            self._start(assignment, _Started(key, fields, [], (*started.earlier, *results)))
        else:
            self._answer(key, assignment.outcome(fields, (*started.earlier, *results)))

    def _answer(self, key: int, answer: object) -> None:
        self._running.remove(key)
        self._answers.append((key, answer))
