"""Mistral is Llama with a sliding window. Ministral 3 also has queries that grow with position."""

from dataclasses import replace

from rowmill.backends.weights import Growth
from rowmill.models.architectures.builder import FULL, SLIDING, Builder
from rowmill.models.architectures.decoder import Decoder, Layer
from rowmill.models.config import ConfigReader
from rowmill.models.rope import read_rope, rope_section

_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def mistral(config: ConfigReader) -> Decoder:
    build = Builder(
        config.with_defaults(
            max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096
        )
    )
    return _mistral_like(build, build.layer_types(lambda _: SLIDING, FULL, SLIDING), None)


def ministral3(config: ConfigReader) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=262_144,
        num_key_value_heads=8,
        head_dim=128,
        rms_norm_eps=1e-5,
        rope_parameters=_MINISTRAL3_ROPE,
    )
    build, rope, growth = Builder(config), rope_section(config), None
    if rope.values.get("llama_4_scaling_beta"):
        span = rope.size("original_max_position_embeddings", build.context)
        growth = Growth(rope.number("llama_4_scaling_beta"), span)
    return _mistral_like(build, [SLIDING] * build.depth, growth)


def _mistral_like(build: Builder, kinds: list[str], growth: Growth | None) -> Decoder:
    rope = read_rope(build.config, build.head_size)

    def layer(index: int, base: str) -> Layer:
        attention = build.attention(rope, window=build.window(kinds[index]))
        return Layer(build.mixer(base, replace(attention, growth=growth)), build.mlp(base))

    return build.decoder(layer)
