"""Networks of one or two operations, and steps that read their results."""

from dataclasses import replace

import numpy as np

from rowmill.backends.cpu.backend import CpuBackend
from rowmill.backends.protocol import PAGE_SIZE, Shape
from rowmill.backends.step import Probe, Step
from rowmill.backends.weights import Attention, Linear, LowRank, Norm, Part, Table
from rowmill.models.synthetic import RandomWeights


class Bench:
    """x + body(x), between an embedding and a head. The residual makes a wrong scale show."""

    def __init__(self, width, body=None, weights=(), *, attention=None, vocabulary=45, places=0):
        self.tokens = Table("tokens", vocabulary, width)
        self.positions = Table("positions", places, width) if places else None
        self.final_norm = Norm("final", width, 1e-5)
        self.head = Linear((Part("head", vocabulary),), width)
        tables = filter(None, (self.tokens, self.positions))
        self.weights = (*tables, *weights, self.final_norm, self.head)
        heads = (
            (attention.heads, attention.kv_heads, attention.head_size) if attention else (1, 1, 2)
        )
        self.shape = Shape(1, width, *heads, vocabulary, 4096)
        self._body = body

    def forward(self, ops):
        x = ops.embed(self.tokens, self.positions)
        return ops.outputs(self._body(ops, x) if self._body else x)


def ints(values):
    return np.array(values, np.int32)


def step_of(tokens, queries, start=0):
    """One sequence on pages in a scattered order, with a query for each of its last tokens."""
    stop = start + len(tokens)
    return Step(
        tokens=ints(tokens),
        positions=ints(range(start, stop)),
        starts=ints([0, len(tokens)]),
        page_tables=ints([[page * 7 % 64 for page in range(-(-stop // PAGE_SIZE))]]),
        adapters=ints([0]),
        copy_from=ints([]),
        copy_to=ints([]),
        outputs=ints(range(len(tokens) - len(queries), len(tokens))),
        queries=tuple(queries),
    )


def loaded(network, precision, threads=2, source=None, adapters=({},)):
    backend = CpuBackend(precision, threads, on_disk=False)
    backend.load(network, source or RandomWeights(network), adapters)
    return backend


def random_adapter(network, seed, rank, targets):
    random = np.random.default_rng(seed)
    return {
        part.name: LowRank(
            random.normal(0, weight.inputs**-0.5, (rank, weight.inputs)).astype(np.float32),
            random.normal(0, rank**-0.5, (part.outputs, rank)).astype(np.float32),
        )
        for weight in network.weights
        if isinstance(weight, Linear)
        for part in weight.parts
        if part.name.endswith(targets)
    }


def logits(backend, network, chunks, adapter=0):
    probe, rows, start = Probe(tuple(range(network.shape.vocabulary))), [], 0
    for count in chunks:
        tokens = [p * p % 43 for p in range(start, start + count)]
        step = replace(step_of(tokens, [probe] * count, start), adapters=ints([adapter]))
        rows += [answer.logits for answer in backend.run(step)()]
        start += count
    return np.array(rows) - np.mean(rows, axis=1, keepdims=True)


def mlp(width, inner, activation, norm_kind):
    parts = [Part(name, inner) for name in (["gate", "up"] if activation == "swiglu" else ["up"])]
    up = Linear(tuple(parts), width, bias=True, activation=activation)
    down = Linear((Part("down", width),), inner, bias=norm_kind == "layer")
    norm = norm_kind and Norm("norm", width, 1e-5, centred=norm_kind == "layer")

    def body(ops, x):
        return ops.linear(ops.linear(x, up, norm=norm), down, add=x)

    return Bench(width, body, [up, down, *filter(None, [norm])])


def attending(heads, kv_heads, size, *, rope=True, norms=False, places=0):
    width = 50
    qkv = Linear((Part("qkv", (heads + 2 * kv_heads) * size),), width, bias=True)
    out = Linear((Part("out", width),), heads * size)
    norm = Norm("norm", width, 1e-5)
    head_norms = [Norm(name, size, 1e-6) for name in "qk" if norms]
    frequencies = (1000 ** -np.linspace(0, 1, size // 2)).astype(np.float32) if rope else None
    attention = Attention(0, heads, kv_heads, size, 0.7 * size**-0.5, frequencies, *head_norms)

    def body(ops, x):
        return ops.linear(ops.attend(ops.linear(x, qkv, norm=norm), attention), out, add=x)

    return Bench(width, body, [norm, qkv, *head_norms, out], attention=attention, places=places)
