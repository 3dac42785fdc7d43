"""Hands a network and its weights to the extension, and then its steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from rowmill.backends.cpu import kernels
from rowmill.backends.cpu.contents import Contents, Packed
from rowmill.backends.cpu.formats import fastest_format
from rowmill.backends.cpu.narrowing import described
from rowmill.backends.cpu.packed import open_packed, pack_in_memory
from rowmill.backends.cpu.packing import Format, Matrix
from rowmill.backends.cpu.program import Program
from rowmill.backends.cpu.replay import load_program
from rowmill.backends.cpu.terms import PackedTerm, packed_term
from rowmill.backends.memory import default_cache_bytes, states_that_fit
from rowmill.backends.protocol import PAGE_SIZE, Adapter, Network
from rowmill.backends.split import MAX_PAGES, CacheSplit, most_windowed_pages, split_cache
from rowmill.backends.step import Answer, Candidate, Choice, Pooled, Probe, Query, Scores, Step
from rowmill.backends.weights import Floats, Linear, Weight, WeightSource
from rowmill.errors import DeviceMemoryError, RefusedError

MAX_HEAD_SIZE = 512
MAX_EXACT = 256  # tokens in a Probe; a wider one gets the same logits as a Draw
_ARITHMETIC = {"w8a8": " with 8-bit activations", "w16a16": " with 16-bit matrices"}
OPERATIONS = (
    "embedding",
    "rounding",
    "matmul",
    "caching",
    "attention",
    "routing",
    "recurrence",
    "head",
    "sampling",
)


@dataclass(frozen=True)
class Sharing:
    """Counts, since loading, the calls whose tasks were shared among threads. See csrc/pool.h."""

    barriers: int  # each such call ends in one
    thin: int  # the calls that had fewer tasks than threads
    seconds: float


class CpuBackend:
    """Without `on_disk`, weights are packed in memory at each load."""

    page_size = PAGE_SIZE
    overlaps = False

    def __init__(self, precision: str, threads: int, *, on_disk: bool = True) -> None:
        self._isa = kernels.instruction_set()
        self._threads = threads
        self._on_disk = on_disk
        self._mapped_bytes = 0
        self._model: Any = None
        self._weights: dict[Weight | None, Packed | None] = {}  # the model points into these
        self._terms: dict[Linear, list[PackedTerm | None]] = {}
        self.caches: list[str] = []  # the format of each layer's KV cache
        self.precision = precision
        self.description = self._described(fastest_format(precision))

    def load(
        self, network: Network, source: WeightSource, adapters: Sequence[Adapter] = ({},)
    ) -> None:
        if network.shape.head_size > MAX_HEAD_SIZE:
            raise RefusedError(
                f"The model's heads have {network.shape.head_size} values, and the cpu backend "
                f"takes up to {MAX_HEAD_SIZE}. Use --backend torch."
            )
        self.close()
        self._shape = network.shape
        contents = Contents.of(network, self.precision, source)
        self.description = self._described(contents.formats.layers)
        if contents.panels:
            self.description = f"cpu ({self._isa}, {described(self.precision, contents.panels)})"
        if self._on_disk:
            packed = open_packed(network, source, self.precision)
            self._mapped_bytes = contents.size
        else:
            packed = pack_in_memory(contents, source)
        self._weights = {None: None, **packed}  # type: ignore[dict-item]
        self._terms = {
            weight: [packed_term(weight, packed[weight], adapter) for adapter in adapters]
            for weight in network.weights
            if isinstance(weight, Linear)
        }
        wide = "float32" if self.precision == "float32" else "int16"
        self.caches = [wide] * len(network.shape.caches)
        for weight, attention in Program(network).projections().items():
            if isinstance(matrix := packed[weight], Matrix) and matrix.byte_cache:
                self.caches[attention.layer] = "int8"
        self._model = kernels.extension().Model(
            self._isa, self._threads, network.shape, self.caches, len(adapters)
        )
        load_program(self._model, network, self._weights, self._terms)
        self._head_row = lru_cache(4 * MAX_EXACT)(partial(_head_row, network.head, source))

    @property
    def page_bytes(self) -> int:
        return int(self._model.page_bytes())

    def open_cache(self, limit_bytes: int | None, step_tokens: int, sequences: int) -> int:
        limit = limit_bytes or default_cache_bytes(self._mapped_bytes)
        return min(MAX_PAGES, limit // self.page_bytes)

    def open_split_cache(
        self, limit_bytes: int | None, step_tokens: int, sequences: int
    ) -> CacheSplit:
        limit = limit_bytes or default_cache_bytes(self._mapped_bytes)
        most = most_windowed_pages(self._shape.window or 0, PAGE_SIZE, step_tokens, sequences)
        return split_cache(limit, self.page_bytes, self._model.windowed_bytes(), most)

    def open_states(self, limit_bytes: int | None, most: int) -> int:
        size = int(self._model.state_bytes())
        return min(most, states_that_fit(limit_bytes, size, self._mapped_bytes))

    def run(self, step: Step) -> Callable[[], list[Answer]]:
        exact = [self._exact_rows(query) for query in step.queries]
        pooled = [Pooled.before(span) for span in step.spans]
        try:
            answers: list[Answer] = self._model.run(step, exact, pooled, Choice, Candidate, Scores)
        except MemoryError as error:
            raise DeviceMemoryError("the system has no more to give") from error
        answers += pooled
        return lambda: answers

    def read_pages(self, pages: Sequence[int], tokens: int) -> bytes:
        data: bytes = self._model.read_pages(list(pages), tokens)
        return data

    def write_pages(self, pages: Sequence[int], data: bytes) -> None:
        self._model.write_pages(list(pages), np.frombuffer(data, np.uint8))

    def seconds(self) -> dict[str, float]:
        """The time that each kind of operation has taken since loading."""
        return dict(zip(OPERATIONS, self._model.seconds(), strict=True))

    def sharing(self) -> Sharing:
        return Sharing(*self._model.sharing())

    def close(self) -> None:
        self._model = None
        self._weights, self._terms = {}, {}

    def _described(self, format: Format) -> str:
        return f"cpu ({self._isa}, {self.precision}{_ARITHMETIC.get(format.name, '')})"

    def _exact_rows(self, query: Query) -> list[Floats]:
        """A label's row of the head errs the same way for every prompt, so it is not rounded."""
        if (
            isinstance(query, Probe)
            and self.precision != "float32"
            and len(query.tokens) <= MAX_EXACT
        ):
            return [self._head_row(token) for token in query.tokens]
        return []


def _head_row(head: Linear | None, source: WeightSource, token: int) -> Floats:
    if not head or not 0 <= token < head.outputs:
        raise IndexError(f"token {token} is not in the vocabulary")
    return source.rows(head, token, token + 1).copy()
