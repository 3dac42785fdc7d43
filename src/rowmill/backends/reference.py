"""The backend in plain NumPy and float32: slow, short, and what the others are tested against."""

from collections.abc import Callable, Sequence

import numpy as np

from rowmill.backends import formulas
from rowmill.backends.memory import default_cache_bytes, states_that_fit
from rowmill.backends.protocol import PAGE_SIZE, Adapter, Network, output_of
from rowmill.backends.reference_memory import Memory
from rowmill.backends.sampling import choose, probe
from rowmill.backends.split import CacheSplit, most_windowed_pages, split_cache
from rowmill.backends.step import Answer, Ints, Paging, Pooled, Probe, Step
from rowmill.backends.weights import (
    Attention,
    Experts,
    Floats,
    Linear,
    Norm,
    Recurrence,
    Table,
    Vector,
    Weight,
    WeightSource,
)


class Parameters:
    """A network's weights, whole and in float32."""

    def __init__(self, network: Network, source: WeightSource, adapters: Sequence[Adapter]) -> None:
        self.adapters = adapters
        self.values: dict[Weight, Floats] = {}
        self.biases: dict[Weight, Floats] = {}
        for weight in network.weights:
            if isinstance(weight, Table):
                self.values[weight] = source.rows(weight, 0, weight.rows)
            elif isinstance(weight, Vector):
                self.values[weight] = source.gain(weight)
            elif isinstance(weight, Norm):
                self.values[weight] = source.gain(weight)
                if weight.centred:
                    self.biases[weight] = source.bias(weight)
            else:
                self.values[weight] = source.rows(weight, 0, weight.outputs)
                if weight.bias:
                    self.biases[weight] = source.bias(weight)


