"""A worker's rows: kept as text until the engine has room for them."""

import time
from collections import deque
from typing import Any

from rowmill.engine.protocol import Stepper
from rowmill.engine.request import Result
from rowmill.errors import PromptError
from rowmill.workers.protocol import Chunk, RowCodec

FEED_SECONDS = 0.25  # tokenising stops for a step after this long, or the worker would look hung


class Backlog:
    def __init__(self, engine: Stepper, codec: RowCodec) -> None:
        self._engine = engine
        self._codec = codec
        self.waiting: deque[tuple[int, Any]] = deque()
        self._chunk_of: dict[int, int] = {}  # for every row without an answer
        self._rows_left: dict[int, int] = {}  # by chunk

    def add(self, chunk: Chunk) -> None:
        self.waiting.extend(chunk.rows.items())
        self._chunk_of.update(dict.fromkeys(chunk.rows, chunk.id))
        self._rows_left[chunk.id] = len(chunk.rows)

    def step(self) -> tuple[list[tuple[int, Any]], list[int]]:
        """Fill the engine and step it. Returns the new answers, and the chunks that they finish."""
        results = self._feed()
        if self._engine.busy:
            results += [event for event in self._engine.step() if isinstance(event, Result)]
        finished = []
        for result in results:
            chunk = self._chunk_of.pop(result.id)
            self._rows_left[chunk] -= 1
            if not self._rows_left[chunk]:
                del self._rows_left[chunk]
                finished.append(chunk)
        return [(result.id, self._codec.answer(result)) for result in results], finished

    def _feed(self) -> list[Result]:
        """Returns a result for each row that could not become a request."""
        engine, failed = self._engine, []
        deadline = time.monotonic() + FEED_SECONDS
        while self.waiting and (engine.hungry or not engine.busy) and time.monotonic() < deadline:
            index, row = self.waiting.popleft()
            try:
                engine.add(self._codec.request(index, row))
            except PromptError as error:
                failed.append(Result(index, prompt_tokens=0, error=str(error)))
        return failed
