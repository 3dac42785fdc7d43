"""Sends calls side by side, and again when they fail. Its threads do nothing but HTTP.

A failure counts against a call only once the endpoint has answered something that was sent later.
So an outage, or an account that has run dry, stops the job and makes no error rows.
"""

import logging
import random
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import Any

from pydantic import BaseModel, ValidationError

from rowmill.errors import RefusedError, RowmillError
from rowmill.openai.remote.connection import HttpExchange, HttpSender
from rowmill.openai.remote.pacing import Pacer

log = logging.getLogger(__name__)

WAIT_SECONDS = 0.05  # in one call of `poll`
FIRST_DELAY = 0.1  # before a call is sent again. It doubles each time.
LONGEST_DELAY = 4.0
WARN_SECONDS = 3.0  # of nothing but failures
PROBE_TRIES = 8
MAX_DELAYED = 1024
# A call is given up at 48 strikes: one rejection, 3 timeouts, 12 failures or 48 times "busy".
MAX_STRIKES = 48
_STRIKES = {"rejected": 48, "timeout": 16, "broken": 4, "unreachable": 4, "busy": 1}


@dataclass(eq=False)
class HttpCall:
    path: str
    body: dict[str, Any] | None
    shape: type[BaseModel]  # a reply that does not fit it is a failure
    exchange: HttpExchange = field(default_factory=HttpExchange)  # the latest
    reply: Any = None  # of that shape, once it has succeeded
    failures: int = 0
    strikes: int = 0
    # By `time.monotonic()`: its latest sending, its latest failure, and its next try.
    sent: float = 0.0
    failed: float = 0.0
    due: float = 0.0


