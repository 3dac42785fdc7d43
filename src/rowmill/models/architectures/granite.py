"""Granite: Llama with four multipliers. Later ones add routed experts, and then Mamba-2 layers."""

import math
from collections.abc import Callable
from dataclasses import replace

from rowmill.backends.weights import Convolution, Linear, Mamba2, Part, Vector
from rowmill.models.architectures.blocks import Mixer, Mixture
from rowmill.models.architectures.builder import FULL, RECURRENT, Builder
from rowmill.models.architectures.decoder import Decoder, Layer
from rowmill.models.config import ConfigReader
from rowmill.models.rope import Rope, read_rope


def granite(config: ConfigReader) -> Decoder:
    build = _builder(config)
    rope = read_rope(build.config, build.head_size)

    def layer(index: int, base: str) -> Layer:
        return Layer(_attention(build, base, rope), build.mlp(base, bias=config.flag("mlp_bias")))

    return _decoder(build, layer)


def granitemoe(config: ConfigReader) -> Decoder:
    build = _builder(config)
    rope = read_rope(build.config, build.head_size)
    return _decoder(
        build, lambda _, base: Layer(_attention(build, base, rope), _mixture(build, base))
    )


def granitemoehybrid(config: ConfigReader) -> Decoder:
    build = _builder(config.with_defaults(layer_types=config.values.get("layers_block_type")))
    config = build.config
    kinds = build.layer_types(lambda _: RECURRENT, FULL, RECURRENT)
    config.expect("position_embedding_type", "nope", "rope")
    turned = config.values.get("position_embedding_type") == "rope"
    rope = read_rope(config, build.head_size) if turned else None

    def layer(index: int, base: str) -> Layer:
        mixer = _attention(build, base, rope) if kinds[index] == FULL else _mamba(build, base)
        inner = config.size("shared_intermediate_size", 1024)
        shared = build.mlp(
            base, name="shared_mlp", ups=["input_linear"], down="output_linear", inner=inner
        )
        routed = config.size("num_local_experts", 0, least=0)
        return Layer(mixer, replace(_mixture(build, base), shared=shared) if routed else shared)

    return _decoder(build, layer)


def _builder(config: ConfigReader) -> Builder:
    return Builder(
        config.with_defaults(
            max_position_embeddings=2048, num_local_experts=8, num_experts_per_tok=2
        ),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
    )


def _decoder(build: Builder, layer: Callable[[int, str], Layer]) -> Decoder:
    return build.decoder(layer, logit_scale=1 / build.config.number("logits_scaling", 1))


def _attention(build: Builder, base: str, rope: Rope | None) -> Mixer:
    attention = build.attention(rope, scale=build.config.number("attention_multiplier", 1))
    return build.mixer(base, attention, bias=build.config.flag("attention_bias"))


def _mixture(build: Builder, base: str) -> Mixture:
    inner = build.config.size("intermediate_size")
    return Mixture(build.mlp_norm(base), build.experts(f"{base}.block_sparse_moe", "router", inner))


def _mamba(build: Builder, base: str) -> Mixer:
    config, name = build.config, f"{base}.mamba"
    config.expect("hidden_act", "silu", "swish")
    config.expect("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
    inner, heads = config.size("mamba_expand", 2) * build.hidden, config.size("mamba_n_heads", 128)
    groups, state_size = config.size("mamba_n_groups", 1), config.size("mamba_d_state", 256)
    config.check_divides("mamba_n_heads", heads, "mamba_expand * hidden_size", inner)
    config.check_divides("mamba_n_groups", groups, "mamba_n_heads", heads)
    config.expect("mamba_d_head", "auto", inner // heads)
    channels, bias = inner + 2 * groups * state_size, config.flag("mamba_proj_bias")
    convolution = Convolution(
        Vector(f"{name}.conv1d.weight", (channels, 1, config.size("mamba_d_conv", 4))),
        Vector(f"{name}.conv1d.bias", (channels,))
        if config.flag("mamba_conv_bias", True)
        else None,
    )
    mamba = Mamba2(
        build.next_state(),
        convolution,
        heads,
        inner // heads,
        groups,
        state_size,
        dt_bias=Vector(f"{name}.dt_bias", (heads,)),
        a_log=Vector(f"{name}.A_log", (heads,)),
        skip=Vector(f"{name}.D", (heads,)),
        norm=build.norm(f"{name}.norm", inner),
    )
    return Mixer(
        build.stream_norm(f"{base}.input_layernorm"),
        Linear((Part(f"{name}.in_proj", inner + channels + heads),), build.hidden, bias),
        mamba,
        build.out(f"{name}.out_proj", inner, bias),
    )
