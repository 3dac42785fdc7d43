"""What this machine can do, measured now."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import median

import numpy as np

from rowmill.backends.cpu import kernels
from rowmill.backends.cpu.backend import CpuBackend
from rowmill.backends.cpu.formats import fastest_format
from rowmill.backends.cpu.narrowing import BLOCK_PRECISIONS
from rowmill.backends.memory import available_bytes
from rowmill.backends.protocol import PAGE_SIZE, Ops, Shape, T
from rowmill.backends.step import Step
from rowmill.backends.weights import Attention, Floats, Linear, Norm, Part, Table, Vector, Weight

_READ_BYTES = 384 * 2**20  # far beyond a last-level cache
_TOKENS, _CONTEXT, _ROUNDS = 512, 2048, 6


@dataclass(frozen=True)
class Rates:
    """An operation is a multiply or an add."""

    bytes_per_second: float  # read from memory
    matmul_ops_per_second: float  # by our kernel, with its norm, rounding and activation
    attention_ops_per_second: float  # likewise, with its softmax
    peak_ops_per_second: float  # by the multiply-add instruction alone


@cache
def measure(precision: str, threads: int) -> Rates:
    """Takes about a second. The hardware's figures are its best tries, and the kernels' typical."""
    extension, isa = kernels.extension(), kernels.instruction_set()
    blocks = precision in BLOCK_PRECISIONS
    matmul, attention = _kernel_rates("int4" if blocks else precision, threads)
    format = "blocks" if blocks else fastest_format(precision).name
    return Rates(
        extension.bytes_per_second(isa, threads, min(_READ_BYTES, available_bytes() // 4)),
        matmul,
        attention,
        extension.peak_ops_per_second(isa, format, threads),
    )


class _OneLayer:
    """A network of one middling layer, and the source of its weights."""

    shape = Shape(1, 1024, heads=16, kv_heads=4, head_size=64, vocabulary=32, context=_CONTEXT)
    key = ""

    def __init__(self) -> None:
        self._tokens = Table("tokens", 32, 1024)
        self._qkv = Linear((Part("qkv", 1536),), 1024)
        self._up = Linear((Part("gate", 2048), Part("up", 2048)), 1024, activation="swiglu")
        self._down = Linear((Part("down", 1024),), 2048)
        self._noise = np.random.default_rng(0).normal(0, 1 / 32, (67, 2048)).astype(np.float32)
        self.final_norm = Norm("norm", 1024, 1e-5)
        self.head = Linear((Part("head", 32),), 1024)
        layer = (self._qkv, self._up, self._down)
        self.weights: Sequence[Weight] = (self._tokens, *layer, self.final_norm, self.head)
        self.products = sum(w.inputs * w.outputs for w in layer)

    def forward(self, ops: Ops[T]) -> T:
        qkv = ops.linear(ops.embed(self._tokens), self._qkv, norm=self.final_norm)
        x = ops.attend(qkv, Attention(0, 16, 4, 64, 1 / 8))
        inner = ops.linear(x, self._up, norm=self.final_norm)
        return ops.outputs(ops.linear(inner, self._down, add=x))

    def rows(self, weight: Linear | Table, start: int, stop: int) -> Floats:
        width = weight.inputs if isinstance(weight, Linear) else weight.width
        return self._noise[np.arange(start, stop) % len(self._noise), :width]

    def bias(self, weight: Linear | Norm) -> Floats:
        raise ValueError("this network has no bias")

    def shares(self, weight: Linear) -> bool:
        return False

    def gain(self, norm: Norm | Vector) -> Floats:
        return np.ones(norm.size, np.float32)


def _kernel_rates(precision: str, threads: int) -> tuple[float, float]:
    network, backend = _OneLayer(), CpuBackend(precision, threads, on_disk=False)
    backend.load(network, network)
    none, matmul, attention = np.zeros(0, np.int32), [], []
    for start in list(range(0, _CONTEXT, _TOKENS)) * _ROUNDS:
        positions = np.arange(start, start + _TOKENS, dtype=np.int32)
        step = Step(
            tokens=positions % np.int32(32),
            positions=positions,
            starts=np.array([0, _TOKENS], np.int32),
            page_tables=np.arange(_CONTEXT // PAGE_SIZE, dtype=np.int32)[None],
            adapters=np.zeros(1, np.int32),
            copy_from=none,
            copy_to=none,
            outputs=none,
            queries=(),
        )
        before = backend.seconds()
        backend.run(step)
        taken = {kind: seconds - before[kind] for kind, seconds in backend.seconds().items()}
        matmul.append(2 * _TOKENS * network.products / (taken["rounding"] + taken["matmul"]))
        pairs = int(positions.sum()) + _TOKENS
        attention.append(4 * pairs * network.shape.hidden / (taken["caching"] + taken["attention"]))
    backend.close()
    return median(matmul), median(attention)