class Dispatcher:
    """Used from one thread. A call is waiting, running, unjudged, delayed or done."""

    def __init__(self, connection: HttpSender, most: int) -> None:
        self.base = connection.base
        self.repeats = 0
        self._connection = connection
        self._most = most
        self._pacer = Pacer(most)
        self._waiting: deque[HttpCall] = deque()
        self._running: set[HttpCall] = set()
        self._unjudged: list[HttpCall] = []  # failed, and nothing sent since has succeeded yet
        self._delayed: list[HttpCall] = []  # to be sent again when they are due
        self._done: list[HttpCall] = []
        self._probe: HttpCall | None = None  # a call of our own, while it is under way
        self._canary: HttpCall | None = None  # a probe that has succeeded, to test for an outage
        self._testing = False  # the probe is the canary
        self._reached = False  # a connection has been made, at least once
        self._failing_since: float | None = None
        self._warned = False
        self._stop: RowmillError | None = None
        self._threads = 0
        self._outbox: SimpleQueue[HttpCall | None] = SimpleQueue()
        self._inbox: SimpleQueue[tuple[HttpCall, HttpExchange | Exception]] = SimpleQueue()

    @property
    def hungry(self) -> bool:
        held = len(self._waiting) + len(self._unjudged)
        return held < self._most and len(self._delayed) < MAX_DELAYED and self._stop is None

    def submit(self, call: HttpCall) -> None:
        self._waiting.append(call)

    def poll(self) -> list[HttpCall]:
        """The calls that have succeeded, or been given up. What stops the job comes after them."""
        if not self._done:
            self._turn()
        done, self._done = self._done, []
        return done

    def probe(self, call: HttpCall) -> HttpCall:
        """Waits for a call that holds no row. The caller judges its failure."""
        while self._probe is not None:
            self._turn()
        self._probe, self._testing = call, False
        self._waiting.appendleft(call)
        while self._probe is call:
            self._turn()
        if call.reply is not None and call.body is not None:
            self._canary = call
        return call

    def clear(self) -> None:
        """The replies to those in flight will be ignored."""
        for calls in (self._waiting, self._running, self._unjudged, self._delayed, self._done):
            calls.clear()
        self._probe = None

    def close(self) -> None:
        self.clear()
        for _ in range(self._threads):
            self._outbox.put(None)
        self._threads = 0

    def _turn(self) -> None:
        if self._stop is not None:
            raise self._stop
        self._send(time.monotonic())
        with suppress(Empty):
            self._settle(*self._inbox.get(timeout=WAIT_SECONDS))
            while True:
                self._settle(*self._inbox.get_nowait())

    def _send(self, now: float) -> None:
        self._waiting.extendleft(call for call in reversed(self._delayed) if call.due <= now)
        self._delayed = [call for call in self._delayed if call.due > now]
        if self._unjudged and not self._waiting and self._probe is None and self._canary:
            first = self._unjudged[0].failed
            if not any(call.sent >= first for call in self._running):
                canary = self._canary
                self._probe, self._testing = HttpCall(canary.path, canary.body, canary.shape), True
                self._waiting.append(self._probe)
        while self._waiting and len(self._running) < self._pacer.limit(now):
            call = self._waiting.popleft()
            call.sent = now
            self.repeats += call.failures > 0
            self._running.add(call)
            self._outbox.put(call)
            if self._threads < len(self._running):
                self._threads += 1
                threading.Thread(target=self._work, name="rowmill-http", daemon=True).start()

    def _work(self) -> None:
        with self._connection.open() as http:
            while (call := self._outbox.get()) is not None:
                try:
                    self._inbox.put((call, self._connection.send(http, call.path, call.body)))
                except Exception as error:  # or the job would wait for ever
                    self._inbox.put((call, error))

    def _settle(self, call: HttpCall, exchange: HttpExchange | Exception) -> None:
        if call not in self._running:
            return
        if isinstance(exchange, Exception):
            raise exchange
        self._running.remove(call)
        if exchange.fault is None:
            try:
                call.reply = call.shape.model_validate(exchange.body)
            except ValidationError:
                reason = "its reply is not in OpenAI's format"
                exchange = replace(exchange, fault="broken", reason=reason)
        call.exchange, now = exchange, time.monotonic()
        self._pacer.note(exchange, call.sent, now)
        self._reached |= exchange.fault != "unreachable"
        if exchange.fault is None:
            self._succeeded(call)
        else:
            self._failed(call, now)

    def _succeeded(self, call: HttpCall) -> None:
        self._failing_since, self._warned = None, False
        if call is self._probe:
            self._probe = None
        else:
            self._done.append(call)
        unjudged, self._unjudged = self._unjudged, []
        for other in unjudged:
            if other.failed > call.sent:
                self._unjudged.append(other)
                continue
            other.strikes += _STRIKES[other.exchange.fault or ""]
            (self._delayed if other.strikes < MAX_STRIKES else self._done).append(other)

    def _failed(self, call: HttpCall, now: float) -> None:
        exchange, patience = call.exchange, self._connection.timeout
        delay = min(LONGEST_DELAY, FIRST_DELAY * 2 ** min(call.failures, 16))
        call.failures += 1
        call.failed, call.due = now, now + delay * random.uniform(0.5, 1)
        if self._failing_since is None:
            self._failing_since = now
        failing, wait = now - self._failing_since, exchange.retry_after or 0
        if not self._reached:
            self._halt(f"{exchange.reason}. Check --url, and that the server is running")
        elif exchange.fault == "fatal":
            self._halt(exchange.reason)
        elif wait > patience:
            self._halt(f"{exchange.reason}. It asks for a wait of {wait:,.0f} s, over --timeout")
        elif call is not self._probe:
            self._unjudged.append(call)
        elif not self._testing and _ends_probe(call):
            self._probe = self._failing_since = None
        elif exchange.fault == "rejected":
            self._halt(exchange.reason)
        elif failing >= patience:
            self._halt(f"{exchange.reason}. Nothing has succeeded for {failing:,.0f} s (--timeout)")
        else:
            self._delayed.append(call)
        if failing + wait >= WARN_SECONDS and not self._warned and self._stop is None:
            self._warned = True
            log.warning("Waiting for %s, up to %g s: %s.", self.base, patience, exchange.reason)

    def _halt(self, reason: str) -> None:
        if self._canary is None:
            self._stop = self._stop or RefusedError(f"{self.base} cannot be used: {reason}.")
        else:
            self._stop = self._stop or RowmillError(
                f"{self.base} stopped answering: {reason}. A job that writes to a file keeps its "
                "finished rows, and the same command resumes it."
            )


def _ends_probe(call: HttpCall) -> bool:
    """A server that is busy, as one is while it loads its model, is waited for."""
    fault = call.exchange.fault
    return fault in ("rejected", "timeout") or (fault == "broken" and call.failures >= PROBE_TRIES)
