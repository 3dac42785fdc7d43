"""Descriptions of a network's weights and operations. They follow from a config, and hold no data.

The fields after KW_ONLY say how a checkpoint's tensors become the weight. Only a WeightSource
reads those: what it hands to a backend has them applied already.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Activation = Literal[
    "none",
    "gelu_tanh",
    "gelu",  # the exact one, with erf
    "sigmoid",
    "soft_cap",  # limit * tanh(y / limit)
    # The gated ones read the first half of the outputs as `gate`, and the second as `up`.
    "swiglu",  # silu(gate) * up
    "geglu",  # gelu_tanh(gate) * up
    "clamped_swiglu",  # g * sigmoid(1.702 g) * (clip(up, -limit, limit) + 1), g = min(gate, limit)
]
GATED_ACTIVATIONS = ("swiglu", "geglu", "clamped_swiglu")
CLAMPED_SWIGLU_ALPHA = 1.702
DELTA_RULE_EPS = 1e-6


@dataclass(frozen=True, eq=False)
class Table:
    """An embedding, `{name}.weight` in the checkpoint: [rows, width]."""

    name: str
    rows: int
    width: int
    _: KW_ONLY
    scale: float = field(default=1.0, repr=False)
    skipped: int = field(default=0, repr=False)  # the checkpoint's rows before ours
    plus_first_row_of: "Table | None" = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm with `{name}.weight`, or if `centred`, LayerNorm with `{name}.bias` as well."""

    name: str
    size: int
    eps: float
    centred: bool = False
    _: KW_ONLY
    plus_one: bool = field(default=False, repr=False)  # the gain is (tensor + 1) * scale
    scale: float = field(default=1.0, repr=False)
    tensor: str | None = field(default="weight", repr=False)  # None stands for all ones


@dataclass(frozen=True, eq=False)
class Vector:
    """A small tensor that stays in float32. `name` is its whole name in the checkpoint."""

    name: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))


@dataclass(frozen=True)
class Stacked:
    """A part's place in a tensor of all a layer's experts: [experts, outputs, inputs].

    If the Linear is `transposed`, the last two axes are swapped. Biases are in `{name}_bias`.
    """

    name: str
    expert: int
    experts: int
    outputs: int  # of one expert, over all its parts
    first: int = 0  # the part has outputs first, first + step, ...
    step: int = 1


@dataclass(frozen=True)
class Part:
    """One of the checkpoint's linear modules."""

    name: str
    outputs: int
    _: KW_ONLY
    stacked: Stacked | None = field(default=None, repr=False)  # if it has no tensor of its own


@dataclass(frozen=True, eq=False)
class Linear:
    """Modules that read the same input, stacked into one matrix: [outputs, inputs]."""

    parts: tuple[Part, ...]
    inputs: int
    bias: bool = False
    activation: Activation = "none"
    transposed: bool = False  # the checkpoint stores [inputs, outputs], as GPT-2 does
    tied: Table | None = None  # the matrix equals this table
    limit: float = field(default=0.0, repr=False)  # for the activations that name one
    _: KW_ONLY
    scale: float = field(default=1.0, repr=False)  # of the matrix, its bias and its adapters' terms
    adaptable: bool = field(default=True, repr=False)  # false for routers and their experts

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    @property
    def gated(self) -> bool:
        return self.activation in GATED_ACTIVATIONS

    @property
    def soft_cap(self) -> float | None:
        return self.limit if self.activation == "soft_cap" else None

    @property
    def width(self) -> int:
        """Of the result, after the activation."""
        return self.outputs // (2 if self.gated else 1)


@dataclass(frozen=True)
class Growth:
    """The query at position p is multiplied by 1 + rate * ln(1 + p // span)."""

    rate: float
    span: int


@dataclass(frozen=True, eq=False)
class Attention:
    """Attention in one layer. Its input is [tokens, (heads + 2 * kv_heads) * head_size]: q, k, v.

    In order: the norms, RoPE, `growth`, scores times `scale`, `cap`, the mask, softmax, `gated`.
    """

    layer: int  # its place in `Shape.caches`
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    # [pairs] radians a position, for the pairs (i, i + pairs). Values past 2 * pairs stay as they
    # are. Layers with the same RoPE share one array, so its id can key a table of sines.
    rope: Floats | None = None
    # Over each head, or if `size` is that of all the queries (or keys), over them together.
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None  # over each head
    rope_gain: float = 1.0  # of cosines and sines. Not 1 only if some values are left unturned.
    long_rope: Floats | None = None  # replaces `rope` for the sequences in `Step.long`
    growth: Growth | None = None
    cap: float | None = None  # a score s becomes cap * tanh(s / cap)
    window: int | None = None  # position p sees p - window + 1 to p
    causal: bool = True  # otherwise a token sees all of its sequence, which is one chunk
    sinks: Vector | None = None  # [heads]: one more score in the softmax, whose value is zero
    # Each head of q is followed by a gate of its size. The result is multiplied by sigmoid(gate).
    gated: bool = False
    # The input is q alone. An earlier layer has filled the cache, and made the step's copies.
    borrowed: bool = False

    @property
    def weights(self) -> list["Weight"]:
        return [w for w in (self.q_norm, self.k_norm, self.v_norm, self.sinks) if w]


@dataclass(frozen=True)
class Expert:
    up: Linear  # with a gated activation
    down: Linear


