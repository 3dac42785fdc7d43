"""Qwen2 is Llama with a bias on q, k and v. Qwen3 has a norm on each head of q and k instead."""

from rowmill.models.architectures.builder import FULL, Builder
from rowmill.models.architectures.decoder import Decoder, Layer
from rowmill.models.config import ConfigReader
from rowmill.models.rope import read_rope


def qwen2(config: ConfigReader) -> Decoder:
    _refuse_sliding_window(config)
    build = Builder(config.with_defaults(max_position_embeddings=32_768))
    rope = read_rope(build.config, build.head_size)

    def layer(index: int, base: str) -> Layer:
        mixer = build.mixer(base, build.attention(rope), bias=True, out_bias=False)
        return Layer(mixer, build.mlp(base))

    return build.decoder(layer)


def qwen3(config: ConfigReader) -> Decoder:
    _refuse_sliding_window(config)
    build = Builder(config.with_defaults(max_position_embeddings=32_768, head_dim=128))
    rope, bias = read_rope(build.config, build.head_size), config.flag("attention_bias")

    def layer(index: int, base: str) -> Layer:
        mixer = build.mixer(base, build.attention(rope, norms=base), bias=bias)
        return Layer(mixer, build.mlp(base))

    return build.decoder(layer)


def _refuse_sliding_window(config: ConfigReader) -> None:
    """Published configs give a `sliding_window` and turn it off, which is fine."""
    if config.flag("use_sliding_window"):
        raise config.unsupported("use_sliding_window", "has no window for this model type")
    kinds = config.values.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind != FULL for kind in kinds):
        raise config.unsupported("layer_types", f"implements only {FULL}")
