"""The pre-norm decoder that every architecture here is an instance of."""

from collections.abc import Sequence
from dataclasses import dataclass

from rowmill.backends.protocol import Ops, Shape, T
from rowmill.backends.weights import Attention, Linear, Norm, Table, Weight

MAX_LAYERS = 1024


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear

    @property
    def weights(self) -> list[Weight]:
        head_norms = [norm for norm in (self.attention.q_norm, self.attention.k_norm) if norm]
        attention: list[Weight] = [self.attention_norm, self.qkv, *head_norms, self.out]
        return [*attention, self.mlp_norm, self.up, self.down]


class Decoder:
    def __init__(
        self,
        *,
        tokens: Table,
        positions: Table | None = None,
        layers: Sequence[Layer],
        final_norm: Norm,
        head: Linear,
        context: int,
    ) -> None:
        self.tokens = tokens
        self.positions = positions
        self.layers = tuple(layers)
        self.final_norm = final_norm
        self.head = head
        attention = layers[0].attention
        self.shape = Shape(
            layers=len(layers),
            hidden=tokens.width,
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_size=attention.head_size,
            vocabulary=tokens.rows,
            context=context,
        )
        tables = [table for table in (tokens, positions) if table]
        inner = [weight for layer in layers for weight in layer.weights]
        self.weights: Sequence[Weight] = (*tables, *inner, final_norm, head)

    def forward(self, ops: Ops[T]) -> T:
        x = ops.embed(self.tokens, self.positions)
        for depth, layer in enumerate(self.layers, 1):
            # Past the last layer's keys and values, only the tokens that need logits matter.
            last = layer is self.layers[-1]
            qkv = ops.linear(x, layer.qkv, norm=layer.attention_norm)
            attended = ops.attend(qkv, layer.attention, outputs_only=last)
            x = ops.linear(attended, layer.out, add=ops.outputs(x) if last else x)
            x = ops.linear(ops.linear(x, layer.up, norm=layer.mlp_norm), layer.down, add=x)
            if not ops.tap(x, depth):
                break
        return x
