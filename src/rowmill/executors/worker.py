"""The life of a worker: load an engine, then take commands and step until told to stop."""

import logging
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from queue import Empty, SimpleQueue

from rowmill.engine.protocol import Stepper
from rowmill.errors import RefusedError, RowmillError
from rowmill.executors.executor import Assignment
from rowmill.executors.loop import StepLoop
from rowmill.executors.protocol import (
    Cancel,
    Command,
    Deliver,
    Ended,
    Load,
    Loading,
    Log,
    Progress,
    Ready,
    Stop,
    Submit,
    WorkerSpec,
)

QUIET_SECONDS = 0.1  # the longest that a worker steps without a word

Inbox = SimpleQueue[Sequence[Command]]


def work(spec: WorkerSpec, inbox: Inbox, emit: Deliver) -> None:
    """Returns after a Stop or a failure, having emitted Ended. `emit` must be thread-safe."""
    logger = logging.getLogger("rowmill")
    handler = _Forward(emit)
    logger.addHandler(handler)
    logger.setLevel(spec.log_level)
    logger.propagate = False
    try:
        _Life(spec, inbox, emit).run()
        emit(Ended("it was stopped"))
    except RowmillError as error:
        emit(Ended(str(error), refused=isinstance(error, RefusedError)))
    except Exception as error:
        logger.error("A worker on %s crashed:\n%s", spec.settings.device, traceback.format_exc())
        emit(Ended(f"{type(error).__name__}: {error}"))
    finally:
        logger.removeHandler(handler)


class _Forward(logging.Handler):
    def __init__(self, emit: Deliver) -> None:
        super().__init__()
        self._emit = emit

    def emit(self, record: logging.LogRecord) -> None:
        self._emit(Log(record.name, record.levelno, self.format(record)))


class _Life:
    def __init__(self, spec: WorkerSpec, inbox: Inbox, emit: Deliver) -> None:
        self._spec = spec
        self._inbox = inbox
        self._emit = emit
        self._commands: deque[Command] = deque()

    def run(self) -> None:
        loaded = threading.Event()
        threading.Thread(target=self._beat_until, args=(loaded,), daemon=True).start()
        try:
            engine = self._load()
        finally:
            loaded.set()
        if engine is not None:
            with closing(engine):
                self._serve(StepLoop(engine))

    def _beat_until(self, loaded: threading.Event) -> None:
        while not loaded.wait(self._spec.heartbeat):
            self._emit(Loading())

    def _load(self) -> Stepper | None:
        spec, load = self._spec, self._spec.load
        if load is None:  # imported before Load comes, while the parent checks its input
            from rowmill.executors.loader import load_engine

            load = load_engine
        self._commands.extend(self._inbox.get())
        if not isinstance(self._commands.popleft(), Load):
            return None
        started = time.perf_counter()
        engine = load(spec.settings)
        seconds, sequences = time.perf_counter() - started, _sequences(engine, spec)
        self._emit(Ready(engine.description, engine.context, seconds, os.getpid(), sequences))
        return engine

    def _serve(self, loop: StepLoop) -> None:
        received, said = 0, 0.0
        quiet = min(QUIET_SECONDS, self._spec.heartbeat)
        while True:
            self._receive(wait=not loop.busy)
            while self._commands:
                match self._commands.popleft():
                    case Assignment() as assignment:
                        loop.assign(assignment)
                    case Submit(items):
                        received += len(items)
                        loop.add(items)
                    case Cancel(keys):
                        loop.cancel(keys)
                    case Stop():
                        return
            events = loop.step()
            # Each message wakes the parent, which takes a core from the kernels.
            if events.deltas or events.answers or not loop.busy or time.monotonic() - said > quiet:
                done = received - loop.unanswered
                self._emit(Progress(loop.engine.stats(), loop.busy_seconds, done, events))
                said = time.monotonic()

    def _receive(self, *, wait: bool) -> None:
        try:
            if wait and not self._commands:
                self._commands.extend(self._inbox.get(timeout=self._spec.heartbeat))
            while True:
                self._commands.extend(self._inbox.get_nowait())
        except Empty:
            return


def _sequences(engine: Stepper, spec: WorkerSpec) -> int:
    if own := getattr(engine, "sequences", None):
        return int(own)
    from rowmill.engine.budget import step_budget  # late, since it brings NumPy

    return step_budget(spec.settings).sequences
