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
from rowmill.engine.request import Request
from rowmill.errors import RefusedError, RowmillError
from rowmill.executors.backlog import Backlog
from rowmill.executors.protocol import (
    Abort,
    Call,
    Chunk,
    Command,
    Deliver,
    Ended,
    Load,
    Loading,
    Log,
    Progress,
    Ready,
    Returned,
    Stop,
    WorkerSpec,
)

QUIET_SECONDS = 0.1  # the longest that a job's worker steps without a word

Inbox = SimpleQueue[Sequence[Command]]


def work(spec: WorkerSpec, inbox: Inbox, emit: Deliver) -> None:
    """Returns after a Stop or a failure, having emitted Ended. `emit` must be thread-safe."""
    logger = logging.getLogger("rowmill")
    handler = _Forward(emit)
    logger.addHandler(handler)
    logger.setLevel(spec.log_level)
    logger.propagate = False
    try:
        _Loop(spec, inbox, emit).run()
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


class _Loop:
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
                self._serve(engine)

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
        if spec.codec is not None:
            spec.codec.open(engine)
        seconds, sequences = time.perf_counter() - started, _sequences(engine, spec)
        self._emit(Ready(engine.description, engine.context, seconds, os.getpid(), sequences))
        return engine

    def _serve(self, engine: Stepper) -> None:
        backlog = Backlog(engine, self._spec.codec) if self._spec.codec is not None else None
        busy_seconds = said = 0.0
        quiet = min(QUIET_SECONDS, self._spec.heartbeat)
        while True:
            self._receive(wait=not (engine.busy or (backlog is not None and backlog.waiting)))
            started = time.perf_counter()
            while self._commands:
                match self._commands.popleft():
                    case Request() as request:
                        engine.add(request)
                    case Chunk() as chunk if backlog is not None:
                        backlog.add(chunk)
                    case Abort(request_id):
                        engine.abort(request_id)
                    case Call() as call:
                        self._emit(_answer(call, engine))
                    case Stop():
                        return
                    case unknown:
                        raise RowmillError(f"This worker takes no {type(unknown).__name__}.")
            if backlog is None:
                events = engine.step() if engine.busy else []
                busy_seconds += time.perf_counter() - started
                self._emit(Progress(engine.stats(), busy_seconds, events))
            else:
                answers, finished = backlog.step()
                busy_seconds += time.perf_counter() - started
                # Each message wakes the parent, which takes a core from the kernels.
                if answers or finished or not engine.busy or time.perf_counter() - said > quiet:
                    self._emit(Progress(engine.stats(), busy_seconds, (), answers, finished))
                    said = time.perf_counter()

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


def _answer(call: Call, engine: Stepper) -> Returned:
    try:
        return Returned(call.id, call.function(engine, *call.args))
    except RowmillError as error:
        return Returned(call.id, error=str(error))
