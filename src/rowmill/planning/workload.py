"""A job as lengths of prompts, and the groups in which an engine takes them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from rowmill.backends.protocol import PAGE_SIZE, Shape
from rowmill.engine.allotment import Allotment
from rowmill.engine.plan import Budget
from rowmill.engine.prefix_tree import common_length
from rowmill.engine.request import Request


@dataclass(frozen=True, slots=True)
class PromptSpan:
    """One prompt, and what is asked of it."""

    tokens: int
    new_tokens: int  # for each sample, at most; 0 where labels are scored
    samples: int = 1
    shared: int = 0  # leading tokens that the prompt before it has too; never its last token

    def held(self, context: int) -> int:
        """The most tokens that one sample keeps in the cache. Its last is never computed."""
        return max(self.tokens, min(self.tokens + self.new_tokens, context) - 1)


@dataclass(frozen=True)
class Workload:
    spans: Sequence[PromptSpan]  # sorted by their tokens
    scale: float = 1.0  # the whole input is this many times `spans`
    longest: int = 0  # tokens that the cache must hold, if more than any of `spans` needs

    def total(self, count: Callable[[PromptSpan], int]) -> int:
        return round(self.scale * sum(map(count, self.spans)))

    def on(self, shape: Shape) -> "Workload":
        """An encoder shares and writes nothing. No recurrent state is kept for under a page."""
        if not shape.causal:
            return replace(self, spans=[PromptSpan(span.tokens, 0) for span in self.spans])
        if shape.states:
            spans = [replace(s, shared=0) if s.shared < PAGE_SIZE else s for s in self.spans]
            return replace(self, spans=spans)
        return self


def spans_of(requests: Iterable[Request]) -> list[PromptSpan]:
    """Labels that share a first token take a few more tokens to tell apart, which are left out."""
    spans = []
    before: Sequence[int] = ()
    for request in sorted(requests, key=lambda request: request.prompt):
        ids, sampling = request.prompt, request.sampling
        new_tokens = 0 if request.labels else sampling.max_new_tokens
        shared = min(common_length(before, ids), len(ids) - 1)
        spans.append(PromptSpan(len(ids), new_tokens, sampling.n, shared))
        before = ids
    return spans


@dataclass
class Reach:
    """What one layer with a given window, or with none, attends to over a wave's sequences."""

    window: float
    pairs: float = 0  # of a computed prompt token and a token that it attends to
    last_pairs: float = 0  # the same, for each prompt's last token alone
    decode_pairs: float = 0  # in the average decode step
    decode_tokens: float = 0  # that such a step reads: a shared prefix is read once

    def add(self, tokens: int, shared: int, cached: int, decoded: int, *, causal: bool) -> None:
        """`cached` of the prompt's tokens are in no earlier sequence of the wave."""
        self.pairs += self._pairs(tokens) - self._pairs(shared) if causal else tokens**2
        self.last_pairs += min(self.window, tokens)
        self.decode_pairs += min(self.window, tokens + decoded / 2)
        self.decode_tokens += min(self.window, cached + decoded / 2)

    def _pairs(self, tokens: int) -> float:
        seen = min(self.window, tokens)
        return seen * (seen + 1) / 2 + (tokens - seen) * seen


@dataclass
class Wave:
    """Sequences that are in flight together. Each count is a sum over them."""

    reaches: dict[int | None, Reach] = field(default_factory=dict)  # by window
    sequences: int = 0
    drawn: int = 0  # of them, those that need the whole output head
    computed: int = 0  # prompt tokens
    distinct: int = 0  # prompt tokens in the cache
    pages: int = 0  # when the last token is written
    windowed_pages: int = 0  # the same, in the layers that free the pages behind their window
    decoded: int = 0  # tokens after each sequence's first
    decode_steps: int = 0  # that the longest takes


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def waves(
    workload: Workload, shape: Shape, budget: Budget, room: Allotment | None = None
) -> Iterator[Wave]:
    """Each wave is as large as the step's budget and the cache's `room`, if any is given, allow."""
    windows = {cache.window for cache in shape.caches}
    in_window = pages_for(shape.window) + 1 if shape.window else 0
    budget = room.fit(budget) if room else budget

    def begin() -> Wave:
        return Wave({window: Reach(window or math.inf) for window in windows})

    def overflows(pages: int) -> bool:
        windowed = wave.windowed_pages + min(pages, in_window)
        return room is not None and (
            wave.pages + pages > room.pages or windowed > (room.windowed_pages or math.inf)
        )

    wave = begin()
    for span in workload.on(shape).spans:
        decoded = span.held(shape.context) - span.tokens
        whole = (span.tokens - 1) // PAGE_SIZE  # pages that its samples share
        own = pages_for(span.tokens + decoded) - whole
        for sample in range(span.samples):
            shared = span.tokens - 1 if sample else span.shared
            pages, cached = own + whole - shared // PAGE_SIZE, span.tokens - shared
            full = wave.sequences == budget.sequences or overflows(pages)
            if wave.sequences and (full or (not decoded and wave.computed >= budget.step_tokens)):
                yield wave
                wave = begin()
            if not wave.sequences:
                pages, cached = own + whole, span.tokens
            wave.pages += pages
            wave.windowed_pages += min(pages, in_window)
            wave.distinct += cached
            wave.sequences += 1
            wave.drawn += span.new_tokens > 0
            wave.computed += span.tokens - shared
            for reach in wave.reaches.values():
                reach.add(span.tokens, shared, cached, decoded, causal=shape.causal)
            wave.decoded += decoded
            wave.decode_steps = max(wave.decode_steps, decoded)
    if wave.sequences:
        yield wave
