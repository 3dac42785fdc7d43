"""The rows that wait for a worker: a bounded window of the input, sorted and cut into chunks."""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter

Payload = tuple[str, ...]  # what a worker needs of a row: its texts, in the prompt's order
Rows = dict[int, Payload]  # by index in the input

WINDOW_ROWS = 8192
WINDOW_CHARACTERS = 4_000_000
CHUNK_CHARACTERS = 250_000


def characters(rows: Rows) -> int:
    return sum(map(len, chain.from_iterable(rows.values())))


class RowQueue:
    """Sorting by text puts rows with a common prefix side by side, and the shorter first."""

    def __init__(self, rows: Iterator[tuple[int, Payload]]) -> None:
        self._rows = rows
        self._window: deque[tuple[int, Payload]] = deque()
        self._ended = False

    @property
    def empty(self) -> bool:
        if not self._window and not self._ended:
            self._fill()
        return not self._window

    def take(self, most: int, workers: int) -> Rows:
        """Chunks shrink as the input runs out, so that the workers finish together."""
        if self._ended and workers > 1:
            most = min(most, max(1, len(self._window) // (4 * workers)))
        chunk: Rows = {}
        size = 0
        while self._window and len(chunk) < most and size < CHUNK_CHARACTERS:
            index, payload = self._window.popleft()
            chunk[index] = payload
            size += sum(map(len, payload))
        return chunk

    def _fill(self) -> None:
        window, size = [], 0
        for index, payload in self._rows:
            window.append((index, payload))
            size += sum(map(len, payload))
            if len(window) == WINDOW_ROWS or size >= WINDOW_CHARACTERS:
                break
        else:
            self._ended = True
        self._window.extend(sorted(window, key=itemgetter(1)))
