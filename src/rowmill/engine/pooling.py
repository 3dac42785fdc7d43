"""Hidden states: a prompt's mean and its last token's, gathered a chunk at a time."""

import numpy as np

from rowmill.backends.protocol import Shape
from rowmill.backends.step import Answer, Pooled, Query, Span
from rowmill.backends.weights import Floats
from rowmill.engine.group import NOT_FINITE, Branch, SequenceGroup
from rowmill.engine.request import Pooling, Request, Result
from rowmill.errors import PromptError


def unpack_states(states: bytes, pooling: Pooling) -> Floats:
    """Result.states as [layers, 2, hidden]: for each layer the mean, then the last token's."""
    return np.frombuffer(states, "<f4").reshape(len(pooling.layers), 2, -1)


class StateSums:
    """The sums of the states of prompt[start:position]. They outlive a preemption."""

    def __init__(self, pooling: Pooling, length: int, shape: Shape) -> None:
        self.position = pooling.start
        self.states = b""  # as in a Result, once every token is summed
        self._pooling = pooling
        self._length = min(length, pooling.stop or length)
        self._sums = np.zeros((len(pooling.layers), shape.hidden))
        self._scale = shape.stream_scale
        self._asked = self.position  # where the latest span stops

    def span(self, start: int, stop: int, offset: int) -> Span | None:
        """What to ask of positions `start` to `stop`, if position p is a step's p + `offset`."""
        self._asked = min(stop, self._length)
        if self._asked <= self.position:
            return None
        assert start <= self.position
        return Span(self.position + offset, self._asked + offset, self._pooling.layers, self._sums)

    def accept(self, answer: Pooled) -> None:
        self._sums, self.position = answer.sums, self._asked
        if self.position == self._length:
            mean = answer.sums / (self._length - self._pooling.start)
            if not np.isfinite(mean).all():
                raise PromptError(NOT_FINITE)
            self.states = (
                (np.stack([mean, answer.last], axis=1) * self._scale).astype("<f4").tobytes()
            )


class StatesOnly(SequenceGroup):
    """A request for hidden states and nothing else."""

    def __init__(self, request: Request, adapter: int, sums: StateSums, depth: float) -> None:
        super().__init__(request)
        self._sums = sums
        Prefill(self, adapter, sums).depth = depth

    def result(self) -> Result:
        return self.counted(states=self._sums.states)


class Prefill(Branch):
    """Computes the prompt, and needs no logits."""

    def __init__(self, group: StatesOnly, adapter: int, sums: StateSums) -> None:
        super().__init__(group, adapter)
        self.sums: StateSums = sums

    @property
    def first_output(self) -> int:
        return len(self.tokens)

    def queries(self, count: int) -> list[Query]:
        return []

    def accept(self, answer: Answer) -> None:
        assert isinstance(answer, Pooled)
        self.sums.accept(answer)
        self.finished = bool(self.sums.states)
