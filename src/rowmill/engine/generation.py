"""Generating text: what to draw at each position, and when to stop."""

import math
import struct
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from rowmill.backends.step import Answer, Choice, Draw, Edits, Query
from rowmill.engine.group import Branch, SequenceGroup
from rowmill.engine.masks import TokenMasks, only
from rowmill.engine.request import Delta, FinishReason, Request, Result, Sample
from rowmill.errors import PromptError

if TYPE_CHECKING:
    from rowmill.text.detokenizer import Detokenizer

NOT_FINITE = (
    "The model's output is not a number. Its weights may be damaged, or overflow this precision."
)


def uniform(seed: int, row: int, sample: int, index: int) -> float:
    """A counter-based stream, so that a draw depends on nothing else that the engine does."""
    counter = struct.pack("<4Q", seed % 2**64, row % 2**64, sample, index)
    return (xxhash.xxh3_64_intdigest(counter) >> 11) / 2**53


@dataclass(frozen=True)
class Ending:
    tokens: frozenset[int]  # the model's end tokens
    new_tokens: int  # the request's limit, cut to the context


class Generation(SequenceGroup):
    """If the prompt is to be scored, that is a round of its own, before the samples'."""

    def __init__(
        self, request: Request, ending: Ending, add_sampler: "Callable[[Generation], Sampler]"
    ) -> None:
        super().__init__(request)
        self.ending = ending
        self.samples: dict[int, Sample] = {}
        self.prompt_logprobs: list[Choice] = []
        self.samplers = 0
        self._add_sampler = add_sampler

    def next_round(self) -> list[Branch]:
        count = self.request.sampling.n - self.samplers if self.ending.new_tokens else 0
        return [self._add_sampler(self) for _ in range(count)]

    def result(self) -> Result:
        request, sampling = self.request, self.request.sampling
        empty = Sample("", (), 0.0, "length", None if sampling.logprobs is None else ())
        return Result(
            request.id,
            len(request.prompt),
            samples=tuple(self.samples.get(index, empty) for index in range(sampling.n)),
            prompt_logprobs=tuple(self.prompt_logprobs),
        )


class PromptScorer(Branch):
    """Draws each of the prompt's tokens from a mask that allows no other.

    The cache holds no logits, so it computes even the tokens that are cached.
    """

    scores_prompt = True

    def __init__(self, group: Generation, adapter: int, vocabulary: int) -> None:
        super().__init__(group, adapter)
        self._choices = group.prompt_logprobs
        self._vocabulary = vocabulary
        if group.ending.new_tokens:
            self.forks_at = len(self.tokens) - 1

    @property
    def first_output(self) -> int:
        return len(self._choices)

    def queries(self, count: int) -> list[Query]:
        request, none = self.group.request, np.zeros(0, np.int32)
        # The last token is computed too, so that LongRoPE sees the whole prompt's length.
        following = (*request.prompt[self.first_output + 1 : self.first_output + 1 + count], 0)
        return [
            Draw(
                alternatives=request.prompt_logprobs or 0,
                edits=Edits(none, 1.0, none, none.view(np.float32), only(token, self._vocabulary)),
            )
            for token in following[:count]
        ]

    def accept(self, answer: Answer) -> None:
        assert isinstance(answer, Choice)
        if not math.isfinite(answer.logprob):
            raise PromptError(NOT_FINITE)
        self.finished = len(self._choices) == len(self.tokens) - 1
        if not self.finished:
            self._choices.append(answer)


class Sampler(Branch):
    generates = True

    def __init__(
        self,
        group: Generation,
        adapter: int,
        text: "Detokenizer | None",
        masks: TokenMasks | None,
    ) -> None:
        super().__init__(group, adapter)
        self._index = group.samplers
        group.samplers += 1
        self._generation = group
        self._sampling = sampling = group.request.sampling
        self._text = text
        self._masks = masks
        # Worked out before a step is planned: a grammar that fails must not spoil the step.
        self._allowed = None if masks is None else masks.mask()
        self._pieces: list[str] = []
        self._choices: list[Choice] = []
        self._seen = set(self.tokens) if sampling.repetition_penalty != 1 else None
        counts_matter = sampling.presence_penalty or sampling.frequency_penalty
        self._counts: Counter[int] | None = Counter() if counts_matter else None

    def queries(self, count: int) -> list[Query]:
        return [self._draw(len(self._choices))]

    def ends_next(self) -> bool:
        return len(self._choices) + 1 >= self._generation.ending.new_tokens

    def query_ahead(self) -> Draw | None:
        if self._seen is None and self._counts is None and self._masks is None:
            return self._draw(len(self._choices) + 1)
        return None

    def accept(self, answer: Answer) -> Delta | None:
        assert isinstance(answer, Choice)
        if not math.isfinite(answer.logprob):
            raise PromptError(
                NOT_FINITE
                if math.isnan(answer.logprob)
                else "The settings leave no token to choose."
            )
        token, ending = answer.token, self._generation.ending
        self.tokens.append(token)
        self._choices.append(answer)
        if self._seen is not None:
            self._seen.add(token)
        if self._counts is not None:
            self._counts[token] += 1

        is_end = token in ending.tokens
        stopped = is_end and self._masks is None and not self._sampling.ignore_eos
        text = ""
        if self._text is not None and not is_end:
            text = self._text.push(token)
            stopped = self._text.stopped
        if self._masks is not None and not stopped:
            stopped = self._masks.accept(token, is_end=is_end)

        reason: FinishReason | None = None
        if stopped or len(self._choices) >= ending.new_tokens:
            if self._text is not None:
                text += self._text.flush()
                stopped = stopped or self._text.stopped
            reason = "stop" if stopped else "length"
        self._pieces.append(text)
        if reason is not None:
            self._finish(reason)
        elif self._masks is not None:
            self._allowed = self._masks.mask()
        request = self.group.request
        return Delta(request.id, self._index, text, answer, reason) if request.stream else None

    def _finish(self, reason: FinishReason) -> None:
        self.finished = True
        self._generation.samples[self._index] = Sample(
            text="".join(self._pieces),
            token_ids=tuple(choice.token for choice in self._choices),
            logprob=math.fsum(choice.logprob for choice in self._choices) / len(self._choices),
            finish_reason=reason,
            logprobs=None if self._sampling.logprobs is None else tuple(self._choices),
        )

    def _draw(self, index: int) -> Draw:
        s, request = self._sampling, self.group.request
        return Draw(
            s.temperature,
            s.top_k,
            s.top_p,
            uniform(s.seed, request.row, self._index, request.drawn + index)
            if s.temperature
            else 0.0,
            s.logprobs or 0,
            self._edits(index),
            s.min_p,
        )

    def _edits(self, index: int) -> Edits | None:
        sampling = self._sampling
        bias = {entry.token: entry.bias for entry in sampling.logit_bias}
        for token, count in (self._counts or {}).items():
            penalty = sampling.presence_penalty + sampling.frequency_penalty * count
            bias[token] = bias.get(token, 0.0) - penalty
        if index < sampling.min_new_tokens and self._allowed is None:
            bias.update(dict.fromkeys(self._generation.ending.tokens, -math.inf))
        if not bias and self._seen is None and self._allowed is None:
            return None
        return Edits(
            penalised=np.fromiter(self._seen or (), np.int32),
            penalty=sampling.repetition_penalty,
            biased=np.fromiter(bias, np.int32),
            bias=np.fromiter(bias.values(), np.float32),
            allowed=self._allowed,
        )
