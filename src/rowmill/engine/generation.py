"""Generating text: what to draw at each position, and when to stop."""

import math
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import filterfalse
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from rowmill.backends.step import Answer, AnswerBatch, Choice, Draw, Edits, History, Query, Sums
from rowmill.engine.group import NOT_FINITE, Branch, SequenceGroup
from rowmill.engine.masks import TokenMasks, only
from rowmill.engine.request import Delta, FinishReason, Request, Result, Sample
from rowmill.errors import PromptError

if TYPE_CHECKING:
    from rowmill.text.detokenizer import Detokenizer

_STREAM, _INDEX = struct.Struct("<3Q"), struct.Struct("<Q")
_NO_TOKENS = np.zeros(0, np.int32)
_shared_draw = lru_cache(maxsize=256)(Draw)


def uniform(seed: int, row: int, sample: int, index: int) -> float:
    """A counter-based stream, so that a draw depends on nothing else that the engine does."""
    return (xxhash.xxh3_64_intdigest(_stream(seed, row, sample) + _INDEX.pack(index)) >> 11) / 2**53


def _stream(seed: int, row: int, sample: int) -> bytes:
    return _STREAM.pack(seed % 2**64, row % 2**64, sample)


@dataclass(frozen=True)
class Ending:
    """When a request's samples end, apart from stop strings and schemas."""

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
        sampling = self.request.sampling
        empty = Sample("", (), 0.0, "length", None if sampling.logprobs is None else ())
        return self.counted(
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
        request, none = self.group.request, _NO_TOKENS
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
    """Its public attributes are for the functions below, which take a whole step's samplers."""

    generates = True

    def __init__(
        self,
        group: Generation,
        adapter: int,
        text: "Detokenizer | None",
        masks: TokenMasks | None,
    ) -> None:
        super().__init__(group, adapter)
        request, self._prompt = group.request, len(self.tokens)
        self._index = group.samplers
        group.samplers += 1
        self._generation = group
        self._sampling = s = request.sampling
        self._text = text
        self._spells_each = request.stream or bool(s.stop)  # else the text is made at the end
        self._masks = masks
        # Each mask is made ahead of its step, so that a grammar's error fails only this request.
        self._allowed = None if masks is None else masks.mask()
        self._pieces: list[str] = []
        self._choices: list[Choice] | None = None if s.logprobs is None else []
        self._seen: set[int] = set()
        self._counts: Counter[int] = Counter()
        self._counted = 0  # how many of the tokens those two know of

        self.logprobs: list[float] = []
        self.end_tokens = group.ending.tokens
        self.last_from = self._prompt + group.ending.new_tokens - 1
        watched = self._spells_each or masks is not None or s.logprobs is not None
        # Until it has this many tokens, `accept_quietly` may append any but an end token.
        self.quiet_until = 0 if watched else self.last_from
        # Its random stream, empty if it is greedy. The next draw's index is len(tokens) + offset.
        self.stream = _stream(s.seed, request.row, self._index) if s.temperature else b""
        self.stream_offset = request.drawn - self._prompt
        # Its Draw but for `uniform` and the penalties, unless that changes from token to token.
        self.draw: Draw | None = None
        if masks is None and not (s.logit_bias or s.min_new_tokens):
            self.draw = _shared_draw(
                s.temperature, s.top_k, s.top_p, 0.0, s.logprobs or 0, None, s.min_p
            )
        self.history: History | None = None
        penalties = s.repetition_penalty, s.presence_penalty, s.frequency_penalty
        if penalties != (1, 0, 0):
            self.history = History(self.tokens, self._prompt, *penalties)

    def queries(self, count: int) -> list[Query]:
        request, drawn = self.group.request, 0.0
        if self.stream:
            index = request.drawn + len(self.logprobs)
            drawn = uniform(self._sampling.seed, request.row, self._index, index)
        return [self.edited_draw(drawn, penalised=self.history is not None)]

    def edited_draw(self, drawn: float = 0.0, *, penalised: bool = False) -> Draw:
        s = self._sampling
        edits = self._edits(penalised) if penalised or self.draw is None else None
        return Draw(s.temperature, s.top_k, s.top_p, drawn, s.logprobs or 0, edits, s.min_p)

    def accept(self, answer: Answer) -> Delta | None:
        assert isinstance(answer, Choice)
        if not math.isfinite(answer.logprob):
            raise PromptError(
                NOT_FINITE
                if math.isnan(answer.logprob)
                else "The settings leave no token to choose."
            )
        token = answer.token
        self.tokens.append(token)
        self.logprobs.append(answer.logprob)
        if self._choices is not None:
            self._choices.append(answer)

        is_end = token in self.end_tokens
        stopped = is_end and self._masks is None and not self._sampling.ignore_eos
        text = ""
        if self._text is not None and self._spells_each and not is_end:
            text = self._text.push(token)
            stopped = self._text.stopped
        if self._masks is not None and not stopped:
            stopped = self._masks.accept(token, is_end=is_end)

        reason: FinishReason | None = None
        if stopped or len(self.tokens) > self.last_from:
            if self._text is not None:
                if not self._spells_each:
                    written = filterfalse(self.end_tokens.__contains__, self.tokens[self._prompt :])
                    text = self._text.push_all(list(written))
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
            token_ids=tuple(self.tokens[self._prompt :]),
            logprob=math.fsum(self.logprobs) / len(self.logprobs),
            finish_reason=reason,
            logprobs=None if self._choices is None else tuple(self._choices),
        )

    def _edits(self, penalised: bool) -> Edits | None:
        sampling, seen = self._sampling, _NO_TOKENS
        bias = {entry.token: entry.bias for entry in sampling.logit_bias}
        if penalised:
            if sampling.repetition_penalty != 1:
                self._seen.update(self.tokens[self._counted :])
                seen = np.fromiter(self._seen, np.int32)
            if sampling.presence_penalty or sampling.frequency_penalty:
                self._counts.update(self.tokens[max(self._counted, self._prompt) :])
            self._counted = len(self.tokens)
            for token, count in self._counts.items():
                penalty = sampling.presence_penalty + sampling.frequency_penalty * count
                bias[token] = bias.get(token, 0.0) - penalty
        if len(self.logprobs) < sampling.min_new_tokens and self._allowed is None:
            bias.update(dict.fromkeys(self.end_tokens, -math.inf))
        if not bias and not len(seen) and self._allowed is None:
            return None
        return Edits(
            penalised=seen,
            penalty=sampling.repetition_penalty,
            biased=np.fromiter(bias, np.int32) if bias else _NO_TOKENS,
            bias=np.fromiter(bias.values(), np.float32),
            allowed=self._allowed,
        )


def next_uniforms(samplers: Sequence[Sampler]) -> Sums:
    """`uniform` for the next token of each, or 0 for one that is greedy."""
    digest, index = xxhash.xxh3_64_intdigest, _INDEX.pack
    digests = [
        digest(s.stream + index(len(s.tokens) + s.stream_offset)) if s.stream else 0
        for s in samplers
    ]
    return (np.array(digests, np.uint64) >> np.uint64(11)) / 2**53


def accept_quietly(samplers: Sequence[Sampler], answers: AnswerBatch) -> list[int]:
    """Append each token that needs nothing more. Returns the rows that need `Sampler.accept`."""
    eventful, least = [], -math.inf
    for row, s, token, logprob in zip(
        range(len(samplers)), samplers, answers.tokens, answers.logprobs, strict=False
    ):
        if s.done or len(s.tokens) >= s.quiet_until or token in s.end_tokens or not logprob > least:
            eventful.append(row)
        else:
            s.tokens.append(token)
            s.logprobs.append(logprob)
    return eventful
