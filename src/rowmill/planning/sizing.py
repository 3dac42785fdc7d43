"""The memory that one replica takes, part by part."""

from dataclasses import dataclass, replace
from functools import cached_property

from rowmill.backends.cpu import footprint
from rowmill.backends.cpu.narrowing import BLOCK_PRECISIONS
from rowmill.backends.protocol import PAGE_SIZE, LayerCache, Network
from rowmill.backends.stored import StoredSource
from rowmill.backends.trace import Trace
from rowmill.backends.weights import Linear, Norm, Table, Vector, Weight
from rowmill.engine.budget import step_budget
from rowmill.engine.plan import Budget
from rowmill.engine.settings import CPU_ONLY, STORED, WIDTHS, EngineSettings
from rowmill.planning.caching import CacheSizes
from rowmill.planning.subject import parameters

_FEWEST_FOR_INT4 = 3 * 10**9  # parameters

# What the libraries take, whatever the model.
COMMAND_BYTES = 25 * 10**6  # the process that reads and writes rows
_WORKER_BYTES = 45 * 10**6  # Python, NumPy and the engine
_VOCABULARY_ENTRY_BYTES = 600  # in the tokenizer, with its merge
_TORCH_BYTES = 300 * 10**6
_CUDA_BYTES = 500 * 10**6  # a context, with its kernels
_SCAN_BLOCK = 64  # tokens, as in the torch backend


@dataclass(frozen=True)
class Replica:
    network: Network
    settings: EngineSettings  # with a backend and a precision
    source: StoredSource | None = None  # a GGUF file, whose blocks may be kept

    @property
    def precision(self) -> str:
        assert self.settings.precision is not None
        return self.settings.precision

    @property
    def spelled_precision(self) -> str:
        return "its own blocks" if self.precision == STORED else self.precision

    @property
    def on_gpu(self) -> bool:
        return self.settings.device != "cpu"

    @property
    def mapped(self) -> bool:
        """Whether the weights are a mapped file, which the workers of one machine share."""
        return self.settings.backend == "cpu"

    @property
    def budget(self) -> Budget:
        return step_budget(self.settings)

    def at(self, precision: str) -> "Replica":
        """The same on the backend that this precision would run on."""
        backend = self.settings.backend
        if precision in CPU_ONLY:
            backend = "cpu"
        elif backend == "cpu" and WIDTHS[precision] == 2:
            backend = "torch"
        elif backend == "reference" and precision != "float32":
            backend = "cpu" if precision == "int8" else "torch"
        elif backend == "torch" and precision == "int8" and not self.on_gpu:
            backend = "cpu"
        return replace(self, settings=replace(self.settings, backend=backend, precision=precision))

    @cached_property
    def weights_bytes(self) -> int:
        if self.mapped:
            return footprint.weights_bytes(self.network, self.precision, self.source)
        routers = {experts.router for experts in Trace.of(self.network).mixtures}
        return sum(self._bytes_of(w, router=w in routers) for w in self.network.weights)

    @property
    def bytes_a_weight(self) -> float:
        if self.precision in BLOCK_PRECISIONS:
            return self.weights_bytes / parameters(self.network)
        return WIDTHS[self.precision]

    @property
    def has_int4(self) -> bool:
        return not self.on_gpu and self.settings.backend != "transformers"

    @property
    def cautions(self) -> list[str]:
        if self.precision != "int4" or parameters(self.network) >= _FEWEST_FOR_INT4:
            return []
        return [
            f"Models of under {_FEWEST_FOR_INT4 // 10**9} billion parameters take int4 badly: "
            "check its answers with rowmill eval."
        ]

    @cached_property
    def cache(self) -> CacheSizes:
        shape = self.network.shape
        sizes = [self.layer_page_bytes(own) for own in shape.caches]
        freed = [self.layer_page_bytes(c) for c in shape.caches if c.window and not shape.states]
        state_bytes = footprint.state_bytes(shape) if self.mapped else shape.state_bytes
        return CacheSizes(shape, self.budget, sum(sizes), sum(freed), state_bytes)

    def layer_page_bytes(self, cache: LayerCache) -> int:
        if not self.mapped:
            return PAGE_SIZE * cache.values * self._value_bytes
        return footprint.page_bytes(replace(self.network.shape, caches=(cache,)), self.precision)

    def scratch_bytes(self, step_tokens: int, sequences: int) -> int:
        """For a step of that many tokens, of which `sequences` need logits."""
        if self.mapped:
            return footprint.scratch_bytes(self.network, step_tokens, sequences)
        # Logits are in float32, beside the sampler's working copies.
        logits = self.network.head.outputs * 4 * 4 if self.network.head else 0
        return step_tokens * self._token_scratch_bytes + sequences * logits

    @cached_property
    def _token_scratch_bytes(self) -> int:
        """Of the widest operation, beside the residual stream and its normed copies."""
        trace, hidden = Trace.of(self.network), self.network.shape.hidden
        # A product and its activation. A token has those for each of its experts, and three copies.
        widths = [2 * w.outputs for w in trace.weights if isinstance(w, Linear)]
        widths += [m.active * (2 * m.experts[0].up.outputs + 3 * hidden) for m in trace.mixtures]
        # In float32: a convolution's inputs and results, then a head's copies of its queries, keys
        # and values, and of its row in a block's matrices.
        scans = [
            4 * own.convolution.history[1] + 4 * own.memory[0] * (sum(own.memory[1:]) + _SCAN_BLOCK)
            for own in trace.recurrences
        ]
        widest = max(max(widths) * self._value_bytes, 4 * max(scans, default=0))
        return widest + 4 * hidden * self._value_bytes

    def _bytes_of(self, weight: Weight, *, router: bool) -> int:
        """On the backends other than `cpu`. Embeddings and biases are as wide as activations."""
        if isinstance(weight, Vector):
            return 4 * weight.size
        if isinstance(weight, Norm):
            return 4 * weight.size * (1 + weight.centred)
        if isinstance(weight, Table):
            return weight.rows * weight.width * self._value_bytes
        if router:
            return 4 * weight.outputs * (weight.inputs + weight.bias)
        if weight.tied and self.settings.backend != "reference":
            return 0
        beside = weight.bias + (self.precision == "int8")  # a row's bias and its scale
        width = int(WIDTHS[self.precision])
        return weight.outputs * (weight.inputs * width + beside * self._value_bytes)

    @property
    def runtime_bytes(self) -> int:
        if self.on_gpu:
            return _CUDA_BYTES
        torch = _TORCH_BYTES if self.settings.backend in ("torch", "transformers") else 0
        return _WORKER_BYTES + _VOCABULARY_ENTRY_BYTES * self.network.shape.vocabulary + torch

    @property
    def _value_bytes(self) -> int:
        """Of activations and the cache, on the backends other than `cpu`."""
        if self.precision == "int8":
            return 2 if self.on_gpu else 4
        return int(WIDTHS[self.precision])
