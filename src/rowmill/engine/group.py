"""A request in progress, as the sequences that will answer it."""

from abc import ABC, abstractmethod

from rowmill.backends.step import Answer, Query
from rowmill.engine.request import Delta, Request, Result
from rowmill.engine.sequence import Sequence


class SequenceGroup(ABC):
    def __init__(self, request: Request) -> None:
        self.request = request
        self.branches: list[Branch] = []
        self.unfinished = 0
        self.computed_prompt_tokens = 0
        self.cached_prompt_tokens: int | None = None  # None until a branch is admitted
        self.first_answer_at: float | None = None

    @abstractmethod
    def result(self) -> Result:
        """The answer, once every branch has finished. The engine adds the token counts."""


class Branch(Sequence, ABC):
    """One sample of a request, or one fork in its labels."""

    def __init__(
        self, group: SequenceGroup, adapter: int, beyond_prompt: tuple[int, ...] = ()
    ) -> None:
        super().__init__([*group.request.prompt, *beyond_prompt], adapter)
        self.group = group
        self.finished = False
        group.branches.append(self)
        group.unfinished += 1

    @abstractmethod
    def query(self) -> Query:
        """What to ask of the logits after the last token."""

    @abstractmethod
    def accept(self, answer: Answer) -> Delta | None:
        """Gain a token, or become `finished`. Raises PromptError if the request has failed."""

    def ends_next(self) -> bool:
        """Whether the coming answer is sure to be the last."""
        return True

    def query_ahead(self) -> Query | None:
        """The query after the coming answer, if it doesn't depend on that answer."""
        return None