class ReferenceOps:
    def __init__(self, parameters: Parameters, memory: Memory, page_size: int, step: Step) -> None:
        self._parameters = parameters
        self._memory = memory
        self._page_size = page_size
        self._step = step
        self._owners = np.repeat(np.arange(len(step.adapters)), np.diff(step.starts))  # [tokens]
        self.narrows = not step.pools(memory.shape.narrow_from)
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
        if weight.adaptable:
            self._adapt(x, weight, y)
        y = formulas.activate(y, weight)
        return np.asarray(y if add is None else add + y, np.float32)

    def attend(self, qkv: Floats, attention: Attention, *, outputs_only: bool = False) -> Floats:
        step, heads, size = self._step, attention.heads, attention.head_size
        tokens: Ints = np.arange(len(step.tokens), dtype=np.int32)
        if attention.borrowed and outputs_only and self.narrows:
            tokens = step.outputs
        owners, positions = self._owners[tokens], step.positions[tokens]
        paging = (attention.window and step.windowed) or step
        cache = self._memory.cache(attention.layer)

        q, kv = np.split(qkv, [heads * size * (1 + attention.gated)], axis=1)
        q, gates = np.split(q.reshape(len(q), heads, q.shape[1] // heads), [size], axis=2)
        q = self._rotate(self._normalise(q, attention.q_norm), attention, owners, positions)
        if not attention.borrowed:
            k, v = np.split(kv.reshape(len(kv), -1, size), 2, axis=1)
            k = self._rotate(self._normalise(k, attention.k_norm), attention, owners, positions)
            v = self._normalise(v, attention.v_norm)
            cache[self._slots(paging, owners, positions)] = np.stack([k, v], axis=1)
            cache[paging.copy_to] = cache[paging.copy_from]

        out = np.empty((len(q), heads * size), np.float32)
        for sequence in np.unique(owners):
            rows = owners == sequence
            own = positions[rows]
            first = max(0, own[0] - attention.window + 1) if attention.window else 0
            seen = np.arange(first, own[-1] + 1, dtype=np.int32)
            kv = cache[self._slots(paging, sequence, seen)]
            out[rows] = formulas.attend(attention, self._parameters.values, q[rows], own, kv, seen)
        if attention.gated:
            out *= formulas.sigmoid(gates).reshape(out.shape)
        return self.outputs(out) if outputs_only and not attention.borrowed else out

    def normalise(
        self, x: Floats, norm: Norm, *, add: Floats | None = None, scale: Vector | None = None
    ) -> Floats:
        y = self._normalise(x, norm) + (0 if add is None else add)
        return y * self._parameters.values[scale] if scale else y

    def gate(self, x: Floats, gates: Floats, first: int, count: int) -> Floats:
        return x * gates[:, first : first + count]

    def route(
        self, x: Floats, experts: Experts, *, norm: Norm, add: Floats | None = None
    ) -> Floats:
        logits = self.linear(x, experts.router, norm=experts.router_norm or norm)
        chosen = np.zeros(logits.shape, bool)
        np.put_along_axis(chosen, np.argsort(-logits, kind="stable")[:, : experts.active], True, 1)
        if experts.renormalised:
            logits = np.where(chosen, logits, np.float32(-np.inf))
        shares = formulas.softmax(logits)
        if experts.scales:
            shares *= self._parameters.values[experts.scales]
        x, y = self._normalise(x, norm), np.zeros_like(x)
        for expert, rows, share in zip(experts.experts, chosen.T, shares.T, strict=True):
            y[rows] += share[rows, None] * self.linear(self.linear(x[rows], expert.up), expert.down)
        return y if add is None else add + y

    def recur(self, x: Floats, recurrence: Recurrence) -> Floats:
        step, layer, results = self._step, recurrence.layer, []
        assert step.states is not None
        for sequence, chunk in enumerate(np.split(x, step.starts[1:-1])):
            begins = step.positions[step.starts[sequence]] == 0
            before = None if begins else int(step.states.before[sequence])
            state = self._memory.copy_state(layer, before, int(step.states.after[sequence]))
            values = self._parameters.values
            results.append(formulas.recur(recurrence, values, chunk, state.history, state.memory))
        return np.concatenate(results)

    def _slots(self, paging: Paging | Step, sequences: int | np.ndarray, positions: Ints) -> Ints:
        pages = paging.page_tables[sequences, positions // self._page_size]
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
        runs = x.reshape(-1, norm.size)
        if norm.centred:
            runs = runs - runs.mean(axis=-1, keepdims=True)
        runs = formulas.unit_rms(runs, norm.eps) * self._parameters.values[norm]
        return (runs + self._parameters.biases.get(norm, 0)).reshape(x.shape)

    def _rotate(
        self, x: Floats, attention: Attention, owners: np.ndarray, positions: Ints
    ) -> Floats:
        rope = attention.rope
        if rope is None:
            return x
        if attention.long_rope is not None and self._step.long is not None:
            rope = np.where(self._step.long[owners, None], attention.long_rope, rope)
        return formulas.rotate(x, positions.astype(np.float32)[:, None] * rope, attention.rope_gain)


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
        self._memory = Memory(network.shape, self.page_size)

    @property
    def page_bytes(self) -> int:
        return 4 * self.page_size * sum(cache.values for cache in self._network.shape.caches)

    def open_cache(self, limit_bytes: int | None, step_tokens: int, sequences: int) -> int:
        return (limit_bytes or default_cache_bytes()) // self.page_bytes

    def open_split_cache(
        self, limit_bytes: int | None, step_tokens: int, sequences: int
    ) -> CacheSplit:
        shape, size = self._network.shape, self.page_size
        windowed = 4 * size * sum(cache.values for cache in shape.caches if cache.window)
        most = most_windowed_pages(shape.window or 0, size, step_tokens, sequences)
        return split_cache(limit_bytes or default_cache_bytes(), self.page_bytes, windowed, most)

    def open_states(self, limit_bytes: int | None, most: int) -> int:
        return min(most, states_that_fit(limit_bytes, self._network.shape.state_bytes))

    def run(self, step: Step) -> Callable[[], list[Answer]]:
        self._memory.reach(
            int(step.page_tables.max()), int((step.windowed or step).page_tables.max())
        )
        network = self._network
        ops = ReferenceOps(self._parameters, self._memory, self.page_size, step)
        x = network.forward(ops)
        answers: list[Answer] = []
        if step.queries:
            x = x if ops.narrows else x[step.outputs]
            norm, head = output_of(network)
            logits = ops.linear(x, head, norm=norm)
            for row, query in zip(logits, step.queries, strict=True):
                answers.append(
                    probe(row, query) if isinstance(query, Probe) else choose(row, query)
                )
        answers += ops.pooled
        return lambda: answers

    def read_pages(self, pages: Sequence[int], tokens: int) -> bytes:
        return self._memory.read(pages, tokens)

    def write_pages(self, pages: Sequence[int], data: bytes) -> None:
        self._memory.write(pages, data)

    def close(self) -> None:
        self._parameters.values.clear()
        self._memory = Memory(self._network.shape, self.page_size)
