"""One step of the engine as a plain value, and what a backend answers to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.choice import Candidate as Candidate
from rowmill.backends.choice import Choice as Choice
from rowmill.backends.weights import Floats
from rowmill.values import row_value

Ints = NDArray[np.int32]
Sums = NDArray[np.float64]


@row_value
class Edits:
    """Changes to one row of logits before a token is drawn, applied in the order of the fields."""

    penalised: Ints  # distinct tokens, divided by `penalty` if positive and multiplied otherwise
    penalty: float
    biased: Ints  # distinct tokens that gain `bias`; minus infinity bans one
    bias: Floats
    allowed: Ints | None  # a mask: bit t % 32 of word t // 32 lets token t through


@row_value
class Draw:
    """Asks for a next token.

    Temperature 0 takes the first of the likeliest. Otherwise min-p, top-k and top-p in turn each
    set a threshold, which tied tokens pass together, and `uniform` picks among the rest in token
    order.
    """

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    uniform: float = 0.0  # in [0, 1)
    alternatives: int = 0  # how many of the likeliest tokens to report
    edits: Edits | None = None
    min_p: float = 0.0  # as a share of the likeliest token's probability, after the temperature


@dataclass(frozen=True, slots=True)
class Probe:
    """Asks for the logits of a few tokens, which needs only their rows of the output head."""

    tokens: tuple[int, ...]
    normalised: bool = False  # asks for log-probabilities instead, which needs the whole head


@row_value
class Scores:
    """Answers a Probe. Unless it is normalised, only the differences between logits count."""

    logits: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Span:
    """Asks for the hidden states of the step's tokens `start` to `stop`, all of one sequence."""

    start: int
    stop: int
    layers: tuple[int, ...]  # layer k is the residual stream after k layers
    sums: Sums  # [layers, hidden], of the sequence's earlier tokens


@dataclass(frozen=True, slots=True)
class Pooled:
    """Answers a Span."""

    sums: Sums  # the span's, with its tokens' states added
    last: Floats  # [layers, hidden]: its last token's states

    @classmethod
    def before(cls, span: Span) -> "Pooled":
        """The answer as it stands before any token, for a backend to fill in."""
        return cls(span.sums.copy(), np.zeros(span.sums.shape, np.float32))


Query = Draw | Probe
Answer = Choice | Scores | Pooled


@dataclass(frozen=True, slots=True, eq=False)
class History:
    """A sample's tokens and their penalties, which apply before a Draw's edits.

    A sample has one for its whole life, and `tokens` grows between steps. So a backend that keeps
    the tokens on its device sends only the new ones.
    """

    tokens: Sequence[int]
    prompt: int  # how many of them are the prompt's
    repetition: float  # as `Edits.penalty`, for every token
    presence: float  # taken from each token that is in the output
    frequency: float  # and this for each time that it is


@dataclass(frozen=True, slots=True)
class QueryBatch:
    """A step's queries with no object made for each: the same one may stand in many rows."""

    queries: Sequence[Query]
    uniforms: Sequence[float] | Sums  # for each row, in place of its Draw's own
    histories: Mapping[int, History] = field(default_factory=dict)  # by row

    @classmethod
    def of(cls, queries: Sequence[Query]) -> "QueryBatch":
        return cls(queries, [query.uniform if type(query) is Draw else 0.0 for query in queries])


@dataclass(frozen=True, slots=True)
class AnswerBatch:
    """Answers each query and then each span, with no object for a Choice without alternatives."""

    tokens: list[int]  # for each query
    logprobs: list[float]
    others: dict[int, Answer]  # by row; these come before the two lists

    def __getitem__(self, row: int) -> Answer:
        return self.others.get(row) or Choice(self.tokens[row], self.logprobs[row])


@dataclass(frozen=True, slots=True)
class Paging:
    """The pages of the caches that have a window. The fields mean what a Step's do.

    These pages are numbered apart from the others. Where no query of the chunk can see a page, its
    entry in the table is 0, and that page may hold anything.
    """

    page_tables: Ints
    copy_from: Ints
    copy_to: Ints


@dataclass(frozen=True, slots=True)
class States:
    """Where each sequence's recurrent state is before its chunk, and where it is to be after.

    A chunk at position 0 starts from zeros. Several sequences may read one state. A state that is
    written is no other sequence's `before` or `after`, so the sequences can run in any order.
    """

    before: Ints  # [sequences]
    after: Ints  # [sequences]


@dataclass(frozen=True, slots=True)
class Step:
    """A chunk of each of several sequences, laid end to end with no padding.

    Position p of a sequence lives in slot page_table[p // page_size] * page_size + p % page_size.
    Each layer writes the keys and values of all its tokens, then makes the copies, then attends:
    so a sequence may read, or copy, what another writes in the same step. Sequences that share a
    prefix have the same pages at the start of their tables.
    """

    tokens: Ints  # [tokens]
    positions: Ints  # [tokens], consecutive within a sequence
    starts: Ints  # [sequences + 1]: sequence s owns tokens starts[s] to starts[s + 1]
    page_tables: Ints  # [sequences, most pages]; the unused tail of a row is 0
    adapters: Ints  # [sequences]: an index into the adapters given to `load`
    copy_from: Ints  # [copies] slots; none of them is in `copy_to`
    copy_to: Ints  # [copies] slots
    outputs: Ints  # [queries], rising: the tokens that need logits
    queries: tuple[Query, ...]
    # Only for a backend that `overlaps`. For each i, tokens[i] is not known yet: it is the one that
    # the previous step chose for its query number carried[i].
    carried: Ints | None = None
    spans: tuple[Span, ...] = ()
    # With no outputs, a step may stop after this many layers, and cache nothing for the others.
    depth: int | None = None
    windowed: Paging | None = None  # with None, caches that have a window use the fields above
    states: States | None = None  # if the network has recurrent layers
    long: NDArray[np.bool_] | None = None  # [sequences]: which use `Attention.long_rope`

    def pools(self, layer: int) -> bool:
        """Whether a span asks for that layer or a later one."""
        return any(max(span.layers) >= layer for span in self.spans)
