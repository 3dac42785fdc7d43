"""Checks a request against the model, and turns it into a group of sequences."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from rowmill.backends.protocol import Shape
from rowmill.checks import check_integer
from rowmill.engine.generation import Ending, Generation, PromptScorer, Sampler
from rowmill.engine.group import SequenceGroup
from rowmill.engine.masks import TokenMasks
from rowmill.engine.pooling import StatesOnly, StateSums
from rowmill.engine.request import MAX_LABEL_BIAS, MAX_LOGPROBS, Pooling, Request
from rowmill.engine.scoring import Scoring
from rowmill.errors import PromptError
from rowmill.text.detokenizer import Detokenizer
from rowmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from rowmill.text.schema import Grammars


class Intake:
    def __init__(
        self,
        shape: Shape,
        end_tokens: Iterable[int],
        tokenizer: Tokenizer | None,
        adapters: Sequence[str],
    ) -> None:
        self._shape = shape
        self._end_tokens = frozenset(t for t in end_tokens if 0 <= t < shape.vocabulary)
        self._tokenizer = tokenizer
        self._adapters = {None: 0} | {name: index + 1 for index, name in enumerate(adapters)}
        self._longest_label = lru_cache(maxsize=64)(self._check_labels)

    def warm_up(self) -> None:
        """llguidance holds the GIL while it reads the vocabulary, which would pause streams."""
        if self._tokenizer is not None and self._shape.causal:
            with suppress(PromptError):  # the first request with a schema is told
                self._grammars.matcher('{"type": "null"}')

    def group(self, request: Request) -> SequenceGroup:
        """Raises PromptError if the model cannot answer the request. Safe in any thread."""
        self.check_prompt(request.prompt)
        adapter = self.adapter_index(request.adapter)
        if not self._shape.causal and (request.generates or request.labels):
            raise PromptError(
                "This model is an encoder: it makes embeddings, and cannot write text or score "
                "labels. Use a causal language model."
            )
        if request.prompt_logprobs is not None:
            check_integer("prompt_logprobs", request.prompt_logprobs, 0, MAX_LOGPROBS)
            if request.started or not request.generates:
                raise PromptError(
                    "prompt_logprobs cannot go with labels, hidden states or first tokens."
                )
        if request.generates:
            return self._samples(request, adapter)
        if request.started:
            raise PromptError("A request for labels or hidden states cannot have first tokens.")
        if (pooling := request.pooling) is None:
            return self._scoring(request, adapter, None)
        self._check_pooling(pooling, len(request.prompt))
        sums = StateSums(pooling, len(request.prompt), self._shape)
        if request.labels:
            return self._scoring(request, adapter, sums)
        # Held pages go on to other engines, so they need every layer.
        whole = request.hold or self._shape.layers in pooling.layers
        return StatesOnly(request, adapter, sums, math.inf if whole else max(pooling.layers))

    def adapter_index(self, name: str | None) -> int:
        if name not in self._adapters:
            known = ", ".join(filter(None, self._adapters)) or "none"
            raise PromptError(f'There is no adapter "{name}". Loaded: {known}.')
        return self._adapters[name]

    def check_prompt(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise PromptError("The prompt is empty: the model needs at least one token.")
        self._check_length(len(prompt), 0)
        self._check_tokens("The prompt", prompt)

    def _scoring(self, request: Request, adapter: int, sums: StateSums | None) -> Scoring:
        longest = self._longest_label(request.labels, request.label_bias)
        self._check_length(len(request.prompt), longest - 1)
        return Scoring(request, adapter, sums)

    def _check_labels(self, labels: Sequence[Sequence[int]], bias: Sequence[float]) -> int:
        """Returns how many tokens the longest has."""
        self._check_tokens("A label", [token for label in labels for token in label])
        if bias and len(bias) != len(labels):
            raise PromptError(f"{len(labels)} labels got {len(bias)} biases.")
        if not all(abs(value) <= MAX_LABEL_BIAS for value in bias):
            raise PromptError(f"A label's bias must be a number within {MAX_LABEL_BIAS:,} of 0.")
        return max(map(len, labels))

    def _samples(self, request: Request, adapter: int) -> Generation:
        sampling, tokenizer = request.sampling, self._tokenizer
        if request.prompt_logprobs is None:
            check_integer("max_new_tokens", sampling.max_new_tokens, 1)
        self._check_length(len(request.prompt), min(1, sampling.max_new_tokens))
        check_integer("drawn", request.drawn, 0, len(request.prompt))
        self._check_tokens("thinking_end", sampling.thinking_end)
        self._check_tokens("logit_bias", [entry.token for entry in sampling.logit_bias])
        self._check_tokens("The first tokens", [choice.token for choice in request.started])
        if request.started and len(request.started) != sampling.n:
            raise PromptError(f"{sampling.n} samples got {len(request.started)} first tokens.")
        if tokenizer is None and (sampling.stop or sampling.schema):
            raise PromptError("Stop strings and schemas need a tokenizer, and this model has none.")
        room = self._shape.context - len(request.prompt)
        ending = Ending(self._end_tokens, min(sampling.max_new_tokens, room))
        group = Generation(request, ending, self._sampler)
        if request.prompt_logprobs is None:
            group.next_round()
        else:
            if sampling.schema:  # compiled now, and not between two steps
                self._grammars.matcher(sampling.schema)
            PromptScorer(group, adapter, self._shape.vocabulary)
        return group

    def _sampler(self, group: Generation) -> Sampler:
        request, tokenizer = group.request, self._tokenizer
        sampling, masks = request.sampling, None
        text = Detokenizer(tokenizer, sampling.stop, request.prompt) if tokenizer else None
        if sampling.schema:
            matcher = self._grammars.matcher(sampling.schema)
            masks = TokenMasks(matcher, sampling.thinking_end, self._shape.vocabulary)
        return Sampler(group, self._adapters[request.adapter], text, masks)

    @cached_property
    def _grammars(self) -> "Grammars":
        from rowmill.text.schema import Grammars

        assert self._tokenizer is not None
        return Grammars(self._tokenizer, self._shape.vocabulary, sorted(self._end_tokens))

    def _check_pooling(self, pooling: Pooling, length: int) -> None:
        layers, deepest = pooling.layers, self._shape.layers
        if not layers or len(set(layers) & set(range(1, deepest + 1))) < len(layers):
            raise PromptError(
                f"Hidden states need distinct layers from 1 to {deepest}, not {list(layers)}."
            )
        if not 0 <= pooling.start < min(length, pooling.stop or length):
            raise PromptError(
                f"Hidden states cannot start at token {pooling.start:,} of a prompt of {length:,}."
            )

    def _check_length(self, prompt: int, answer: int) -> None:
        context = self._shape.context
        if prompt + answer > context:
            leaves = "" if prompt > context else ", which leaves no room for the answer"
            raise PromptError(
                f"The prompt has {prompt:,} tokens and the model's context is {context:,}{leaves}. "
                "Shorten it; in a job, --max-input-tokens does."
            )

    def _check_tokens(self, what: str, tokens: Sequence[int]) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._shape.vocabulary:
                raise PromptError(
                    f"{what} holds token {token}, and the model's run from 0 to "
                    f"{self._shape.vocabulary - 1}."
                )
