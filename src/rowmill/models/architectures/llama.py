"""Llama: RMSNorm, RoPE, grouped queries and SwiGLU."""

from rowmill.models.architectures.builder import Builder
from rowmill.models.architectures.decoder import Decoder, Layer
from rowmill.models.config import ConfigReader
from rowmill.models.rope import read_rope


def llama(config: ConfigReader) -> Decoder:
    build = Builder(config.with_defaults(max_position_embeddings=2048))
    rope = read_rope(build.config, build.head_size)

    def layer(index: int, base: str) -> Layer:
        mixer = build.mixer(base, build.attention(rope), bias=config.flag("attention_bias"))
        return Layer(mixer, build.mlp(base, bias=config.flag("mlp_bias")))

    return build.decoder(layer)
