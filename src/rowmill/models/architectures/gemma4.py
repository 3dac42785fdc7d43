"""Gemma 4: wider heads in the layers without a window, and last layers that borrow a cache.

The small ones look up an input for each layer. The large ones have experts beside each MLP.
"""

from dataclasses import dataclass, replace
from functools import cache, partial

from rowmill.backends.protocol import Ops, T
from rowmill.backends.weights import Attention, Expert, Linear, Norm, Part, Table, Vector
from rowmill.errors import RefusedError
from rowmill.models.architectures.blocks import Mixture, Mlp
from rowmill.models.architectures.builder import FULL, SLIDING, Builder
from rowmill.models.architectures.decoder import Decoder, Layer
from rowmill.models.architectures.gemma import DEFAULTS, cap
from rowmill.models.config import ConfigReader
from rowmill.models.rope import rope_of_layers

_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True)
class LayerInputs:
    """table[token] + norm(projection(embedding)): [tokens, layers * norm.size]."""

    table: Table
    projection: Linear
    norm: Norm


@dataclass(frozen=True)
class Gemma4Layer(Layer):
    """`mlp` stops short of `mlp_post_norm`: `scale` is applied with the layer's last norm."""

    mlp_post_norm: Norm
    input_block: Mlp | None  # its inner values are multiplied by the layer's input
    scale: Vector


@dataclass(frozen=True)
class Branches:
    """An MLP and perhaps experts, side by side. The residual is left to the caller."""

    mlp: Mlp
    routed: Mixture | None = None
    post_norms: tuple[Norm, ...] = ()  # of the MLP and of the experts

    def forward(self, ops: Ops[T], x: T) -> T:
        y = ops.linear(ops.linear(x, self.mlp.up, norm=self.mlp.norm), self.mlp.down)
        if self.routed is None:
            return y
        after_mlp, after_experts = self.post_norms
        routed = ops.route(x, self.routed.experts, norm=self.routed.norm)
        return ops.normalise(routed, after_experts, add=ops.normalise(y, after_mlp))


class Gemma4(Decoder):
    def __init__(
        self, build: Builder, layers: list[Gemma4Layer], inputs: LayerInputs | None
    ) -> None:
        self._layers, self._inputs, tokens = layers, inputs, build.table()
        super().__init__(
            tokens=tokens,
            layers=layers,
            final_norm=build.stream_norm("model.norm"),
            head=build.head(tokens, cap(build.config, "final_logit_softcapping")),
            context=build.context,
            stream_scale=build.embedding_scale,
            long_after=build.long_after,
        )

    def forward(self, ops: Ops[T]) -> T:
        x = ops.embed(self.tokens)
        if own := self._inputs:
            inputs = ops.normalise(
                ops.linear(x, own.projection), own.norm, add=ops.embed(own.table)
            )
        # Past the last keys and values, only the tokens that need logits matter.
        last = max(index for index, layer in enumerate(self._layers) if not layer.mixer.borrows)
        for index, layer in enumerate(self._layers):
            x = layer.mixer.forward(ops, x, outputs_only=index >= last)
            y, block = layer.mlp.forward(ops, x), layer.input_block
            x = ops.normalise(y, layer.mlp_post_norm, add=x, scale=None if block else layer.scale)
            if block and block.post_norm:
                inputs = ops.outputs(inputs) if index == last else inputs
                size = block.up.outputs
                y = ops.linear(
                    ops.gate(ops.linear(x, block.up), inputs, index * size, size), block.down
                )
                x = ops.normalise(y, block.post_norm, add=x, scale=layer.scale)
            if not ops.tap(x, index + 1):
                break
        return x


