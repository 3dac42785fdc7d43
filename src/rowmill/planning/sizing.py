"""The memory that one replica takes, part by part."""

from dataclasses import dataclass, replace
from functools import cached_property

from rowmill.backends.cpu import footprint
from rowmill.backends.protocol import PAGE_SIZE, Network
from rowmill.backends.weights import Table
from rowmill.engine.budget import step_budget
from rowmill.engine.scheduler import Budget
from rowmill.engine.settings import EngineSettings
from rowmill.planning.subject import layer_linears, parameters

WIDTHS = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}  # bytes a weight, widest first

# What the libraries take, whatever the model.
COMMAND_BYTES = 25 * 10**6  # the process that reads and writes rows
_WORKER_BYTES = 45 * 10**6  # Python, NumPy and the engine
_VOCABULARY_ENTRY_BYTES = 600  # in the tokenizer, with its merge
_TORCH_BYTES = 300 * 10**6
_CUDA_BYTES = 500 * 10**6  # a context, with its kernels


@dataclass(frozen=True)
class Replica:
    network: Network
    settings: EngineSettings  # with a backend and a precision

    @property
    def precision(self) -> str:
        assert self.settings.precision is not None
        return self.settings.precision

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
        if backend == "cpu" and WIDTHS[precision] == 2:
            backend = "torch"
        elif backend == "reference" and precision != "float32":
            backend = "cpu" if precision == "int8" else "torch"
        elif backend == "torch" and precision == "int8" and not self.on_gpu:
            backend = "cpu"
        return Replica(self.network, replace(self.settings, backend=backend, precision=precision))

    @cached_property
    def weights_bytes(self) -> int:
        if self.mapped:
            return footprint.weights_bytes(self.network, self.precision)
        values, head = parameters(self.network), self.network.head
        if head and head.tied and self.settings.backend == "reference":
            values += head.outputs * head.inputs
        if self.precision == "int8":  # PyTorch keeps embeddings as wide as activations
            tables = (w for w in self.network.weights if isinstance(w, Table))
            values += sum(table.rows * table.width for table in tables) * (self._value_bytes - 1)
        return values * WIDTHS[self.precision]

    @cached_property
    def page_bytes(self) -> int:
        shape = self.network.shape
        if self.mapped:
            return footprint.page_bytes(shape, self.precision)
        return PAGE_SIZE * shape.layers * 2 * shape.kv_heads * shape.head_size * self._value_bytes

    def scratch_bytes(self, step_tokens: int, sequences: int) -> int:
        """For a step of that many tokens, of which `sequences` need logits."""
        if self.mapped:
            return footprint.scratch_bytes(self.network, step_tokens, sequences)
        shape = self.network.shape
        widest = max(linear.outputs for linear in layer_linears(self.network))
        # The widest product and its activation, beside the residual stream and its normed copies;
        # then logits in float32, with the sampler's working copies.
        activations = step_tokens * (2 * widest + 4 * shape.hidden) * self._value_bytes
        return activations + sequences * shape.vocabulary * 4 * 4

    @property
    def runtime_bytes(self) -> int:
        if self.on_gpu:
            return _CUDA_BYTES
        torch = _TORCH_BYTES if self.settings.backend in ("torch", "transformers") else 0
        return _WORKER_BYTES + _VOCABULARY_ENTRY_BYTES * self.network.shape.vocabulary + torch

    @property
    def _value_bytes(self) -> int:
        """Of activations and the cache, on the backends other than `cpu`."""
        return (2 if self.on_gpu else 4) if self.precision == "int8" else WIDTHS[self.precision]
