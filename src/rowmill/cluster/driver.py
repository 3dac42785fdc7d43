"""A local executor on a thread of its own, for callers on any thread. They share its steps."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from rowmill.cluster.futures import awaited
from rowmill.engine.engine import Engine
from rowmill.engine.request import EngineStats, Request, Result, new_id
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RowmillError
from rowmill.executors.loader import load_native
from rowmill.executors.local import LocalExecutor

log = logging.getLogger(__name__)

# Callers that have just been given a token are about to ask for the next. A step waits this long
# for them, or they would fall into two groups that take turns at half the batch.
GATHER_SECONDS = 0.002
CLOSE_SECONDS = 60.0  # a step that is stuck cannot be ended, only left behind
CLOSED = "The engine has been shut down."

T = TypeVar("T")


@dataclass(frozen=True)
class Ticket:
    id: int  # in the engine; it names the request's hold too
    result: Future[Result]


class Driver:
    """Making one loads the model. Calls run between steps, in the order in which they came."""

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.stats = EngineStats()  # as of the latest step or call
        self._calls: SimpleQueue[tuple[Callable[[Engine], Any], Future[Any]] | None] = SimpleQueue()
        self._pending: dict[int, Future[Result]] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._step_began: float | None = None
        loaded: Future[Engine] = Future()
        self._thread = threading.Thread(
            target=self._live, args=(loaded,), name="rowmill-engine", daemon=True
        )
        self._thread.start()
        try:
            self.engine = awaited(loaded)  # other threads may read only what never changes
        except BaseException:  # after Ctrl-C the model still loads, and nobody else can close it
            self._calls.put(None)
            raise
        log.info("An engine on %s: %s.", settings.device, self.engine.description)

    @property
    def step_seconds(self) -> float:
        """How long the step that is running has taken so far."""
        return 0.0 if (began := self._step_began) is None else time.monotonic() - began

    def call(self, function: Callable[[Engine], T]) -> Future[T]:
        done: Future[T] = Future()
        with self._lock:
            if self._closed:
                done.set_exception(RowmillError(CLOSED))
            else:
                self._calls.put((function, done))
        return done

    def start(self, requests: Sequence[Request]) -> list[Ticket]:
        """Give each an id, and queue them all before the same step. A result never raises."""
        tickets = [Ticket(new_id(), Future()) for _ in requests]

        def add(engine: Engine) -> None:
            for ticket, request in zip(tickets, requests, strict=True):
                self._executor.submit({ticket.id: replace(request, id=ticket.id)})
                self._pending[ticket.id] = ticket.result

        def settle(added: Future[None]) -> None:
            for ticket in tickets if added.exception() else ():
                if ticket.id not in self._pending:
                    ticket.result.set_result(Result(ticket.id, 0, error=str(added.exception())))

        self.call(add).add_done_callback(settle)
        return tickets

    def adopt(self, prompt: Sequence[int], adapter: str | None, pages: bytes) -> int:
        """Hold another engine's pages, and return the hold's id. Raises PromptError."""
        hold = new_id()
        try:
            awaited(self.call(lambda engine: engine.adopt(hold, prompt, adapter, pages)))
        except BaseException:  # after Ctrl-C the call still runs, and nobody else knows the id
            self.release(hold)
            raise
        return hold

    def release(self, request_id: int) -> None:
        """Free a request or a hold, before any later call runs."""

        def abort(engine: Engine) -> None:
            self._executor.cancel([request_id])
            self._fail(request_id, "The request was completed while it ran.")

        self.call(abort)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._calls.put(None)
        self._thread.join(CLOSE_SECONDS)

    def _live(self, loaded: Future[Engine]) -> None:
        try:
            engine = load_native(self.settings, movable=True)
        except BaseException as error:
            loaded.set_exception(error)
            return
        self.stats = engine.stats()
        self._executor = LocalExecutor(engine, self.settings.device)
        loaded.set_result(engine)
        expected = 0
        while self._run_calls(engine, expected):
            expected = len(self._pending)
            self._step_began = time.monotonic()
            self._step(engine)
            self._step_began = None
        for request_id in list(self._pending):
            self._fail(request_id, CLOSED)
        engine.close()

    def _run_calls(self, engine: Engine, expected: int) -> bool:
        """Returns True when it is time to step, or False when it is time to stop.

        With fewer requests than the `expected` of the last step, it waits a moment for more.
        """
        with suppress(Empty):
            deadline = None
            while True:
                wait = None  # an idle engine waits for as long as it takes
                if engine.busy:
                    deadline = deadline or time.monotonic() + GATHER_SECONDS
                    gathering = len(self._pending) < expected
                    wait = max(0.0, deadline - time.monotonic()) if gathering else 0.0
                if (call := self._calls.get(timeout=wait)) is None:
                    return False
                function, done = call
                try:
                    done.set_result(function(engine))
                except Exception as error:
                    done.set_exception(error)
                self.stats = engine.stats()
        return True

    def _step(self, engine: Engine) -> None:
        try:
            answers = self._executor.events().answers
        except Exception as error:
            log.exception("A step failed. The engine drops its requests and pages, and goes on.")
            self._executor.cancel()
            answers = [(i, Result(i, 0, error=f"A step failed: {error!r}")) for i in self._pending]
        self.stats = engine.stats()
        for request_id, result in answers:
            self._pending.pop(request_id).set_result(result)

    def _fail(self, request_id: int, reason: str) -> None:
        if result := self._pending.pop(request_id, None):
            result.set_result(Result(request_id, 0, error=reason))