def gemma4(config: ConfigReader) -> Decoder:
    config = config.with_defaults(
        **DEFAULTS | {"num_hidden_layers": 30, "sliding_window": 512},
        vocab_size=262_144,
        max_position_embeddings=131_072,
        hidden_size_per_layer_input=256,
        rope_parameters=_ROPE,
    )
    config.expect("use_bidirectional_attention", None, "vision")
    build = Builder(
        config, activation="hidden_activation", embedding_scale=config.size("hidden_size") ** 0.5
    )
    kinds = [*build.every(6, SLIDING)[:-1], FULL]
    owning = build.depth - config.size("num_kv_shared_layers", 0, least=0, most=build.depth - 1)
    if set(kinds[:owning]) != set(kinds):
        raise RefusedError(f"num_kv_shared_layers in {config.source} leaves no cache to share.")
    input_size = config.size("hidden_size_per_layer_input", 0, least=0)
    ropes = cache(partial(rope_of_layers, config))
    latest: dict[str, Attention] = {}

    def layer(index: int, base: str) -> Gemma4Layer:
        kind, inner = kinds[index], config.size("intermediate_size")
        if index < owning:
            kv_heads, size = _heads(build, index, kind)
            attention = build.attention(
                ropes(kind, size),
                window=build.window(kind),
                scale=1,
                norms=base,
                kv_heads=kv_heads,
                head_size=size,
            )
            v_norm = Norm(f"{base}.self_attn.v_norm", size, build.eps, tensor=None)
            latest[kind] = attention = replace(attention, v_norm=v_norm)
        else:
            q_norm = build.norm(f"{base}.self_attn.q_norm", latest[kind].head_size)
            attention = replace(
                latest[kind], q_norm=q_norm, k_norm=None, v_norm=None, borrowed=True
            )
            inner *= 1 + config.flag("use_double_wide_mlp")
        mixer = build.mixer(base, attention, bias=config.flag("attention_bias"))
        if config.flag("attention_k_eq_v") and kind == FULL and not attention.borrowed:
            q, k, _ = mixer.into.parts
            mixer = replace(mixer, into=replace(mixer.into, parts=(q, k, k)))
        mixer, mlp = build.normed_after(base, mixer, build.mlp(base, inner=inner))
        assert mlp.post_norm
        return Gemma4Layer(
            mixer,
            _with_experts(build, base, mlp) if config.flag("enable_moe_block") else Branches(mlp),
            mlp.post_norm,
            _input_block(build, base, input_size) if input_size else None,
            Vector(f"{base}.layer_scalar", (1,)),
        )

    layers = [layer(index, f"model.layers.{index}") for index in range(build.depth)]
    return Gemma4(build, layers, _layer_inputs(build, input_size) if input_size else None)


def _heads(build: Builder, index: int, kind: str) -> tuple[int, int]:
    """A layer's key heads and their size, as Transformers saves them or as they were published."""
    config = build.config
    if "per_layer_config" in config.values:
        by_layer = config.section("per_layer_config")
        # The keys are the layers' indices, which may be padded with zeros.
        keys = (key for key in by_layer.values if str(key).lstrip("0") == str(index).lstrip("0"))
        own = by_layer.section(next(keys, ""))
        for name in own.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise own.unsupported(name, "lets only heads differ by layer")
        kv_heads = own.size("num_key_value_heads", build.kv_heads)
        return kv_heads, own.size("head_dim", build.head_size)
    if kind == SLIDING:
        return build.kv_heads, build.head_size
    fewer = config.size("num_global_key_value_heads", build.kv_heads)
    kv_heads = fewer if config.flag("attention_k_eq_v") else build.kv_heads
    return kv_heads, config.size("global_head_dim", 512)


def _with_experts(build: Builder, base: str, mlp: Mlp) -> Branches:
    inner = build.config.size("moe_intermediate_size")
    experts = build.experts(base, "router.proj", inner, active="top_k_experts")
    router_norm = replace(
        build.stream_norm(f"{base}.router"), tensor="scale", scale=build.hidden**-0.5
    )
    experts = replace(
        experts,
        experts=tuple(Expert(e.up, replace(e.down, scale=1.0)) for e in experts.experts),
        router_norm=router_norm,
        scales=Vector(f"{base}.router.per_expert_scale", (len(experts.experts),)),
    )
    routed = Mixture(build.stream_norm(f"{base}.pre_feedforward_layernorm_2"), experts)
    after = (build.norm(f"{base}.post_feedforward_layernorm_{n}", build.hidden) for n in (1, 2))
    return Branches(mlp, routed, tuple(after))


def _layer_inputs(build: Builder, size: int) -> LayerInputs:
    """The projection's scale undoes the embedding's, which the builder's stream never had."""
    vocabulary, width = build.config.size("vocab_size"), build.depth * size
    build.config.expect("vocab_size_per_layer_input", vocabulary)
    return LayerInputs(
        Table("model.embed_tokens_per_layer", vocabulary, width, scale=(size / 2) ** 0.5),
        Linear((Part("model.per_layer_model_projection", width),), build.hidden),
        Norm("model.per_layer_projection_norm", size, build.eps, scale=0.5**0.5),
    )


def _input_block(build: Builder, base: str, size: int) -> Mlp:
    """No norm comes before its gate, so that matrix gives the stream the embedding's scale back."""
    build.config.expect("hidden_activation", "gelu_pytorch_tanh")
    gate = (Part(f"{base}.per_layer_input_gate", size),)
    return Mlp(
        None,
        Linear(gate, build.hidden, activation="gelu_tanh", scale=build.hidden**0.5),
        Linear((Part(f"{base}.per_layer_projection", build.hidden),), size),
        build.post_norm(f"{base}.post_per_layer_input_norm"),
    )
