"""What a network needs beyond a Llama's or GPT-2's arithmetic, so that tests can cover it all."""

from collections.abc import Iterator
from enum import Enum

from rowmill.backends.protocol import Network
from rowmill.backends.trace import Trace
from rowmill.backends.weights import Attention, DeltaRule, Linear, Mamba2, ShortConvolution


class Feature(Enum):
    NORMALISE = "norms after a block"
    GATE = "gates"
    GELU = "exact GELU"
    GEGLU = "gated GELU"
    SIGMOID = "sigmoid"
    CLAMPED_SWIGLU = "clamped SwiGLU"
    LOGIT_CAP = "a soft cap on logits"
    HEADS_BY_LAYER = "heads that differ by layer"
    ROPE_BY_LAYER = "RoPE that differs by layer"
    PARTIAL_ROPE = "partial RoPE"
    LONG_ROPE = "LongRoPE"
    GROWTH = "queries that grow with position"
    WIDE_HEAD_NORMS = "norms across heads"
    VALUE_NORM = "a norm on values"
    SCORE_CAP = "a soft cap on attention"
    WINDOW = "sliding windows"
    SINKS = "attention sinks"
    GATED_ATTENTION = "gated attention"
    BORROWED_CACHE = "layers that read another's cache"
    ENCODER = "attention in both directions"  # which comes with no output head
    EXPERTS = "routed experts"
    SHORT_CONVOLUTION = "short convolutions"
    MAMBA2 = "Mamba-2 layers"
    DELTA_RULE = "the gated delta rule"


_BY_NAME = {
    "normalise": Feature.NORMALISE,
    "gate": Feature.GATE,
    "gelu": Feature.GELU,
    "geglu": Feature.GEGLU,
    "sigmoid": Feature.SIGMOID,
    "clamped_swiglu": Feature.CLAMPED_SWIGLU,
    "soft_cap": Feature.LOGIT_CAP,
}
_BY_RECURRENCE = {
    ShortConvolution: Feature.SHORT_CONVOLUTION,
    Mamba2: Feature.MAMBA2,
    DeltaRule: Feature.DELTA_RULE,
}


def needed_features(network: Network) -> set[Feature]:
    trace = Trace.of(network)
    names = trace.operations | {w.activation for w in network.weights if isinstance(w, Linear)}
    needed = {_BY_NAME[name] for name in names - {"none", "gelu_tanh", "swiglu"}}
    needed |= {_BY_RECURRENCE[type(recurrence)] for recurrence in trace.recurrences}
    needed |= {f for attention in trace.attentions for f in _of_attention(attention)}
    if trace.mixtures:
        needed.add(Feature.EXPERTS)
    if len({(a.heads, a.kv_heads, a.head_size) for a in trace.attentions}) > 1:
        needed.add(Feature.HEADS_BY_LAYER)
    if len({None if a.rope is None else a.rope.tobytes() for a in trace.attentions}) > 1:
        needed.add(Feature.ROPE_BY_LAYER)
    return needed


def _of_attention(attention: Attention) -> Iterator[Feature]:
    size, rope = attention.head_size, attention.rope
    norms = [norm for norm in (attention.q_norm, attention.k_norm) if norm]
    uses = {
        Feature.PARTIAL_ROPE: rope is not None and 2 * len(rope) < size,
        Feature.LONG_ROPE: attention.long_rope is not None,
        Feature.GROWTH: attention.growth,
        Feature.WIDE_HEAD_NORMS: any(norm.size != size for norm in norms),
        Feature.VALUE_NORM: attention.v_norm,
        Feature.SCORE_CAP: attention.cap,
        Feature.WINDOW: attention.window,
        Feature.SINKS: attention.sinks,
        Feature.GATED_ATTENTION: attention.gated,
        Feature.BORROWED_CACHE: attention.borrowed,
        Feature.ENCODER: not attention.causal,
    }
    return (feature for feature, used in uses.items() if used)
