"""The `torch` backend: one replica on one device."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rowmill.backends.features import check_features
from rowmill.backends.memory import default_cache_bytes
from rowmill.backends.protocol import PAGE_SIZE, Adapter, Network, Shape, output_of
from rowmill.backends.step import Answer, Step
from rowmill.backends.torch.cache import KVCache
from rowmill.backends.torch.devices import Device, activation_type, is_out_of_memory, open_device
from rowmill.backends.torch.fused import why_no_triton
from rowmill.backends.torch.graphs import Graphs, carry
from rowmill.backends.torch.layout import lay_out, only_decodes
from rowmill.backends.torch.ops import TorchOps
from rowmill.backends.torch.parameters import DeviceWeights
from rowmill.backends.torch.plain import PlainKernels
from rowmill.backends.torch.pooling import Pooler
from rowmill.backends.torch.queries import answer_queries
from rowmill.backends.torch.staging import Tensors
from rowmill.backends.torch.warmup import worst_steps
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
        self.precision = precision
        self.page_size = page_size
        self.overlaps = self._device.queued
        self.description = f"torch ({precision})"
        if threads:
            torch.set_num_threads(threads)

    def load(
        self, network: Network, source: WeightSource, adapters: Sequence[Adapter] = ({},)
    ) -> None:
        check_features(network, "torch")
        self._final_norm, self._head = output_of(network)
        place, int8 = self._device.place, self.precision == "int8"
        self._network, self._adapters = network, len(adapters)
        try:
            with self._on_device():
                self._kernels = self._choose_kernels(network.shape)
                self._parameters = DeviceWeights(
                    network, source, adapters, place, self._dtype, int8=int8
                )
                self._cache = KVCache(network.shape, self.page_size, place, self._dtype)
        except DeviceMemoryError as error:
            raise self._too_large("The model's weights do not fit") from error
        graphs = "CUDA graphs" if self._device.queued else "no graphs"
        self.description = f"torch ({self._kernels.name}, {graphs}, {self.precision})"

    @property
    def page_bytes(self) -> int:
        return self._cache.page_bytes

    def open_cache(self, limit_bytes: int | None, step_tokens: int, sequences: int) -> int:
        if not self._device.queued:
            return (limit_bytes or default_cache_bytes()) // self.page_bytes
        scratch = self._warm_up(step_tokens, sequences)
        with self._on_device():
            room = int(CACHE_SHARE * (self._device.free_bytes() - scratch))
        if limit_bytes and 0 < room < limit_bytes:
            name = self._device.name
            log.warning("%s has room for only %s bytes of --cache-memory.", name, f"{room:,}")
        useful = sequences * -(-self._network.shape.context // self.page_size) * self.page_bytes
        pages = min(room, limit_bytes or useful) // self.page_bytes
        if limit_bytes and limit_bytes < self.page_bytes:
            return 0
        while pages > 0:
            try:
                with self._on_device():
                    self._cache.resize(pages)
                return pages
            except DeviceMemoryError:  # another process took the memory first
                pages //= 2
        raise self._too_large("The model leaves no room for a cache")

    def run(self, step: Step) -> Callable[[], list[Answer]]:
        device, padded = self._device, self._device.queued and only_decodes(step)
        chosen = None if step.carried is None else self._chosen
        pooler = Pooler(device, step) if step.spans or step.depth else None
        narrows = not step.pools(self._network.shape.narrow_from)
        kept = (
            step if narrows else replace(step, outputs=np.arange(len(step.tokens), dtype=np.int32))
        )
        staged = lay_out(kept, self.page_size, self._kernels, padded=padded)
        with self._on_device():
            if not device.queued:
                self._grow_cache(int(step.page_tables.max()))
            if padded:
                hidden = self._graphs.run(self._forward, staged, chosen)[: len(step.queries)]
            else:
                sent = staged.send(device)
                carry(sent["rows"]["tokens"], chosen)
                hidden = self._forward(sent, pooler)
            if not narrows:
                hidden = hidden[device.upload(step.outputs)]
            pooled = pooler.download() if pooler else list
            adapters = step.adapters[step.starts.searchsorted(step.outputs, "right") - 1]
            head = self._parameters.matrices[self._head]
            pending = answer_queries(self._kernels, device, head, hidden, step.queries, adapters)
        self._chosen = pending.tokens
        return lambda: [*pending.wait(), *pooled()]

    def read_pages(self, pages: Sequence[int], tokens: int) -> bytes:
        with self._on_device():
            return self._cache.read(pages, tokens)

    def write_pages(self, pages: Sequence[int], data: bytes) -> None:
        with self._on_device():
            if not self._device.queued:
                self._grow_cache(max(pages))
            self._cache.write(pages, data)

    def close(self) -> None:
        with self._device.active():
            self._device.release()  # waits for a step that was started ahead
            self._graphs.clear()
            for name in ("_parameters", "_cache"):
                vars(self).pop(name, None)
            self._device.release()

    def _forward(self, step: Mapping[str, Tensors], pooler: Pooler | None = None) -> Tensor:
        ops = TorchOps(self._kernels, self._parameters, self._cache.memory, step, pooler)
        return ops.norm(self._network.forward(ops), self._final_norm)

    def _choose_kernels(self, shape: Shape) -> PlainKernels:
        triton = self._triton
        if triton is None and self._device.place.type == "cuda":
            if reason := why_no_triton(self._device.place, shape):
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
                self._cache.resize(1)
                self._cache.memory.zero_()
            for step in steps:
                self.run(step)()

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

    def _grow_cache(self, page: int) -> None:
        if page >= self._cache.pages:
            self._cache.resize(2 * (page + 1))

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with self._device.active():
            try:
                yield
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._device.release()
                self._graphs.clear()  # their pool is memory that no other step can use
                raise DeviceMemoryError(str(error).partition("\n")[0]) from None

    def _too_large(self, what: str) -> RefusedError:
        smaller = "" if self.precision == "int8" else "--precision int8, "
        return RefusedError(
            f"{what} in the free memory of {self._device.name}. "
            f"Use {smaller}a smaller model, or a device that no other program fills."
        )
