"""Which tokens a schema's grammar allows next."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from rowmill.backends.step import Ints
from rowmill.errors import PromptError, RefusedError
from rowmill.text.schema.grammar import reason, start
from rowmill.text.schema.rules import source_of
from rowmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import llguidance


class Matcher:
    """Follows one sample. llguidance does not raise, so each call asks it whether it failed."""

    def __init__(self, matcher: "llguidance.LLMatcher", words: int) -> None:
        self._matcher = matcher
        self._words = words

    @property
    def finished(self) -> bool:
        """Whether the value is complete, and only an end token could follow."""
        return self._matcher.is_stopped()

    def mask(self) -> Ints:
        """Bit t % 32 of word t // 32 says whether token t may come next."""
        data = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(data, np.int32, self._words).copy()

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise PromptError(
                f"The schema could not be followed ({reason(self._matcher.get_error())}). "
                "Simplify its patterns and alternatives."
            )


class Grammars:
    """Compiles each schema once for a model. Costs nothing until the first one."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = list(end_tokens)
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def matcher(self, schema: str) -> Matcher:
        return Matcher(self._compiled(schema).deep_copy(), (self._vocabulary + 31) // 32)

    def _compile(self, schema: str) -> "llguidance.LLMatcher":
        try:
            matcher = start(self._tokens, source_of(schema))
        except (RefusedError, ValueError) as error:
            raise PromptError(str(error)) from error
        if matcher.is_error():
            raise PromptError(f"The schema cannot be enforced: {reason(matcher.get_error())}")
        return matcher

    @cached_property
    def _tokens(self) -> "llguidance.LLTokenizer":
        import llguidance

        return llguidance.LLTokenizer(
            self._tokenizer.backend.to_str(),
            n_vocab=max(self._vocabulary, self._tokenizer.size),
            eos_token=self._end_tokens or None,
        )
