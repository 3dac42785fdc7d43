"""The `torch` backend: one replica on one device."""

import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rowmill.backends.memory import default_cache_bytes, states_that_fit
from rowmill.backends.protocol import PAGE_SIZE, Adapter, Ask, Network
from rowmill.backends.split import CacheSplit, most_windowed_pages, split_cache
from rowmill.backends.step import Answer, AnswerBatch, Draw, QueryBatch, Step
from rowmill.backends.torch.cache import KVCache, StateStore
from rowmill.backends.torch.devices import Device, activation_type, is_out_of_memory, open_device
from rowmill.backends.torch.fused import why_no_triton
from rowmill.backends.torch.graphs import Graphs, Inputs
from rowmill.backends.torch.layout import AttentionKind, lay_out, only_decodes, padded_rows
from rowmill.backends.torch.ops import TorchOps
from rowmill.backends.torch.parameters import DeviceWeights
from rowmill.backends.torch.plain import PlainKernels
from rowmill.backends.torch.pooling import Pooler
from rowmill.backends.torch.queries import OutputHead
from rowmill.backends.torch.warmup import worst_steps
from rowmill.backends.trace import Trace
from rowmill.backends.weights import WeightSource
from rowmill.errors import DeviceMemoryError, RefusedError

log = logging.getLogger(__name__)

# The KV cache's share of the memory left after warm-up. The rest is for graphs and fragmentation.
CACHE_SHARE = 0.9


