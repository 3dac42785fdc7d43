"""A worker's rows: kept as text until the engine has room for them."""

import itertools
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from rowmill.engine.protocol import Stepper
from rowmill.engine.request import Result
from rowmill.errors import PromptError
from rowmill.executors.protocol import Chunk, RowCodec

FEED_SECONDS = 0.25  # tokenising stops for a step after this long, or the worker would look hung


@dataclass(slots=True)
class _Started:
    index: int
    requests: int
    results: list[Result]


class Backlog:
    def __init__(self, engine: Stepper, codec: RowCodec) -> None:
        self._engine = engine
        self._codec = codec
        self._ids = itertools.count()
        self.waiting: deque[tuple[int, Any]] = deque()
        self._started: dict[int, _Started] = {}  # by the id of each request without a result
        self._chunk_of: dict[int, int] = {}  # for every row without an answer
        self._rows_left: dict[int, int] = {}  # by chunk

    def add(self, chunk: Chunk) -> None:
        self.waiting.extend(chunk.rows.items())
        self._chunk_of.update(dict.fromkeys(chunk.rows, chunk.id))
        self._rows_left[chunk.id] = len(chunk.rows)

    def step(self) -> tuple[list[tuple[int, Any]], list[int]]:
        """Fill the engine and step it. Returns the new answers, and the chunks that they finish."""
        answers = self._feed()
        for event in self._engine.step() if self._engine.busy else ():
            if isinstance(event, Result):
                row = self._started.pop(event.id)
                row.results.append(event)
                if len(row.results) == row.requests:
                    row.results.sort(key=lambda result: result.id)
                    answers.append((row.index, self._codec.answer(row.index, row.results)))
        for index, _ in answers:
            self._rows_left[self._chunk_of.pop(index)] -= 1
        # An engine that dropped a row has nothing more to say: the parent sees the short reply.
        idle = not (self.waiting or self._engine.busy)
        finished = [chunk for chunk, left in self._rows_left.items() if idle or not left]
        for chunk in finished:
            del self._rows_left[chunk]
        return answers, finished

    def _feed(self) -> list[tuple[int, Any]]:
        """Returns an answer for each row that could not become requests."""
        engine, answers = self._engine, []
        deadline = time.monotonic() + FEED_SECONDS
        while self.waiting and (engine.hungry or not engine.busy) and time.monotonic() < deadline:
            index, row = self.waiting.popleft()
            try:
                requests = self._codec.requests(index, row, self._ids)
            except PromptError as error:
                failure = Result(next(self._ids), prompt_tokens=0, error=str(error))
                answers.append((index, self._codec.answer(index, [failure])))
                continue
            started = _Started(index, len(requests), [])
            for request in requests:
                self._started[request.id] = started
                engine.add(request)
        return answers
