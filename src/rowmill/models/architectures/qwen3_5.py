"""Qwen3.5: the gated delta rule, with gated attention in every fourth layer. Some have experts."""

from collections.abc import Callable
from dataclasses import replace

from rowmill.backends.weights import Convolution, DeltaRule, Linear, Norm, Part, Vector
from rowmill.models.architectures.blocks import Mixer, Mixture
from rowmill.models.architectures.builder import RECURRENT, Builder
from rowmill.models.architectures.decoder import Decoder, FeedForward, Layer
from rowmill.models.config import ConfigReader
from rowmill.models.rope import read_rope


def qwen3_5(config: ConfigReader) -> Decoder:
    build = _builder(config.with_defaults(num_key_value_heads=4))
    return _decoder(build, build.mlp)


def qwen3_5_moe(config: ConfigReader) -> Decoder:
    build = _builder(config.with_defaults(num_key_value_heads=2, num_experts_per_tok=8))

    def mixture(base: str) -> Mixture:
        inner = config.size("shared_expert_intermediate_size")
        return Mixture(
            build.mlp_norm(base),
            build.experts(f"{base}.mlp", "gate", config.size("moe_intermediate_size")),
            build.mlp(base, name="mlp.shared_expert", inner=inner),
            Linear(
                (Part(f"{base}.mlp.shared_expert_gate", 1),), build.hidden, activation="sigmoid"
            ),
        )

    return _decoder(build, mixture)


def _builder(config: ConfigReader) -> Builder:
    config.expect("hidden_act", "silu", "swish")
    config.expect("attn_output_gate", True)
    config = config.with_defaults(
        max_position_embeddings=32_768, head_dim=256, partial_rotary_factor=0.25
    )
    return Builder(config, plus_one=True)


def _decoder(build: Builder, mlp: Callable[[str], FeedForward]) -> Decoder:
    """Text has the same position on all three axes of `mrope_section`, which leaves plain RoPE."""
    config = build.config
    kinds = build.every(config.size("full_attention_interval", 4), RECURRENT)
    rope = read_rope(config, build.head_size, partial=True)

    def layer(index: int, base: str) -> Layer:
        if kinds[index] == RECURRENT:
            return Layer(_delta_rule(build, base), mlp(base))
        attention = replace(build.attention(rope, norms=base), gated=True)
        return Layer(build.mixer(base, attention, bias=config.flag("attention_bias")), mlp(base))

    return build.decoder(layer)


def _delta_rule(build: Builder, base: str) -> Mixer:
    config, name = build.config, f"{base}.linear_attn"
    heads = config.size("linear_num_value_heads", 32)
    size = config.size("linear_value_head_dim", 128)
    key_heads = config.size("linear_num_key_heads", 16)
    key_size = config.size("linear_key_head_dim", 128)
    config.check_divides("linear_num_key_heads", key_heads, "linear_num_value_heads", heads)
    channels = 2 * key_heads * key_size + heads * size
    taps = config.size("linear_conv_kernel_dim", 4)
    sizes = {"qkv": channels, "z": heads * size, "b": heads, "a": heads}
    rule = DeltaRule(
        build.next_state(),
        Convolution(Vector(f"{name}.conv1d.weight", (channels, 1, taps)), None),
        heads,
        size,
        key_heads,
        key_size,
        dt_bias=Vector(f"{name}.dt_bias", (heads,)),
        a_log=Vector(f"{name}.A_log", (heads,)),
        norm=Norm(f"{name}.norm", size, build.eps),  # the one norm that does not add one
    )
    return Mixer(
        build.stream_norm(f"{base}.input_layernorm"),
        Linear(tuple(Part(f"{name}.in_proj_{n}", s) for n, s in sizes.items()), build.hidden),
        rule,
        build.out(f"{name}.out_proj", heads * size),
    )
