"""A request in progress, as the sequences that will answer it."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from rowmill.backends.step import Answer, Query
from rowmill.engine.request import Delta, Request, Result
from rowmill.engine.sequence import Sequence

if TYPE_CHECKING:
    from rowmill.engine.pooling import StateSums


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
        """The answer, once every branch has finished. The engine adds the token counts."""


class Branch(Sequence, ABC):
    """One sample of a request, one node of its labels' tree, or its prompt alone."""

    generates = False  # whether each answer adds a token to it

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

    def ends_next(self) -> bool:
        """Whether the coming answer is sure to be the last."""
        return True

    def query_ahead(self) -> Query | None:
        """The query after the coming answer, if it doesn't depend on that answer."""
        return None
