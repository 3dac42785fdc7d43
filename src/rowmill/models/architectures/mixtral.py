"""Mixtral: Mistral with routed experts."""

from rowmill.models.architectures.blocks import Mixture
from rowmill.models.architectures.builder import Builder
from rowmill.models.architectures.decoder import Decoder, Layer
from rowmill.models.config import ConfigReader
from rowmill.models.rope import read_rope


def mixtral(config: ConfigReader) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=131_072,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
        num_experts=8,
        num_experts_per_tok=2,
    )
    build = Builder(config)
    rope = read_rope(config, build.head_size)

    def layer(index: int, base: str) -> Layer:
        mixer = build.mixer(base, build.attention(rope, window=build.window()))
        experts = build.experts(
            f"{base}.block_sparse_moe", "gate", config.size("intermediate_size")
        )
        return Layer(mixer, Mixture(build.mlp_norm(base), experts))

    return build.decoder(layer)
