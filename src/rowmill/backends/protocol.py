"""What an architecture asks of a backend, and what the engine asks of one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar, runtime_checkable

from rowmill.backends.split import CacheSplit
from rowmill.backends.step import Answer, AnswerBatch, QueryBatch, Step
from rowmill.backends.weights import (
    Attention,
    Experts,
    Linear,
    LowRank,
    Norm,
    Recurrence,
    Table,
    Vector,
    Weight,
    WeightSource,
)

PAGE_SIZE = 16  # tokens in a page of the cache

T = TypeVar("T")
Adapter = Mapping[str, LowRank]  # by the name of a Part; the base model is the empty adapter


class Ops(Protocol[T]):
    """The operations of one step, on a backend's own [rows, width] tensors."""

    def embed(self, tokens: Table, positions: Table | None = None) -> T: ...

    def linear(self, x: T, weight: Linear, *, norm: Norm | None = None, add: T | None = None) -> T:
        """add + activation(norm(x) @ weight.T + bias + each row's adapter). May overwrite `add`."""

    def attend(self, qkv: T, attention: Attention, *, outputs_only: bool = False) -> T:
        """Cache every token's key and value; attend for them all, or for the step's outputs.

        A `borrowed` attention caches nothing, so its input has only the rows that it attends for.
        """

    def outputs(self, x: T) -> T:
        """The rows of the step's outputs."""

    def tap(self, x: T, layer: int) -> bool:
        """Show the residual stream after `layer` layers to the step's spans. False ends the pass.

        If a step pools layer `Shape.narrow_from` or a later one, `outputs` and `outputs_only` keep
        every token.
        """

    def normalise(
        self, x: T, norm: Norm, *, add: T | None = None, scale: Vector | None = None
    ) -> T:
        """(add + norm(x)) * scale[0], over each run of `norm.size` values. May overwrite `add`."""

    def gate(self, x: T, gates: T, first: int, count: int) -> T:
        """x * gates[:, first : first + count], where count is x's width or 1. May overwrite x."""

    def route(self, x: T, experts: Experts, *, norm: Norm, add: T | None = None) -> T:
        """add + experts(norm(x)). May overwrite `add`, which may be x."""

    def recur(self, x: T, recurrence: Recurrence) -> T:
        """Run each sequence's chunk from its state in `Step.states`, and store the new state."""


@dataclass(frozen=True)
class LayerCache:
    """A token has a key and a value for each of `kv_heads`."""

    kv_heads: int
    head_size: int
    window: int | None = None  # no query reads further back

    @property
    def values(self) -> int:
        return 2 * self.kv_heads * self.head_size


@dataclass(frozen=True)
class LayerState:
    """The shapes of what a recurrent layer keeps for a sequence, in float32 at any precision."""

    history: tuple[int, int]  # the convolution's
    memory: tuple[int, int, int]

    @property
    def values(self) -> int:
        return math.prod(self.history) + math.prod(self.memory)


@dataclass(frozen=True)
class Shape:
    """The sizes that memory and time follow from. Where layers differ, heads are the largest."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    caches: tuple[LayerCache, ...] = ()  # by `Attention.layer`; by default one for every layer
    states: tuple[LayerState, ...] = ()  # by a Recurrence's `layer`
    causal: bool = True  # an encoder's sequence is one chunk, and shares nothing
    borrowing_layers: int = 0  # at the end: they cache nothing, so only the outputs need them
    stream_scale: float = 1.0  # the model's hidden states are the residual stream times this
    long_after: int | None = None  # a sequence of more tokens has LongRoPE's long frequencies

    def __post_init__(self) -> None:
        if not self.caches:
            alike = (LayerCache(self.kv_heads, self.head_size),) * self.layers
            object.__setattr__(self, "caches", alike)

    @property
    def narrow_from(self) -> int:
        """The first layer, counted from 1, whose result has only the outputs' rows."""
        return self.layers - self.borrowing_layers

    @property
    def window(self) -> int | None:
        """The widest of the caches that have one."""
        return max((cache.window for cache in self.caches if cache.window), default=None)

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent states."""
        return 4 * sum(state.values for state in self.states)


class Network(Protocol):
    """An architecture. `forward` never looks at a tensor, so a backend may record and replay it."""

    shape: Shape
    weights: Sequence[Weight]  # all of them, the next two included

    @property
    def final_norm(self) -> Norm | None:
        """An encoder has none, since each of its layers ends in a norm."""

    @property
    def head(self) -> Linear | None:
        """An encoder has none, so its steps have spans and no queries."""

    def forward(self, ops: Ops[T]) -> T:
        """The residual stream of the step's outputs, before `final_norm` and `head`."""


def output_of(network: Network) -> tuple[Norm, Linear]:
    """The final norm and the head of a network that is no encoder."""
    assert network.final_norm and network.head
    return network.final_norm, network.head


class Backend(Protocol):
    """Owns one model's weights and the cache's memory. The scheduler says which page holds what."""

    description: str  # says which path runs, such as "cpu (avx2, int8)"
    precision: str
    page_size: int
    overlaps: bool  # it is an OverlappingBackend, whose device works while the host goes on

    def load(
        self, network: Network, source: WeightSource, adapters: Sequence[Adapter] = ({},)
    ) -> None: ...

    @property
    def page_bytes(self) -> int:
        """The memory that a page takes, over all layers."""

    def open_cache(self, limit_bytes: int | None, step_tokens: int, sequences: int) -> int:
        """Return how many pages may be used, given the largest step. None leaves it to us."""

    def run(self, step: Step) -> Callable[[], list[Answer]]:
        """Start a step. Calling the result waits for it, and answers each query, then each span."""

    def read_pages(self, pages: Sequence[int], tokens: int) -> bytes:
        """`page_bytes` for each page, in the backend's own layout; zeros past `tokens` tokens."""

    def write_pages(self, pages: Sequence[int], data: bytes) -> None: ...

    def close(self) -> None: ...


Ask = Callable[[QueryBatch], Callable[[], AnswerBatch]]


class OverlappingBackend(Protocol):
    """What a backend adds if it `overlaps`. Its device does things in the order of the calls."""

    favours_decoding: bool  # a step that only decodes costs the host far less than any other

    def start(self, step: Step) -> Ask:
        """Start a step's layers, leaving `Step.queries` aside. It may have `carried` tokens.

        Call the result with the queries before the next `start`. That starts the head and the
        sampler, and returns a call that waits for the answers.
        """


class StatefulBackend(Protocol):
    """What a backend adds if it runs recurrent layers."""

    def open_states(self, limit_bytes: int | None, most: int) -> int:
        """Return how many states may be used: `most`, or as many as fit. Precedes `open_cache`.

        Each takes `Shape.state_bytes`. With None, they get half of what the cache would have.
        """


@runtime_checkable
class WindowedBackend(Protocol):
    """What a backend adds if it obeys `Step.windowed`. Without it, no page is freed early."""

    def open_split_cache(
        self, limit_bytes: int | None, step_tokens: int, sequences: int
    ) -> CacheSplit:
        """In place of `open_cache`, for a network with a window. See `split_cache`."""
