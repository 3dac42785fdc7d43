"""Networks of one or two operations, and steps that read their results."""

import numpy as np

from rowmill.backends.cpu.backend import CpuBackend
from rowmill.backends.protocol import PAGE_SIZE, Shape
from rowmill.backends.step import Step
from rowmill.backends.weights import Linear, Norm, Part, Table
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
