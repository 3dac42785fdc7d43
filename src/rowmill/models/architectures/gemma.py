"""Gemma 2 and 3: norms around each block, gated GELU, and windows in most layers."""

from dataclasses import replace

from rowmill.backends.weights import Attention
from rowmill.models.architectures.builder import SLIDING, Builder
from rowmill.models.architectures.decoder import Decoder, Layer
from rowmill.models.config import ConfigReader
from rowmill.models.rope import read_rope, rope_of_layers

DEFAULTS = {  # published configs leave out whatever equals these
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma2(config: ConfigReader) -> Decoder:
    config = config.with_defaults(
        **DEFAULTS,
        vocab_size=256_000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    build = _builder(config)
    rope, kinds = read_rope(config, build.head_size), build.every(2, SLIDING)

    def layer(index: int, base: str) -> Layer:
        attention = build.attention(rope, window=build.window(kinds[index]))
        return _layer(build, base, replace(attention, cap=cap(config, "attn_logit_softcapping")))

    return build.decoder(layer, logit_cap=cap(config, "final_logit_softcapping"))


def gemma3(config: ConfigReader) -> Decoder:
    """It has a norm on each head in place of the cap on attention, and a RoPE for its windows."""
    config = config.with_defaults(
        **DEFAULTS, vocab_size=262_208, max_position_embeddings=131_072, rope_theta=1e6
    )
    build = _builder(config)
    kinds = build.every(config.size("sliding_window_pattern", 6), SLIDING)
    theta = config.number("rope_local_base_freq", 10_000)
    ropes = {k: rope_of_layers(config, k, build.head_size, sliding_theta=theta) for k in set(kinds)}

    def layer(index: int, base: str) -> Layer:
        window = build.window(kinds[index])
        return _layer(build, base, build.attention(ropes[kinds[index]], window=window, norms=base))

    return build.decoder(layer, logit_cap=cap(config, "final_logit_softcapping"))


def cap(config: ConfigReader, name: str) -> float | None:
    return config.number(name) if config.has(name) else None


def _builder(config: ConfigReader) -> Builder:
    config.expect("use_bidirectional_attention", False)
    scale = config.size("hidden_size") ** 0.5
    return Builder(config, activation="hidden_activation", plus_one=True, embedding_scale=scale)


def _layer(build: Builder, base: str, attention: Attention) -> Layer:
    # The scale that the builder chose is that of the head size, times any from RoPE.
    rescale = (attention.head_size / build.config.number("query_pre_attn_scalar")) ** 0.5
    attention = replace(attention, scale=attention.scale * rescale)
    mixer = build.mixer(base, attention, bias=build.config.flag("attention_bias"))
    return Layer(*build.normed_after(base, mixer, build.mlp(base)))