class TorchBackend:
    """`triton` forces the Triton kernels on or off. By default they run wherever they can."""

    def __init__(
        self,
        device: str | Device,
        precision: str,
        threads: int | None = None,
        *,
        page_size: int = PAGE_SIZE,
        triton: bool | None = None,
    ) -> None:
        self._device = open_device(device) if isinstance(device, str) else device
        self._dtype = activation_type(self._device.name, precision)
        self._triton = triton
        self._graphs = Graphs(self._device)
        self._chosen: Tensor | None = None  # by the latest step, for each of its queries
        self._graph_sequences = 0  # the most that a graph has room for, if it does more than decode
        self.precision = precision
        self.page_size = page_size
        self.overlaps = self._device.queued
        self.description = f"torch ({precision})"
        if threads:
            torch.set_num_threads(threads)

    def load(
        self, network: Network, source: WeightSource, adapters: Sequence[Adapter] = ({},)
    ) -> None:
        trace = Trace.of(network)
        self._kinds = list(dict.fromkeys(map(AttentionKind.of, trace.attentions)))
        place, int8 = self._device.place, self.precision == "int8"
        self._network, self._adapters = network, len(adapters)
        try:
            with self._on_device():
                self._kernels = self._choose_kernels()
                self._parameters = DeviceWeights(
                    network, source, adapters, place, self._dtype, int8=int8
                )
                self._cache = KVCache(network.shape, self.page_size, place, self._dtype)
                self._states = StateStore(network.shape, place)
                self._head = None
                if head := network.head:
                    matrix = self._parameters.matrices[head]
                    self._head = OutputHead(self._kernels, self._device, matrix, head.soft_cap)
        except DeviceMemoryError as error:
            raise self._too_large("The model's weights do not fit") from error
        self._graphed = self._device.queued and network.shape.causal  # an encoder never decodes
        if self._graphed and trace.mixtures and not self._kernels.captures_experts:
            log.warning("Without Triton, experts run without CUDA graphs. Decoding will be slower.")
            self._graphed = False
        self.favours_decoding = self._graphed and not (
            all(map(self._kernels.captures_prompts, self._kinds)) and not network.shape.states
        )
        kernels, graphs = self._kernels.name, "CUDA graphs" if self._graphed else "no graphs"
        if lacking := self._kernels.lacks(trace):
            kernels += f" with plain {' and '.join(lacking)}"
        self.description = f"torch ({kernels}, {graphs}, {self.precision})"

    @property
    def page_bytes(self) -> int:
        return self._cache.page_bytes

    def open_states(self, limit_bytes: int | None, most: int) -> int:
        size = self._network.shape.state_bytes
        if not self._device.queued:
            return min(most, states_that_fit(limit_bytes, size))
        if limit_bytes is not None and limit_bytes < size:
            return 0
        with self._on_device():
            room = int(CACHE_SHARE * self._device.free_bytes()) // 2
        count = min(most, (room if limit_bytes is None else min(room, limit_bytes)) // size)
        while count > 0:
            try:
                with self._on_device():
                    self._states.grow(count)
                return count
            except DeviceMemoryError:  # another process took the memory first
                count //= 2
        raise self._too_large("The model leaves no room for a recurrent state")

    def open_cache(self, limit_bytes: int | None, step_tokens: int, sequences: int) -> int:
        def alike(size: int) -> CacheSplit:
            return CacheSplit(size // self.page_bytes, size // self.page_bytes)

        return self._open(alike, limit_bytes, step_tokens, sequences).pages

    def open_split_cache(
        self, limit_bytes: int | None, step_tokens: int, sequences: int
    ) -> CacheSplit:
        window = self._network.shape.window or 0
        most = most_windowed_pages(window, self.page_size, step_tokens, sequences)

        def split(size: int) -> CacheSplit:
            return split_cache(size, self.page_bytes, self._cache.windowed_bytes, most)

        return self._open(split, limit_bytes, step_tokens, sequences)

    def run(self, step: Step) -> Callable[[], list[Answer]]:
        wait = self.start(step)(QueryBatch.of(step.queries))
        return lambda: list(map(wait().__getitem__, range(len(step.queries) + len(step.spans))))

    def start(self, step: Step) -> Ask:
        device, padded = self._device, self._can_pad(step)
        pooler = Pooler(device, step) if step.spans or step.depth else None
        narrows = not step.pools(self._network.shape.narrow_from)
        kept = (
            step if narrows else replace(step, outputs=np.arange(len(step.tokens), dtype=np.int32))
        )
        staged = lay_out(
            kept, self._kernels, self._kinds, padded=padded, most_sequences=self._graph_sequences
        )

        def carry(inputs: Inputs) -> None:
            """Carried tokens were sent as indices into those that the step before chose."""
            if step.carried is not None and self._chosen is not None:
                tokens = inputs["rows"]["tokens"][: len(step.carried)]
                tokens.copy_(self._chosen.index_select(0, tokens))

        with self._on_device():
            if not device.queued:
                self._grow_memory(step)
            if padded:
                rows = padded_rows(len(step.tokens))
                hidden = self._graphs.run(self._forward, rows, staged, carry)[0]
                hidden = hidden[: len(step.outputs)]
            else:
                carry(inputs := staged.send(device))
                (hidden,) = self._forward(inputs, pooler)
            pooled = pooler.download() if pooler else list
            if self._head and not narrows:
                hidden = hidden[device.upload(step.outputs)]
        return partial(self._ask, step, hidden, pooled)

    def read_pages(self, pages: Sequence[int], tokens: int) -> bytes:
        with self._on_device():
            return self._cache.read(pages, tokens)

    def write_pages(self, pages: Sequence[int], data: bytes) -> None:
        with self._on_device():
            if not self._device.queued:
                self._cache.reach(max(pages), max(pages))
            self._cache.write(pages, data)

    def close(self) -> None:
        with self._device.active():
            self._device.release()  # waits for a step that was started ahead
            self._graphs.clear()
            for name in ("_parameters", "_cache", "_states", "_head"):
                vars(self).pop(name, None)
            self._device.release()

    def _can_pad(self, step: Step) -> bool:
        if not self._graphed or step.spans or step.depth:
            return False
        fits = max(len(step.adapters), len(step.outputs)) <= self._graph_sequences
        return only_decodes(step) or (fits and not self.favours_decoding)

    def _forward(self, inputs: Inputs, pooler: Pooler | None = None) -> tuple[Tensor]:
        ops = TorchOps(self._kernels, self._parameters, self._cache, self._states, inputs, pooler)
        x, norm = self._network.forward(ops), self._network.final_norm
        if (picked := inputs["rows"].get("picked")) is not None:
            x = x.index_select(0, picked)
        return (ops.norm(x, norm).to(self._dtype) if norm else x,)

    def _ask(
        self, step: Step, hidden: Tensor, pooled: Callable[[], Sequence[Answer]], batch: QueryBatch
    ) -> Callable[[], AnswerBatch]:
        pending, adapters = None, None
        if self._head and batch.queries:
            if self._adapters > 1 and step.adapters.any():
                adapters = step.adapters[step.starts.searchsorted(step.outputs, "right") - 1]
            with self._on_device():
                graphs = self._graphs if self._graphed else None
                pending = self._head.answer(hidden, batch, adapters, graphs)
            self._chosen = pending.tokens

        def wait() -> AnswerBatch:
            answers = pending.wait() if pending else AnswerBatch([], [], {})
            answers.others.update(enumerate(pooled(), len(batch.queries)))
            return answers

        return wait

    def _open(
        self,
        divide: Callable[[int], CacheSplit],
        limit_bytes: int | None,
        step_tokens: int,
        sequences: int,
    ) -> CacheSplit:
        """On a GPU, warms up and takes the cache's memory. `divide` turns bytes into pages."""
        if not self._device.queued:
            return divide(limit_bytes or default_cache_bytes())
        self._graph_sequences = padded_rows(sequences)
        scratch = self._warm_up(step_tokens, sequences)
        with self._on_device():
            room = int(CACHE_SHARE * (self._device.free_bytes() - scratch))
        if limit_bytes and 0 < room < limit_bytes:
            name = self._device.name
            log.warning("%s has room for only %s bytes of --cache-memory.", name, f"{room:,}")
        if limit_bytes and not divide(limit_bytes).windowed_pages:
            return CacheSplit(0, 0)
        useful = sequences * -(-self._network.shape.context // self.page_size)
        size = min(room, limit_bytes or room)
        while (split := divide(size)).windowed_pages > 0:
            if not limit_bytes:
                split = CacheSplit(min(split.pages, useful), min(split.windowed_pages, useful))
            try:
                with self._on_device():
                    self._cache.resize(split.pages, split.windowed_pages)
                return split
            except DeviceMemoryError:  # another process took the memory first
                size //= 2
        raise self._too_large("The model leaves no room for a cache")

    def _choose_kernels(self) -> PlainKernels:
        triton, shape = self._triton, self._network.shape
        if triton is None and self._device.place.type == "cuda":
            if reason := why_no_triton(self._device.place):
                log.warning("Running plain PyTorch operations, which are slower: %s", reason)
            triton = reason is None
        if not triton:
            return PlainKernels(shape, self.page_size)
        from rowmill.backends.torch.fused.kernels import TritonKernels

        return TritonKernels(shape, self.page_size, self._device.processors)

    def _warm_up(self, step_tokens: int, sequences: int) -> int:
        """The memory that the largest step takes, or the largest that fits at all."""

        def run_all(steps: list[Step]) -> None:
            with self._on_device():
                self._cache.resize(1, 1)
                for layer in self._cache.layers:
                    layer.zero_()
            # A graph keeps its memory, so the largest are captured first: each at its second run.
            for step in filter(self._can_pad, steps[:2]):
                bare = replace(step, queries=(Draw(1.0, top_k=2),) * len(step.queries))
                self.run(bare)()
                self.run(bare)()
            graphed, self._graphed = self._graphed, False
            try:
                for step in steps:
                    self.run(step)()
            finally:
                self._graphed = graphed

        shape = self._network.shape
        while step_tokens:
            steps = worst_steps(shape, self.page_size, step_tokens, sequences, self._adapters)
            try:
                with self._device.active():
                    return self._device.peak_bytes(partial(run_all, steps))
            except DeviceMemoryError:
                step_tokens, sequences = step_tokens // 2, max(1, sequences // 2)
            finally:
                self._graphs.clear()
        raise self._too_large("The model leaves no room for a step")

    def _grow_memory(self, step: Step) -> None:
        windowed = step.windowed or step
        self._cache.reach(int(step.page_tables.max()), int(windowed.page_tables.max()))
        if step.states:
            self._states.reach(int(step.states.after.max()))

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with self._device.active():
            try:
                yield
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                # These frames hold the failed step's tensors. From Python 3.12 they are in a
                # reference cycle, so they would still fill the device when the step is tried again.
                traceback.clear_frames(error.__traceback__)
                self._device.release()
                self._graphs.clear()  # their pool is memory that no other step can use
                raise DeviceMemoryError(str(error).partition("\n")[0]) from None

    def _too_large(self, what: str) -> RefusedError:
        smaller = "" if self.precision == "int8" else "--precision int8, "
        return RefusedError(
            f"{what} in the free memory of {self._device.name}. "
            f"Use {smaller}a smaller model, or a device that no other program fills."
        )