@dataclass(frozen=True, eq=False)
class Experts:
    """Each row goes to the `active` experts with its highest router logits, the first on a tie.

    The result is the sum of share * down(up(row)), added up by rising index of the expert, so that
    it does not depend on the other rows. A share is the softmax of the logits: over the chosen
    experts if `renormalised`, and otherwise over all. The experts are alike in shape.
    """

    router: Linear
    experts: tuple[Expert, ...]
    active: int
    renormalised: bool = True
    router_norm: Norm | None = None  # the router reads its own norm of x, not the experts'
    scales: Vector | None = None  # [experts]: multiplies each one's share

    @property
    def weights(self) -> list["Weight"]:
        routing = [w for w in (self.router_norm, self.router, self.scales) if w]
        return [*routing, *(w for expert in self.experts for w in (expert.up, expert.down))]


@dataclass(frozen=True)
class Convolution:
    """For each channel, y[t] = bias + the sum of kernel[j] * x[t - taps + 1 + j]; x starts as 0."""

    kernel: Vector  # [channels, 1, taps]
    bias: Vector | None  # [channels]

    @property
    def history(self) -> tuple[int, int]:
        """The shape of its state, the latest inputs: [taps - 1, channels], oldest first."""
        return self.kernel.shape[2] - 1, self.kernel.shape[0]

    @property
    def weights(self) -> list["Weight"]:
        return [w for w in (self.kernel, self.bias) if w]


@dataclass(frozen=True, eq=False)
class ShortConvolution:
    """The input is b, c and x, each of `channels` values. The result is c * convolution(b * x)."""

    layer: int  # its place in `Shape.states`
    convolution: Convolution

    @property
    def memory(self) -> tuple[int, int, int]:
        return 0, 0, 0

    @property
    def width(self) -> int:
        """Of the result."""
        return self.convolution.kernel.shape[0]

    @property
    def weights(self) -> list["Weight"]:
        return self.convolution.weights


@dataclass(frozen=True, eq=False)
class Mamba2:
    """The input is z and x, [heads, head_size]; b and c, [groups, state_size]; and dt, [heads].

    x, b and c go through the convolution and SiLU. Then for each head, with its group's b and c:
        t = softplus(dt + dt_bias);  S = exp(-exp(a_log) * t) * S + outer(b, t * x)
        y = c @ S + skip * x
    The result is y * silu(z), normalised over each group's heads together.
    """

    layer: int  # its place in `Shape.states`
    convolution: Convolution
    heads: int
    head_size: int
    groups: int  # each is a run of heads // groups heads
    state_size: int
    dt_bias: Vector  # [heads], as are the next two
    a_log: Vector
    skip: Vector
    norm: Norm  # its gain is [heads * head_size]

    @property
    def memory(self) -> tuple[int, int, int]:
        """The shape of S."""
        return self.heads, self.state_size, self.head_size

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def weights(self) -> list["Weight"]:
        return [*self.convolution.weights, self.dt_bias, self.a_log, self.skip, self.norm]


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """The input is q and k, [key_heads, key_size]; v and z, [heads, head_size]; b and dt, [heads].

    q, k and v go through the convolution and SiLU. Each head u of q and k is then divided by
    sqrt(u @ u + DELTA_RULE_EPS). Then for each head, with its q and k:
        S = exp(-exp(a_log) * softplus(dt + dt_bias)) * S
        S = S + outer(k, sigmoid(b) * (v - k @ S));  y = q @ S / sqrt(key_size)
    The result is norm(y) * silu(z), for each head.
    """

    layer: int  # its place in `Shape.states`
    convolution: Convolution
    heads: int
    head_size: int
    key_heads: int  # each serves a run of heads // key_heads heads
    key_size: int
    dt_bias: Vector  # [heads], as is the next
    a_log: Vector
    norm: Norm  # its gain is [head_size]

    @property
    def memory(self) -> tuple[int, int, int]:
        """The shape of S."""
        return self.heads, self.key_size, self.head_size

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def weights(self) -> list["Weight"]:
        return [*self.convolution.weights, self.dt_bias, self.a_log, self.norm]


@dataclass(frozen=True)
class LowRank:
    """An adapter's term for one part: x @ down.T @ up.T, with the adapter's scale inside `up`."""

    down: Floats  # [rank, inputs]
    up: Floats  # [outputs, rank]

    @classmethod
    def stacked(cls, weight: Linear, adapter: Mapping[str, "LowRank"]) -> "LowRank | None":
        """One term for the whole matrix, or None if the adapter has none for any of its parts.

        The parts' terms lie side by side along the rank, so `up` is block-diagonal.
        """
        downs = [adapter[part.name].down for part in weight.parts if part.name in adapter]
        if not downs:
            return None
        down = np.concatenate(downs)
        up, row, column = np.zeros((weight.outputs, len(down)), np.float32), 0, 0
        for part in weight.parts:
            if term := adapter.get(part.name):
                up[row : row + part.outputs, column : column + len(term.down)] = term.up
                column += len(term.down)
            row += part.outputs
        return cls(down, up)


Recurrence = ShortConvolution | Mamba2 | DeltaRule
Weight = Table | Norm | Linear | Vector


class WeightSource(Protocol):
    """Hands out weights in float32, a block at a time, so that no model is ever whole in memory."""

    @property
    def key(self) -> str:
        """Hex digits that change whenever any weight does, a merged adapter's included."""

    def rows(self, weight: Linear | Table, start: int, stop: int) -> Floats:
        """Rows of the stacked matrix, contiguous: [stop - start, inputs]."""

    def bias(self, weight: Linear | Norm) -> Floats:
        """The stacked bias of a linear layer that has one, or a centred norm's."""

    def gain(self, norm: Norm | Vector) -> Floats:
        """A norm's gain, or a vector's values: [size]."""

    def shares(self, weight: Linear) -> bool:
        """Whether the matrix still equals its tied table: a merged adapter may change it alone."""
