"""LFM2: gated short convolutions, with attention in a few layers."""

from dataclasses import replace

from rowmill.backends.weights import Convolution, Linear, Part, ShortConvolution, Vector
from rowmill.models.architectures.blocks import Mixer
from rowmill.models.architectures.builder import FULL, Builder
from rowmill.models.architectures.decoder import Decoder, Layer
from rowmill.models.config import ConfigReader
from rowmill.models.rope import read_rope


def lfm2(config: ConfigReader) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=128_000,
        num_key_value_heads=8,
        norm_eps=1e-5,
        rope_theta=1e6,
        tie_word_embeddings=True,
    )
    if config.has("tie_embedding"):
        config = config.with_values(tie_word_embeddings=config.flag("tie_embedding"))
    config.expect("hidden_act", "silu")
    build = Builder(config, eps="norm_eps")
    rope, hidden, bias = read_rope(config, build.head_size), build.hidden, config.flag("conv_bias")
    attending = (
        config.items("full_attn_idxs") if config.has("full_attn_idxs") else range(build.depth)
    )
    kinds = build.layer_types(lambda index: FULL if index in attending else "conv", FULL, "conv")

    def attention(base: str) -> Mixer:
        q_norm, k_norm = (
            build.norm(f"{base}.self_attn.{u}_layernorm", build.head_size) for u in "qk"
        )
        mixer = build.mixer(base, replace(build.attention(rope), q_norm=q_norm, k_norm=k_norm))
        return replace(mixer, out=build.out(f"{base}.self_attn.out_proj", mixer.out.inputs))

    def convolution(base: str) -> Mixer:
        kernel = Vector(f"{base}.conv.conv.weight", (hidden, 1, config.size("conv_L_cache", 3)))
        own = Convolution(kernel, Vector(f"{base}.conv.conv.bias", (hidden,)) if bias else None)
        into = Linear((Part(f"{base}.conv.in_proj", 3 * hidden),), hidden, bias)
        out = build.out(f"{base}.conv.out_proj", hidden, bias)
        return Mixer(None, into, ShortConvolution(build.next_state(), own), out)

    def layer(index: int, base: str) -> Layer:
        mixer = attention(base) if kinds[index] == FULL else convolution(base)
        mlp = build.mlp(
            base, name="feed_forward", ups=["w1", "w3"], down="w2", inner=_inner(config)
        )
        return Layer(
            replace(mixer, norm=build.stream_norm(f"{base}.operator_norm")),
            replace(mlp, norm=build.stream_norm(f"{base}.ffn_norm")),
        )

    return build.decoder(layer, final_norm="model.embedding_norm")


def _inner(config: ConfigReader) -> int:
    inner = config.size("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return inner
    multiple = config.size("block_multiple_of", 256)
    inner = int(config.number("block_ffn_dim_multiplier", 1) * (2 * inner // 3))
    return max(1, -(-inner // multiple)) * multiple
