"""An Executor over a pool: hands items to workers, checks their replies, and retries their work."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rowmill.engine.request import EngineStats
from rowmill.executors.executor import Assignment, Events, Failure, WorkerStatus
from rowmill.executors.pool import Pool, Worker
from rowmill.executors.protocol import Cancel, Command, Ended, Progress, Ready, Submit
from rowmill.executors.routing import Router

log = logging.getLogger(__name__)

GATHER_SECONDS = 1.0  # the first worker waits this long for the others, so that all get items
HELD_CHARACTERS = 8_000_000  # of the items that one worker has
# A fast worker gets items for this long at its own rate, up to these many items and characters.
AHEAD_SECONDS, AHEAD_ITEMS, AHEAD_CHARACTERS = 0.5, 8192, 500_000
CHUNK_CHARACTERS = 250_000  # a chunk is the items of one Submit
LEAST_CHUNK = 4
SUSPECT_GROUP = 32  # more suspects than this are retried in groups of this size, before singly

Items = dict[int, Any]


@dataclass(frozen=True)
class RetryPolicy:
    """What becomes of the items of a worker that dies. One that has streamed a token always fails.

    With `isolates`, they are suspects. They wait for a worker, and run on an otherwise empty one,
    in groups and then singly; only a death with an item alone counts against it. Before its last
    try, the worker repeats the canary, an item that has passed. If that kills it too, the machine
    is at fault, and the pool gives up rather than blame the items.

    Without, every death counts, and an item goes at once to a worker that is ready, or fails.
    """

    deaths: int  # that make an item fail
    isolates: bool


BATCH_POLICY = RetryPolicy(deaths=2, isolates=True)
SERVER_POLICY = RetryPolicy(deaths=2, isolates=False)


class _SentChunk(NamedTuple):
    done_at: int  # it counts as answered once its worker has given this many answers in all
    characters: int


@dataclass
class _WorkerLoad:
    """What one life of a worker has been given."""

    worker: Worker
    chunk: int  # items to send at a time: half a batch
    assignment: Assignment | None = None
    items: Items = field(default_factory=dict)  # without an answer
    cancelled: set[int] = field(default_factory=set)  # of those; their answers are dropped
    streamed: set[int] = field(default_factory=set)
    chunks: deque[_SentChunk] = field(default_factory=deque)
    characters: int = 0  # of those chunks
    unsent: list[Command] = field(default_factory=list)
    isolated: bool = False  # while a worker runs suspects or the canary, it gets no other items
    killed: bool = False
    steps: int = 0
    answered: int = 0
    busy_seconds: float = 0.0
    moved_at: float = 0.0  # its busy seconds when it last stepped or answered

    @property
    def has_room(self) -> bool:
        """For one batch running, one waiting in the engine, and one in the pipe.

        A very fast worker also gets enough to last while the caller sorts or writes its rows.
        """
        if len(self.items) <= 5 * self.chunk:
            return self.characters < HELD_CHARACTERS
        rate = self.answered / max(self.busy_seconds, AHEAD_SECONDS)
        wanted = min(AHEAD_ITEMS, rate * AHEAD_SECONDS)
        return len(self.items) <= wanted and self.characters < AHEAD_CHARACTERS

    def give(self, items: Items, assignment: Assignment | None, characters: int = 0) -> None:
        if assignment is not None and assignment is not self.assignment:
            self.unsent.append(assignment)
        self.unsent.append(Submit(items))
        self.assignment = assignment
        self.items.update(items)
        self.chunks.append(_SentChunk(self.answered + len(self.items), characters))
        self.characters += characters

    def count_answers(self, count: int) -> None:
        self.answered += count
        while self.chunks and self.chunks[0].done_at <= self.answered:
            self.characters -= self.chunks.popleft().characters

    def fault(self, progress: Progress, timeout: float) -> str | None:
        """What is wrong with a message. If anything is, none of it is believed."""
        answers = progress.events.answers
        keys = {key for key, _ in answers}
        if len(keys) < len(answers) or not keys <= self.items.keys():
            return "it sent a duplicate answer, or one for a row that it did not have"
        if (missing := progress.done - self.answered - len(answers)) > 0:
            return f"its reply was short by {missing}"
        # Bare Requests are spared, since a Decoder may wait for another engine without a step.
        if answers or progress.stats.steps != self.steps or not (self.items and self.assignment):
            self.steps, self.moved_at = progress.stats.steps, progress.busy_seconds
        if progress.busy_seconds - self.moved_at > timeout:
            return f"it made no progress for {timeout:g} s"
        return None


class Supervisor:
    """One thread calls `events`, and any may submit or cancel."""

    def __init__(self, pool: Pool, policy: RetryPolicy = BATCH_POLICY) -> None:
        self.workers = [WorkerStatus(worker.device) for worker in pool.workers]
        self.context = 0
        self.started: float | None = None
        self._pool = pool
        self._policy = policy
        self._router = Router(len(pool.workers))
        self._lock = threading.Lock()
        self._loads: dict[int, _WorkerLoad] = {}  # of the workers that are ready, by slot
        self._assignment: Assignment | None = None
        self._waiting: deque[tuple[int, Any]] = deque()
        self._suspects: deque[Items] = deque()
        self._deaths: Counter[int] = Counter()
        self._canary: tuple[Items, Assignment | None] | None = None
        self._untested: set[int] = set()  # slots that must run the canary next
        self._first_ready: float | None = None
        self._failures: list[tuple[int, Any]] = []

    @property
    def hungry(self) -> bool:
        return not self._waiting

    def submit(self, items: Mapping[int, Any], assignment: Assignment | None = None) -> None:
        with self._lock:
            self._assignment = assignment
            self._waiting.extend(items.items())
            self._dispatch()

    def cancel(self, keys: Collection[int] | None = None) -> None:
        def kept(key: int) -> bool:
            return keys is not None and key not in keys

        with self._lock:
            self._waiting = deque(entry for entry in self._waiting if kept(entry[0]))
            groups = ({k: v for k, v in group.items() if kept(k)} for group in self._suspects)
            self._suspects = deque(filter(None, groups))
            self._failures = [entry for entry in self._failures if kept(entry[0])]
            for load in self._loads.values():
                if held := list(load.items.keys() if keys is None else load.items.keys() & keys):
                    load.cancelled.update(held)
                    load.worker.link.send([Cancel(held)])

    def events(self) -> Events:
        notice, events = self._pool.poll(), Events()
        with self._lock:
            if notice is not None:
                if isinstance(notice.message, Progress):
                    events = self._accept(self._loads[notice.worker.slot], notice.message)
                elif isinstance(notice.message, Ready):
                    self._admit(notice.worker, notice.message)
                else:
                    self._recover(notice.worker, notice.message)
            self._dispatch()
            failures, self._failures = self._failures, []
        return Events(events.deltas, [*events.answers, *failures]) if failures else events

    def set_canary(self, key: int, item: Any, assignment: Assignment) -> None:
        self._canary = {key: item}, assignment

    def close(self) -> None:
        self._pool.close()

    def _admit(self, worker: Worker, ready: Ready) -> None:
        self._loads[worker.slot] = _WorkerLoad(worker, max(ready.sequences // 2, LEAST_CHUNK))
        self._first_ready = self._first_ready or time.perf_counter()
        self.context, status = ready.context, self.workers[worker.slot]
        status.state, status.backend, status.pid = "ready", ready.description, ready.pid
        status.load_seconds += ready.load_seconds
        if status.lost:
            log.info("%s is back.", worker)
        if not self._policy.isolates:  # a server runs no canary, so loading proves a worker sound
            self._pool.reset_restarts(worker)

    def _accept(self, load: _WorkerLoad, progress: Progress) -> Events:
        if load.killed:
            return Events()
        slot, (deltas, answers) = load.worker.slot, progress.events
        status = self.workers[slot]
        status.stats = progress.stats
        status.busy_seconds += progress.busy_seconds - load.busy_seconds
        load.busy_seconds = progress.busy_seconds
        if fault := load.fault(progress, self._pool.timeout):
            load.killed = True
            load.worker.kill(fault)
            return Events()
        if load.cancelled:
            deltas = [delta for delta in deltas if delta.id not in load.cancelled]
        load.streamed.update(delta.id for delta in deltas)
        if not answers:
            return Events(deltas)
        load.count_answers(len(answers))
        wanted = [entry for entry in answers if entry[0] not in load.cancelled]
        for key, answer in answers:
            item = self._take(load, key)
            if answer is not None:
                self._canary = {key: item}, load.assignment
            self._deaths.pop(key, None)
        self._pool.reset_restarts(load.worker)
        self._untested.discard(slot)
        status.rows += len(wanted)
        return Events(deltas, wanted)

    def _take(self, load: _WorkerLoad, key: int) -> Any:
        item = load.items.pop(key)
        load.cancelled.discard(key)
        if not self._policy.isolates:
            load.streamed.discard(key)
            self._router.release(item, load.worker.slot)
        return item

    def _recover(self, worker: Worker, lost: Ended) -> None:
        restarting = self._pool.workers[worker.slot] is not worker
        status, policy = self.workers[worker.slot], self._policy
        status.state, status.pid = "loading" if restarting else "lost", None
        status.stats, status.last_loss = EngineStats(), lost.reason
        status.lost += 1
        status.restarts += restarting
        self._router.forget(worker.slot)
        if (load := self._loads.pop(worker.slot, None)) is None:
            return
        blamed = not policy.isolates or (load.isolated and len(load.items) == 1)
        again = []
        for key in list(load.items):
            wanted, streamed = key not in load.cancelled, key in load.streamed
            item = self._take(load, key)
            if wanted and blamed:
                self._deaths[key] += 1
                self._untested.add(worker.slot)
            if wanted and (streamed or self._deaths[key] >= policy.deaths):
                self._fail(key, lost.reason)
            elif wanted:
                again.append((key, item))
        if policy.isolates:
            size = SUSPECT_GROUP if len(again) > SUSPECT_GROUP else 1
            again.reverse()  # the oldest are likeliest at fault, so they go last
            self._suspects.extend(dict(again[at : at + size]) for at in range(0, len(again), size))
        else:
            self._waiting.extend(again)
            self._route(lost.reason)

    def _fail(self, key: int, reason: str) -> None:
        self._deaths.pop(key, None)
        self._failures.append((key, Failure(reason)))

    def _dispatch(self) -> None:
        if not self._policy.isolates:
            self._route("it is being restarted")
        elif self._gathered():
            self._hand_out()
        for load in self._loads.values():
            if load.unsent:  # as one message, so that the worker's next step is a full one
                load.worker.link.send(load.unsent)
                load.unsent = []

    def _route(self, why_none: str) -> None:
        """Each request goes at once to the worker where it costs least."""
        while self._waiting:
            key, request = self._waiting.popleft()
            if self._loads:
                slot = self._router.assign(request, list(self._loads))
                self._loads[slot].give({key: request}, None)
            else:
                self._fail(key, why_none)

    def _hand_out(self) -> None:
        """Suspects first, and then chunks of neighbours, each to the emptiest worker."""
        loads = [load for load in self._loads.values() if not load.killed]
        for load in loads:
            if load.items:
                continue
            load.isolated = True
            if self._canary is not None and load.worker.slot in self._untested:
                load.give(*self._canary)
                load.cancelled.update(load.items)  # the caller has this answer already
            elif self._suspects:
                load.give(self._suspects.popleft(), self._assignment)
            else:
                load.isolated = False
        free = [] if self._suspects else [load for load in loads if not load.isolated]
        while self._waiting and (free := [load for load in free if load.has_room]):
            emptiest = min(free, key=lambda load: len(load.items))
            chunk: Items = {}
            most, size = emptiest.chunk, 0
            if len(self.workers) > 1:  # smaller as the items run out, so that all finish together
                most = min(most, max(1, len(self._waiting) // (4 * len(self.workers))))
            while self._waiting and len(chunk) < most and size < CHUNK_CHARACTERS:
                key, item = self._waiting.popleft()
                chunk[key] = item
                size += self._assignment.task.size(item) if self._assignment else 0
            emptiest.give(chunk, self._assignment, size)

    def _gathered(self) -> bool:
        """Whether all the workers are ready, or the first has waited long enough for the others."""
        if self.started is None and self._first_ready is not None:
            now = time.perf_counter()
            if len(self._loads) == len(self.workers) or now - self._first_ready > GATHER_SECONDS:
                self.started = now
        return self.started is not None
