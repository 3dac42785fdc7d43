"""What an architecture asks of a backend, and what the engine asks of one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from rowmill.backends.step import Answer, Step
from rowmill.backends.weights import Attention, Linear, LowRank, Norm, Table, Weight, WeightSource

PAGE_SIZE = 16  # tokens in a page of the cache

T = TypeVar("T")
Adapter = Mapping[str, LowRank]  # by the name of a Part; the base model is the empty adapter


class Ops(Protocol[T]):
    """The operations of one step, on a backend's own [rows, width] tensors."""

    def embed(self, tokens: Table, positions: Table | None = None) -> T: ...

    def linear(self, x: T, weight: Linear, *, norm: Norm | None = None, add: T | None = None) -> T:
        """add + activation(norm(x) @ weight.T + bias + each row's adapter). May overwrite `add`."""

    def attend(self, qkv: T, attention: Attention, *, outputs_only: bool = False) -> T:
        """Cache every token's key and value; attend for them all, or for the step's outputs."""

    def outputs(self, x: T) -> T:
        """The rows of the step's outputs."""

    def tap(self, x: T, layer: int) -> bool:
        """Show the residual stream after `layer` layers to the step's spans. False ends the pass.

        In a step that pools the last layer, `outputs` and `outputs_only` keep every token.
        """


@dataclass(frozen=True)
class Shape:
    """The sizes that memory and time follow from."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int


class Network(Protocol):
    """An architecture. `forward` never looks at a tensor, so a backend may record and replay it."""

    shape: Shape
    weights: Sequence[Weight]  # all of them, the next two included
    final_norm: Norm
    head: Linear

    def forward(self, ops: Ops[T]) -> T:
        """The residual stream of the step's outputs, before `final_norm` and `head`."""


class Backend(Protocol):
    """Owns one model's weights and the cache's memory. The scheduler says which page holds what."""

    description: str  # says which path runs, such as "cpu (avx2, int8)"
    precision: str
    page_size: int
    overlaps: bool  # `run` returns before the work is done, and accepts `Step.carried`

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
