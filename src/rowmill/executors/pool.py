"""Keeps a set of workers alive: loads them in turn, ends the hung, and restarts the dead."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Literal

from rowmill.errors import RefusedError, RowmillError
from rowmill.executors.process import ProcessLink
from rowmill.executors.protocol import (
    Ended,
    Launch,
    Load,
    Loading,
    Log,
    Progress,
    Ready,
    Shutdown,
    WorkerMessage,
    WorkerSpec,
)

log = logging.getLogger(__name__)

MAX_RESTARTS = 3
LOADING_TIMEOUT = 120.0  # a loading worker still beats, but an import can hold its thread up
STOP_GRACE = 2.0
_TICK = 0.1


class Worker:
    """One life of a worker. A restart makes a new one in the same slot."""

    def __init__(
        self,
        slot: int,
        spec: WorkerSpec,
        launch: Launch,
        inbox: "SimpleQueue[tuple[Worker, WorkerMessage]]",
    ) -> None:
        self.slot = slot
        self.device = spec.settings.device
        self.state: Literal["waiting", "loading", "ready", "lost"] = "waiting"
        self.silence = 0.0  # seconds since its last message
        self._inbox = inbox
        self.link = launch(spec, self._deliver)

    def __str__(self) -> str:
        return f"Worker {self.slot} ({self.device})"

    def kill(self, reason: str) -> None:
        """From any thread: have the pool kill this worker, and report it Ended."""
        self._deliver(Ended(reason))

    def _deliver(self, message: WorkerMessage) -> None:
        if not isinstance(message, Log):
            self.silence = 0.0
        self._inbox.put((self, message))


@dataclass(frozen=True, slots=True)
class Notice:
    worker: Worker
    message: Ready | Progress | Ended  # after Ended, its slot has a new worker unless given up


class Pool:
    """Making one starts the processes; they load once `poll` is called. Used from one thread.

    `timeout` is the longest that a worker may go without finishing a step. A slot is given up
    after MAX_RESTARTS restarts in a row, with no call to `reset_restarts` between them.
    """

    def __init__(
        self,
        specs: Sequence[WorkerSpec],
        *,
        launch: Launch = ProcessLink,
        timeout: float,
        load_in_turn: bool = True,
    ) -> None:
        level = logging.getLogger("rowmill").getEffectiveLevel()
        heartbeat = min(1.0, timeout / 4)
        self._specs = [replace(spec, heartbeat=heartbeat, log_level=level) for spec in specs]
        self._launch = launch
        self.timeout = timeout
        self._load_in_turn = load_in_turn
        self._inbox: SimpleQueue[tuple[Worker, WorkerMessage]] = SimpleQueue()
        self._restarts = [0] * len(specs)
        self._said: deque[tuple[int, str]] = deque(maxlen=64)  # the latest logs, and their slots
        self._ever_ready = False
        self._last_loss = ""
        self._watched = time.monotonic()
        self.workers: list[Worker] = []  # the latest life of each slot
        try:
            for slot, spec in enumerate(self._specs):
                self.workers.append(Worker(slot, spec, launch, self._inbox))
        except BaseException:
            self.close()
            raise

    def poll(self) -> Notice | None:
        """The next thing that happened, or None after a short wait. Call it all the time.

        Raises RefusedError if the model cannot be loaded, and RowmillError once no worker is left.
        """
        if all(worker.state == "lost" for worker in self.workers):
            raise RowmillError(f"No worker is left. {self._last_loss}")
        self._start_loading()
        self._watch()
        try:
            worker, message = self._inbox.get(timeout=_TICK)
        except Empty:
            return None
        if worker.state == "lost" or isinstance(message, Loading):
            return None
        if isinstance(message, Log):
            self._relay(worker, message)
            return None
        if isinstance(message, Ready):
            worker.state, self._ever_ready = "ready", True
        elif isinstance(message, Ended):
            self._replace(worker, message)
        return Notice(worker, message)

    def reset_restarts(self, worker: Worker) -> None:
        """The worker has proved sound, so its slot's earlier deaths no longer count."""
        self._restarts[worker.slot] = 0

    def close(self) -> None:
        """Ends every worker, whatever it is doing."""
        ready = [worker for worker in self.workers if worker.state == "ready"]
        for worker in ready:
            worker.link.send([Shutdown()])
        deadline = time.monotonic() + STOP_GRACE
        for worker in self.workers:
            if worker.state != "lost":
                worker.link.end(max(0.0, deadline - time.monotonic()) if worker in ready else 0.0)
                worker.state = "lost"

    def _start_loading(self) -> None:
        for worker in self.workers:
            if worker.state == "waiting":
                if self._load_in_turn and any(w.state == "loading" for w in self.workers):
                    return
                worker.state = "loading"
                worker.link.send([Load()])

    def _watch(self) -> None:
        now = time.monotonic()
        if now - self._watched < _TICK:
            return
        # Time that we spent suspended ourselves, as on a closed laptop, is not held against them.
        elapsed, self._watched = min(now - self._watched, 2 * _TICK), now
        for worker in self.workers:
            worker.silence += elapsed
            limit = self.timeout if worker.state == "ready" else max(self.timeout, LOADING_TIMEOUT)
            if worker.state != "lost" and worker.silence > limit:
                worker.kill(f"it made no progress for {limit:g} s")

    def _relay(self, worker: Worker, record: Log) -> None:
        """Replicas say the same things as they load: once is enough."""
        if not any(said == record.text and slot != worker.slot for slot, said in self._said):
            self._said.append((worker.slot, record.text))
            logging.getLogger(record.logger).log(record.level, "%s", record.text)

    def _replace(self, worker: Worker, ended: Ended) -> None:
        worker.state = "lost"
        worker.link.end(0.0)
        if ended.refused and not self._ever_ready:
            raise RefusedError(ended.reason)
        slot = worker.slot
        self._restarts[slot] += 1
        restarting = not ended.refused and self._restarts[slot] <= MAX_RESTARTS
        self._last_loss = f"{worker} was lost: {ended.reason.rstrip('.')}."
        log.warning("%s %s", self._last_loss, "Restarting it." if restarting else "Giving it up.")
        if restarting:
            self.workers[slot] = Worker(slot, self._specs[slot], self._launch, self._inbox)
