"""A job as lengths of prompts, and the groups in which an engine takes them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rowmill.backends.protocol import PAGE_SIZE
from rowmill.engine.prefix_tree import common_length
from rowmill.engine.request import Request
from rowmill.engine.scheduler import Budget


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
class Wave:
    """Sequences that are in flight together. Each count is a sum over them."""

    sequences: int = 0
    drawn: int = 0  # of them, those that need the whole output head
    computed: int = 0  # prompt tokens
    pairs: int = 0  # of a computed prompt token and a token that it attends to
    lengths: int = 0  # prompt tokens, shared or not
    distinct: int = 0  # prompt tokens in the cache
    pages: int = 0  # when the last token is written
    decoded: int = 0  # tokens after each sequence's first
    decode_steps: int = 0  # that the longest takes


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def waves(workload: Workload, budget: Budget, context: int, most_pages: int) -> Iterator[Wave]:
    """Each wave is as large as the step's budget and the cache allow."""
    wave = Wave()
    for span in workload.spans:
        decoded = span.held(context) - span.tokens
        whole = (span.tokens - 1) // PAGE_SIZE  # pages that its samples share
        own = pages_for(span.tokens + decoded) - whole
        for sample in range(span.samples):
            shared = span.tokens - 1 if sample else span.shared
            pages = own + whole - shared // PAGE_SIZE
            full = wave.sequences == budget.sequences or wave.pages + pages > most_pages
            if wave.sequences and (full or (not decoded and wave.computed >= budget.step_tokens)):
                yield wave
                wave = Wave()
            wave.pages += pages if wave.sequences else own + whole
            wave.distinct += span.tokens - shared if wave.sequences else span.tokens
            wave.sequences += 1
            wave.drawn += span.new_tokens > 0
            wave.computed += span.tokens - shared
            wave.pairs += (span.tokens * (span.tokens + 1) - shared * (shared + 1)) // 2
            wave.lengths += span.tokens
            wave.decoded += decoded
            wave.decode_steps = max(wave.decode_steps, decoded)
    if wave.sequences:
        yield wave
