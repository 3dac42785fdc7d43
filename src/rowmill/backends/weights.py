"""Descriptions of a network's weights. They follow from a config alone, and hold no data."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Activation = Literal["none", "gelu_tanh", "swiglu"]


@dataclass(frozen=True, eq=False)
class Table:
    """An embedding, `{name}.weight` in the checkpoint: [rows, width]."""

    name: str
    rows: int
    width: int


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm with `{name}.weight`, or if `centred`, LayerNorm with `{name}.bias` as well."""

    name: str
    size: int
    eps: float
    centred: bool = False


@dataclass(frozen=True)
class Part:
    """One of the checkpoint's linear modules."""

    name: str
    outputs: int


@dataclass(frozen=True, eq=False)
class Linear:
    """Modules that read the same input, stacked into one matrix: [outputs, inputs].

    With `swiglu` there are two parts, gate and up, and the result is silu(gate) * up.
    """

    parts: tuple[Part, ...]
    inputs: int
    bias: bool = False
    activation: Activation = "none"
    transposed: bool = False  # the checkpoint stores [inputs, outputs], as GPT-2 does
    tied: Table | None = None  # the matrix equals this table

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)


@dataclass(frozen=True, eq=False)
class Attention:
    """Causal attention in one layer. Its input is [tokens, (heads + 2 * kv_heads) * head_size]."""

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    # [head_size / 2] radians a position, for the pairs (i, i + head_size / 2). Alike in all layers.
    rope: Floats | None = None
    q_norm: Norm | None = None  # over each head, before RoPE
    k_norm: Norm | None = None


@dataclass(frozen=True)
class LowRank:
    """An adapter's term for one part: x @ down.T @ up.T, with the adapter's scale inside `up`."""

    down: Floats  # [rank, inputs]
    up: Floats  # [outputs, rank]


Weight = Table | Norm | Linear


class WeightSource(Protocol):
    """Hands out weights in float32, a block at a time, so that no model is ever whole in memory."""

    @property
    def key(self) -> str:
        """Hex digits that change whenever any weight does, a merged adapter's included."""

    def rows(self, weight: Linear | Table, start: int, stop: int) -> Floats:
        """Rows of the stacked matrix, contiguous: [stop - start, inputs]."""

    def bias(self, weight: Linear | Norm) -> Floats:
        """The stacked bias of a linear layer that has one, or a centred norm's."""

    def gain(self, norm: Norm) -> Floats: ...

    def shares(self, weight: Linear) -> bool:
        """Whether the matrix still equals its tied table: a merged adapter may change it alone."""
