"""The life of a worker: load an engine, then take commands and step until told to stop."""

import gc
import logging
import os
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from queue import Empty, SimpleQueue
from typing import TypeVar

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
    Shutdown,
    Submit,
    WorkerSpec,
)

QUIET_SECONDS = 0.1  # the longest that a worker steps without sending a message

Inbox = SimpleQueue[Sequence[Command]]
T = TypeVar("T")


def work(spec: WorkerSpec, inbox: Inbox, emit: Deliver) -> None:
    """Returns after a Shutdown or a failure, having emitted Ended. `emit` must be thread-safe."""
    logger = logging.getLogger("rowmill")
    handler = _Forward(emit)
    logger.addHandler(handler)
    logger.setLevel(spec.log_level)
    logger.propagate = False
    try:
        with closing(_load(spec, inbox, emit)) as engine:
            gc.freeze()  # PyTorch alone has 200,000 objects, which each full collection would scan
            _serve(StepLoop(engine), spec.heartbeat, inbox, emit)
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


def _load(spec: WorkerSpec, inbox: Inbox, emit: Deliver) -> Stepper:
    loaded = threading.Event()

    def beat() -> None:
        while not loaded.wait(spec.heartbeat):
            emit(Loading())

    threading.Thread(target=beat, daemon=True).start()
    try:
        if (load := spec.load) is None:  # imported now, while the parent checks its input
            from rowmill.executors.loader import load_engine

            load = load_engine
        [command, *_] = inbox.get()  # nothing follows it until the worker is Ready
        assert isinstance(command, Load)
        started = time.perf_counter()
        engine = load(replace(spec.settings, neighbours=command.neighbours))
        seconds, sequences = time.perf_counter() - started, _sequences(engine, spec)
        emit(Ready(engine.description, engine.context, seconds, os.getpid(), sequences))
        return engine
    finally:
        loaded.set()


def _serve(loop: StepLoop, heartbeat: float, inbox: Inbox, emit: Deliver) -> None:
    received, said = 0, 0.0
    quiet = min(QUIET_SECONDS, heartbeat)
    while True:
        for command in chain.from_iterable(drain(inbox, 0 if loop.busy else heartbeat)):
            match command:
                case Assignment():
                    loop.assign(command)
                case Submit(items):
                    received += len(items)
                    loop.add(items)
                case Cancel(keys):
                    loop.cancel(keys)
                case Shutdown():
                    return
        events = loop.step()
        # Each message wakes the parent, which takes a core from the kernels.
        if events.deltas or events.answers or not loop.busy or time.monotonic() - said > quiet:
            emit(
                Progress(loop.engine.stats(), loop.busy_seconds, received - loop.unanswered, events)
            )
            said = time.monotonic()


def drain(queue: SimpleQueue[T], timeout: float | None = None) -> list[T]:
    """All that is in the queue, after a wait for the first."""
    items = []
    with suppress(Empty):
        items.append(queue.get(timeout=timeout))
        while True:
            items.append(queue.get_nowait())
    return items


def _sequences(engine: Stepper, spec: WorkerSpec) -> int:
    """For `Ready.sequences`. The mock states its own."""
    if own := getattr(engine, "sequences", None):
        return int(own)
    from rowmill.engine.budget import step_budget  # late, since it brings NumPy

    return step_budget(spec.settings).sequences
