"""The items that wait for room in an engine. The next ones are tokenised on another thread."""

from collections import deque
from collections.abc import Container, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from rowmill.errors import PromptError, RefusedError
from rowmill.tasks.task import Task

LEAST_BATCH = 16  # fewer items are not worth a thread
BATCH_ITEMS = 128
BATCH_CHARACTERS = 50_000
BATCHES = 8  # under way or done: more items than a GPU's step takes

Queued = tuple[int, Any, Any]  # a key, its item, and what `Task.tokenise` made of that


class Backlog:
    """Items leave in the order in which they came."""

    def __init__(self) -> None:
        self._ready: deque[Queued] = deque()
        self._batches: deque[tuple[list[tuple[int, Any]], Future[Sequence[Any]]]] = deque()
        self._later: deque[tuple[int, Any]] = deque()
        self._count = 0
        # Its thread starts with the first batch, and ends when the backlog is dropped.
        self._thread = ThreadPoolExecutor(1, "rowmill-tokenise")

    def __len__(self) -> int:
        return self._count

    def add(self, items: Mapping[int, Any]) -> None:
        self._later.extend(items.items())
        self._count += len(items)

    def pop(self, task: Task | None) -> Queued:
        """The oldest. With a task, later items start to be tokenised; without, none do."""
        self._count -= 1
        if not self._ready:
            if task is not None:
                self._start_batches(task)
            if not self._batches:
                return (*self._later.popleft(), None)
            self._take_batch()
        return self._ready.popleft()

    def drop(self, keys: Container[int]) -> list[int]:
        """Returns those of the keys that were here."""
        while self._batches:
            self._take_batch()
        dropped = [key for key, *_ in (*self._ready, *self._later) if key in keys]
        self._ready = deque(entry for entry in self._ready if entry[0] not in keys)
        self._later = deque(entry for entry in self._later if entry[0] not in keys)
        self._count -= len(dropped)
        return dropped

    def clear(self) -> None:
        for _, future in self._batches:
            future.cancel()
        for entries in (self._ready, self._batches, self._later):
            entries.clear()
        self._count = 0

    def _start_batches(self, task: Task) -> None:
        later = self._later
        while len(later) >= LEAST_BATCH and len(self._batches) < BATCHES:
            entries: list[tuple[int, Any]] = []
            size = 0
            while later and len(entries) < BATCH_ITEMS and size < BATCH_CHARACTERS:
                entries.append(later.popleft())
                size += task.size(entries[-1][1])
            items = [item for _, item in entries]
            self._batches.append((entries, self._thread.submit(task.tokenise, items)))

    def _take_batch(self) -> None:
        entries, future = self._batches.popleft()
        try:
            tokenised = future.result()
        except (PromptError, RefusedError):  # `encode` will raise it for the items at fault
            tokenised = [None] * len(entries)
        pairs = zip(entries, tokenised, strict=True)
        self._ready.extend([(key, item, own) for (key, item), own in pairs])
