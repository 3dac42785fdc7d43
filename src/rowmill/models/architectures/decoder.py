"""A stack of layers between an embedding and a head, which every architecture here is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rowmill.backends.protocol import LayerCache, LayerState, Ops, Shape, T
from rowmill.backends.trace import Trace
from rowmill.backends.weights import Linear, Norm, Table, Weight
from rowmill.models.architectures.blocks import Mixer

MAX_LAYERS = 1024


class FeedForward(Protocol):
    def forward(self, ops: Ops[T], x: T) -> T: ...


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: FeedForward

    def forward(self, ops: Ops[T], x: T, outputs_only: bool) -> T:
        return self.mlp.forward(ops, self.mixer.forward(ops, x, outputs_only))


class Decoder:
    """`weights` and `shape` are read off `forward`, so they cannot disagree with it."""

    def __init__(
        self,
        *,
        tokens: Table,
        positions: Table | None = None,
        layers: Sequence[Layer],
        final_norm: Norm | None,
        head: Linear | None,
        context: int,
        stream_scale: float = 1.0,
        long_after: int | None = None,
    ) -> None:
        self.tokens = tokens
        self.positions = positions
        self.layers = tuple(layers)
        self.final_norm = final_norm
        self.head = head
        trace = Trace()
        self.forward(trace)
        output = (final_norm, head) if final_norm and head else ()
        self.weights: Sequence[Weight] = (*trace.weights, *output)
        attentions = trace.attentions
        owners = {attention.layer: attention for attention in attentions if not attention.borrowed}
        self.shape = Shape(
            layers=len(layers),
            hidden=tokens.width,
            heads=max(attention.heads for attention in attentions),
            kv_heads=max(attention.kv_heads for attention in attentions),
            head_size=max(attention.head_size for attention in attentions),
            vocabulary=tokens.rows,
            context=context,
            caches=tuple(LayerCache(a.kv_heads, a.head_size, a.window) for a in owners.values()),
            states=tuple(LayerState(r.convolution.history, r.memory) for r in trace.recurrences),
            causal=all(attention.causal for attention in attentions),
            borrowing_layers=sum(layer.mixer.borrows for layer in layers),
            stream_scale=stream_scale,
            long_after=long_after,
        )

    def forward(self, ops: Ops[T]) -> T:
        x = ops.embed(self.tokens, self.positions)
        for depth, layer in enumerate(self.layers, 1):
            # Past the last layer's keys and values, only the tokens that need logits matter.
            x = layer.forward(ops, x, outputs_only=layer is self.layers[-1])
            if not ops.tap(x, depth):
                break
        return x
