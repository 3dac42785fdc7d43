"""Hands rows to workers, checks what comes back, and finds the row that kills them."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rowmill.executors.pool import Lost, Notice, Pool, Worker
from rowmill.executors.protocol import Chunk, Progress, Ready
from rowmill.jobs.queue import WINDOW_ROWS, RowQueue, Rows, characters
from rowmill.jobs.report import WorkerFigures

GATHER_SECONDS = 1.0  # the first worker waits this long for the others, so that all get rows
AHEAD_SECONDS = 0.3
AHEAD_CHARACTERS = 500_000
HELD_CHARACTERS = 8_000_000  # of rows that one worker has
LEAST_CHUNK_ROWS = 4
SUSPECT_GROUP = 32
FATAL_DEATHS = 2  # with the row alone in the worker


@dataclass(frozen=True, slots=True)
class Killer:
    """In place of the answer to a row that no worker survives."""

    reason: str


@dataclass
class _Hand:
    """What one life of a worker has been given."""

    worker: Worker
    chunk_rows: int  # half a batch
    rows: Rows = field(default_factory=dict)  # without an answer
    chunks: dict[int, Rows] = field(default_factory=dict)
    characters: int = 0
    on_trial: bool = False  # it has suspects or the proof, and must get nothing else
    proving: bool = False
    dismissed: bool = False
    steps: int = 0
    answered: int = 0
    busy_seconds: float = 0.0
    moved_at: float = 0.0  # its busy seconds when it last stepped or answered

    @property
    def has_room(self) -> bool:
        """For one batch running, one waiting in the engine, and one in the pipe.

        A very fast worker also gets enough to last while we sort a window or write one.
        """
        if len(self.rows) <= 5 * self.chunk_rows:
            return self.characters < HELD_CHARACTERS
        rate = self.answered / max(self.busy_seconds, AHEAD_SECONDS)
        wanted = min(WINDOW_ROWS, rate * AHEAD_SECONDS)
        return len(self.rows) <= wanted and self.characters < AHEAD_CHARACTERS


class Dispatcher:
    """Every row of the queue is answered exactly once, or the pool gives up and raises.

    A dead worker's rows are suspects. They run again in groups and then singly, each on an
    otherwise empty worker. Before a row that killed alone gets its last chance, the new worker
    repeats a row that has already passed: if that kills it too, the machine is at fault, and the
    job fails rather than blame its rows.
    """

    def __init__(self, pool: Pool, queue: RowQueue, *, timeout: float, passed: Rows) -> None:
        self._pool = pool
        self._queue = queue
        self._timeout = timeout
        self._ids = itertools.count()
        self._hands: dict[Worker, _Hand] = {}
        self._suspects: deque[Rows] = deque()
        self._deaths: Counter[int] = Counter()  # by row, when it was alone
        self._proof = passed  # a resumed job's fills as the queue is read
        self._unproved: set[int] = set()  # slots
        self._first_ready: float | None = None
        self.started: float | None = None  # when the first row was handed out
        self.descriptions: list[str] = []
        self.figures = [WorkerFigures(worker.device) for worker in pool.workers]

    def answers(self) -> Iterator[list[tuple[int, Any]]]:
        """Yields several times a second, whether or not anything has been answered."""
        while self._suspects or not self._queue.empty or self._any_held():
            notice = self._pool.poll()
            answers = self._read(notice) if notice else []
            self._hand_out()
            yield answers

    def _any_held(self) -> bool:
        return any(hand.rows and not hand.proving for hand in self._hands.values())

    def _read(self, notice: Notice) -> list[tuple[int, Any]]:
        worker, figures = notice.worker, self.figures[notice.worker.slot]
        match notice.message:
            case Ready(description=description, load_seconds=load_seconds, sequences=sequences):
                self._hands[worker] = _Hand(worker, max(sequences // 2, LEAST_CHUNK_ROWS))
                self._first_ready = self._first_ready or time.perf_counter()
                figures.load_seconds += load_seconds
                if description not in self.descriptions:
                    self.descriptions.append(description)
            case Progress() as progress if not self._hands[worker].dismissed:
                return self._accept(self._hands[worker], progress)
            case Lost(reason, _):
                figures.lost += 1
                if hand := self._hands.pop(worker, None):
                    return self._recover(hand, reason)
        return []

    def _accept(self, hand: _Hand, progress: Progress) -> list[tuple[int, Any]]:
        figures = self.figures[hand.worker.slot]
        figures.busy_seconds += progress.busy_seconds - hand.busy_seconds
        hand.busy_seconds = progress.busy_seconds
        if progress.answers or progress.stats.steps != hand.steps or not hand.rows:
            hand.steps, hand.moved_at = progress.stats.steps, progress.busy_seconds
        if fault := self._fault(hand, progress):
            hand.dismissed = True
            hand.worker.dismiss(fault)
            return []
        for index, _ in progress.answers:
            payload = hand.rows.pop(index)
        for chunk in progress.finished_chunks:
            hand.characters -= characters(hand.chunks.pop(chunk))
        if not progress.answers:
            return []
        self._pool.forgive(hand.worker)
        self._proof = {index: payload}
        if hand.proving:
            hand.proving = False
            self._unproved.discard(hand.worker.slot)
            return []
        figures.rows += len(progress.answers)
        hand.answered += len(progress.answers)
        return list(progress.answers)

    def _fault(self, hand: _Hand, progress: Progress) -> str | None:
        """What is wrong with a message. If anything is, none of it is believed."""
        answered = {index for index, _ in progress.answers}
        if len(answered) < len(progress.answers) or not answered <= hand.rows.keys():
            return "it sent a duplicate answer, or one for a row that it did not have"
        for chunk in progress.finished_chunks:
            if chunk not in hand.chunks:
                return "it finished a chunk that it did not have"
            if missing := (hand.chunks[chunk].keys() & hand.rows.keys()) - answered:
                return f"its reply was short by {len(missing)} of {len(hand.chunks[chunk])} rows"
        if progress.busy_seconds - hand.moved_at > self._timeout:
            return f"it made no progress for {self._timeout:g} s"
        return None

    def _recover(self, hand: _Hand, reason: str) -> list[tuple[int, Any]]:
        if hand.proving or not hand.rows:
            return []
        if len(hand.rows) == 1 and hand.on_trial:
            [index] = hand.rows
            self._unproved.add(hand.worker.slot)
            self._deaths[index] += 1
            if self._deaths[index] == FATAL_DEATHS:
                return [(index, Killer(reason))]
        size = SUSPECT_GROUP if len(hand.rows) > SUSPECT_GROUP else 1
        rows = list(reversed(hand.rows.items()))  # the oldest are likeliest at fault, so go last
        self._suspects.extend(dict(rows[at : at + size]) for at in range(0, len(rows), size))
        return []

    def _hand_out(self) -> None:
        hands = [hand for hand in self._hands.values() if not hand.dismissed]
        if not hands or not self._gathered():
            return
        for hand in hands:
            if not hand.rows:
                hand.proving = bool(self._proof) and hand.worker.slot in self._unproved
                hand.on_trial = hand.proving or bool(self._suspects)
                if hand.on_trial:
                    self._send(hand, self._proof if hand.proving else self._suspects.popleft())
        free = [] if self._suspects else [hand for hand in hands if not hand.on_trial]
        while (free := [hand for hand in free if hand.has_room]) and not self._queue.empty:
            emptiest = min(free, key=lambda hand: len(hand.rows))
            self._send(emptiest, self._queue.take(emptiest.chunk_rows, len(self.figures)))

    def _gathered(self) -> bool:
        if self.started is None and self._first_ready is not None:
            now = time.perf_counter()
            if len(self._hands) == len(self.figures) or now - self._first_ready > GATHER_SECONDS:
                self.started = now
        return self.started is not None

    def _send(self, hand: _Hand, rows: Rows) -> None:
        chunk = Chunk(next(self._ids), rows)
        hand.rows.update(rows)
        hand.chunks[chunk.id] = rows
        hand.characters += characters(rows)
        hand.worker.send([chunk])
