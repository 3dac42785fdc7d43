"""Qwen3 with routed experts in some or all of its layers."""

from dataclasses import replace

from rowmill.models.architectures.blocks import Mixture
from rowmill.models.architectures.builder import Builder
from rowmill.models.architectures.decoder import Decoder, Layer
from rowmill.models.config import ConfigReader
from rowmill.models.rope import read_rope


def qwen3_moe(config: ConfigReader) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=32_768,
        num_key_value_heads=4,
        sliding_window=4096,
        num_experts_per_tok=8,
    )
    build = Builder(config)
    rope, bias = read_rope(config, build.head_size), config.flag("attention_bias")
    window = build.window() if config.flag("use_sliding_window") else None
    dense, period = config.items("mlp_only_layers"), config.size("decoder_sparse_step", 1)

    def layer(index: int, base: str) -> Layer:
        mixer = build.mixer(base, build.attention(rope, window=window, norms=base), bias=bias)
        if index in dense or (index + 1) % period:
            return Layer(mixer, build.mlp(base))
        experts = build.experts(f"{base}.mlp", "gate", config.size("moe_intermediate_size"))
        experts = replace(experts, renormalised=config.flag("norm_topk_prob"))
        return Layer(mixer, Mixture(build.mlp_norm(base), experts))

    return build.decoder(layer)
