"""An Executor in this process: each call for events is one step."""

import time
from collections.abc import Collection, Mapping
from typing import Any

from rowmill.engine.protocol import Stepper
from rowmill.executors.executor import Assignment, Events, WorkerStatus
from rowmill.executors.loop import StepLoop
from rowmill.tasks.task import ModelView


class LocalExecutor:
    def __init__(self, engine: Stepper, device: str, model: ModelView | None = None) -> None:
        self.engine = engine
        self.context = engine.context
        self.workers = [WorkerStatus(device, "ready", engine.description)]
        self.started: float | None = time.perf_counter()
        self._loop = StepLoop(engine, model)
        self._assignment: Assignment | None = None

    @property
    def hungry(self) -> bool:
        return self._loop.hungry

    def submit(self, items: Mapping[int, Any], assignment: Assignment | None = None) -> None:
        if assignment is not None and assignment is not self._assignment:
            self._loop.assign(assignment)
            self._assignment = assignment
        self._loop.add(items)

    def cancel(self, keys: Collection[int] | None = None) -> None:
        """With no keys, it also empties the cache: Ctrl-C may have come in the middle of a step."""
        if keys is None:
            self._loop.reset()
        else:
            self._loop.cancel(keys)

    def events(self) -> Events:
        deltas, answers = self._loop.step()
        answers = [(key, answer) for key, answer in answers if answer is not None]
        [status] = self.workers
        status.rows += len(answers)
        status.stats, status.busy_seconds = self.engine.stats(), self._loop.busy_seconds
        return Events(deltas, answers)

    def set_canary(self, key: int, item: Any, assignment: Assignment) -> None:
        """No worker is restarted here, so none needs testing."""

    def close(self) -> None:
        self.engine.close()
