"""The backend in plain NumPy and float32: slow, short, and what the others are tested against."""

from collections.abc import Callable, Sequence

import numpy as np

from rowmill.backends.memory import default_cache_bytes
from rowmill.backends.protocol import PAGE_SIZE, Adapter, Network
from rowmill.backends.sampling import choose, probe
from rowmill.backends.step import Answer, Ints, Pooled, Probe, Step
from rowmill.backends.weights import Attention, Floats, Linear, Norm, Table, Weight, WeightSource


class Parameters:
    """A network's weights, whole and in float32."""

    def __init__(self, network: Network, source: WeightSource, adapters: Sequence[Adapter]) -> None:
        self.adapters = adapters
        self.values: dict[Weight, Floats] = {}
        self.biases: dict[Weight, Floats] = {}
        for weight in network.weights:
            if isinstance(weight, Table):
                self.values[weight] = source.rows(weight, 0, weight.rows)
            elif isinstance(weight, Norm):
                self.values[weight] = source.gain(weight)
                if weight.centred:
                    self.biases[weight] = source.bias(weight)
            else:
                self.values[weight] = source.rows(weight, 0, weight.outputs)
                if weight.bias:
                    self.biases[weight] = source.bias(weight)


class ReferenceOps:
    def __init__(self, parameters: Parameters, cache: Floats, page_size: int, step: Step) -> None:
        self._parameters = parameters
        self._cache = cache  # [slots, layers, 2, kv_heads, head_size]
        self._page_size = page_size
        self._step = step
        self._owners = np.repeat(np.arange(len(step.adapters)), np.diff(step.starts))  # [tokens]
        self.narrows = not step.pools(cache.shape[1])
        self.pooled = [Pooled.before(span) for span in step.spans]

    def embed(self, tokens: Table, positions: Table | None = None) -> Floats:
        x = self._parameters.values[tokens][self._step.tokens]
        if positions is not None:
            x += self._parameters.values[positions][self._step.positions]
        return x

    def outputs(self, x: Floats) -> Floats:
        return x[self._step.outputs] if self.narrows else x

    def tap(self, x: Floats, layer: int) -> bool:
        for span, pooled in zip(self._step.spans, self.pooled, strict=True):
            if layer in span.layers:
                at = span.layers.index(layer)
                pooled.sums[at] += x[span.start : span.stop].sum(axis=0, dtype=np.float64)
                pooled.last[at] = x[span.stop - 1]
        return layer != self._step.depth

    def linear(
        self, x: Floats, weight: Linear, *, norm: Norm | None = None, add: Floats | None = None
    ) -> Floats:
        if norm is not None:
            x = self._normalise(x, norm)
        y = x @ self._parameters.values[weight].T + self._parameters.biases.get(weight, 0)
        self._adapt(x, weight, y)
        if weight.activation == "swiglu":
            gate, up = np.split(y, 2, axis=1)
            y = gate * 0.5 * (1 + np.tanh(gate / 2)) * up
        elif weight.activation == "gelu_tanh":
            y = y * 0.5 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y * y * y)))
        return np.asarray(y if add is None else add + y, np.float32)

    def attend(self, qkv: Floats, attention: Attention, *, outputs_only: bool = False) -> Floats:
        step, heads, size = self._step, attention.heads, attention.head_size
        by_head = qkv.reshape(len(qkv), -1, size)
        q, k, v = np.split(by_head, [heads, heads + attention.kv_heads], axis=1)
        q = self._rotate(self._normalise(q, attention.q_norm), attention.rope)
        k = self._rotate(self._normalise(k, attention.k_norm), attention.rope)
        cache = self._cache[:, attention.layer]
        cache[self._slots(self._owners, step.positions)] = np.stack([k, v], axis=1)
        cache[step.copy_to] = cache[step.copy_from]

        out = np.empty((len(qkv), heads * size), np.float32)
        for sequence in range(len(step.adapters)):
            rows = slice(step.starts[sequence], step.starts[sequence + 1])
            positions = step.positions[rows]
            seen = np.arange(positions[-1] + 1, dtype=np.int32)
            keys, values = cache[self._slots(sequence, seen)].transpose(1, 2, 0, 3)[:, :, None]
            # [kv_heads, heads that share one, queries, head_size]
            queries = q[rows].transpose(1, 0, 2).reshape(len(keys), -1, len(positions), size)
            scores = queries @ keys.swapaxes(-1, -2) * np.float32(attention.scale)
            scores = np.where(seen <= positions[:, None], scores, np.float32(-np.inf))
            mass = np.exp(scores - scores.max(axis=-1, keepdims=True))
            mixed = mass / mass.sum(axis=-1, keepdims=True) @ values
            out[rows] = mixed.transpose(2, 0, 1, 3).reshape(len(positions), -1)
        return self.outputs(out) if outputs_only else out

    def _slots(self, sequences: int | np.ndarray, positions: Ints) -> Ints:
        pages = self._step.page_tables[sequences, positions // self._page_size]
        return np.asarray(pages * self._page_size + positions % self._page_size)

    def _adapt(self, x: Floats, weight: Linear, y: Floats) -> None:
        owners = self._owners if len(x) == len(self._owners) else self._owners[self._step.outputs]
        for index, adapter in enumerate(self._parameters.adapters):
            rows, column = self._step.adapters[owners] == index, 0
            for part in weight.parts:
                if term := adapter.get(part.name):
                    y[rows, column : column + part.outputs] += x[rows] @ term.down.T @ term.up.T
                column += part.outputs

    def _normalise(self, x: Floats, norm: Norm | None) -> Floats:
        if norm is None:
            return x
        if norm.centred:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + np.float32(norm.eps))
        return np.asarray(x * self._parameters.values[norm] + self._parameters.biases.get(norm, 0))

    def _rotate(self, x: Floats, rope: Floats | None) -> Floats:
        if rope is None:
            return x
        angles = self._step.positions.astype(np.float32)[:, None, None] * rope
        cos, sin = np.cos(angles), np.sin(angles)
        first, second = np.split(x, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class ReferenceBackend:
    description = "reference (numpy, float32)"
    precision = "float32"
    overlaps = False

    def __init__(self, page_size: int = PAGE_SIZE) -> None:
        self.page_size = page_size

    def load(
        self, network: Network, source: WeightSource, adapters: Sequence[Adapter] = ({},)
    ) -> None:
        self._network = network
        self._parameters = Parameters(network, source, adapters)
        shape = network.shape
        self._slot_shape = (shape.layers, 2, shape.kv_heads, shape.head_size)
        self._cache = np.zeros((0, *self._slot_shape), np.float32)

    @property
    def page_bytes(self) -> int:
        return 4 * self.page_size * int(np.prod(self._slot_shape))

    def open_cache(self, limit_bytes: int | None, step_tokens: int, sequences: int) -> int:
        return (limit_bytes or default_cache_bytes()) // self.page_bytes

    def run(self, step: Step) -> Callable[[], list[Answer]]:
        self._reach(int(step.page_tables.max()))
        network = self._network
        ops = ReferenceOps(self._parameters, self._cache, self.page_size, step)
        x = network.forward(ops)
        answers: list[Answer] = []
        if step.queries:
            x = x if ops.narrows else x[step.outputs]
            logits = ops.linear(x, network.head, norm=network.final_norm)
            for row, query in zip(logits, step.queries, strict=True):
                answers.append(
                    probe(row, query) if isinstance(query, Probe) else choose(row, query)
                )
        answers += ops.pooled
        return lambda: answers

    def read_pages(self, pages: Sequence[int], tokens: int) -> bytes:
        slots = self._by_page()[list(pages)].reshape(-1, *self._slot_shape)
        slots[tokens:] = 0
        return slots.tobytes()

    def write_pages(self, pages: Sequence[int], data: bytes) -> None:
        self._reach(max(pages))
        self._by_page()[list(pages)] = np.frombuffer(data, np.float32).reshape(len(pages), -1)

    def close(self) -> None:
        self._parameters.values.clear()
        self._cache = self._cache[:0].copy()

    def _by_page(self) -> Floats:
        return self._cache.reshape(-1, self.page_bytes // 4)

    def _reach(self, page: int) -> None:
        """Grow the cache to hold `page`. Untouched zeros take no memory."""
        slots = (page + 1) * self.page_size
        if slots > len(self._cache):
            grown = np.zeros((2 * slots, *self._slot_shape), np.float32)
            grown[: len(self._cache)] = self._cache
            self._cache = grown
