"""A request in progress, as the sequences that will answer it."""

import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from rowmill.backends.step import Answer, Query
from rowmill.engine.request import Delta, Request, Result
from rowmill.engine.sequence import Sequence

if TYPE_CHECKING:
    from rowmill.engine.pooling import StateSums

NOT_FINITE = (
    "The model's output is not a number. Its weights may be damaged, or overflow this precision. "
    "In place of float16, use --precision float32."
)


class SequenceGroup(ABC):
    def __init__(self, request: Request) -> None:
        self.request = request
        self.branches: list[Branch] = []
        self.unfinished = 0
        self.computed_prompt_tokens = 0
        self.cached_prompt_tokens: int | None = None  # None until a branch is admitted
        self.first_answer_at: float | None = None

    def next_round(self) -> "list[Branch]":
        """Called when every branch has finished. Makes and returns any more that are needed."""
        return []

    @abstractmethod
    def result(self) -> Result:
        """The answer, once every branch has finished."""

    def counted(self, **fields: Any) -> Result:
        """A Result with these fields, and with what the request cost."""
        return Result(
            self.request.id,
            len(self.request.prompt),
            self.computed_prompt_tokens,
            self.cached_prompt_tokens or 0,
            decode_seconds=time.perf_counter() - at if (at := self.first_answer_at) else 0.0,
            **fields,
        )


class Branch(Sequence, ABC):
    """One sample of a request, one node of its labels' tree, or its prompt alone."""

    generates = False  # whether each answer adds a token to it
    last_from = 0  # once it has this many tokens, its next answer is sure to be its last

    def __init__(
        self, group: SequenceGroup, adapter: int, beyond_prompt: tuple[int, ...] = ()
    ) -> None:
        super().__init__([*group.request.prompt, *beyond_prompt], adapter)
        self.group = group
        self.client, self.request_id = group.request.client, group.request.id
        self.finished = False
        self.sums: StateSums | None = None  # on the one branch that pools the prompt's states
        group.branches.append(self)
        group.unfinished += 1

    @property
    def reusable(self) -> int:
        if self.sums is None or self.sums.states:
            return self.first_output
        return min(self.first_output, self.sums.position)

    @abstractmethod
    def queries(self, count: int) -> list[Query]:
        """What to ask of the logits of `count` positions, from `first_output` on."""

    @abstractmethod
    def accept(self, answer: Answer) -> Delta | None:
        """Take the next answer, and maybe become `finished`. Raises PromptError on a failure."""
