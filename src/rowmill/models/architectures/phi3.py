"""Phi-3 and Phi-4: Llama with its matrices stored fused, and RoPE that may be partial or long."""

from dataclasses import replace

from rowmill.backends.weights import Linear, Part
from rowmill.models.architectures.builder import Builder
from rowmill.models.architectures.decoder import Decoder, Layer
from rowmill.models.config import ConfigReader
from rowmill.models.rope import read_rope, rope_kind, rope_section


def phi3(config: ConfigReader) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    build, section = Builder(config), rope_section(config)
    if rope_kind(section) in ("su", "yarn"):  # the first releases' names for it
        section = section.with_values(rope_type="longrope")
    rope = read_rope(config, build.head_size, section, partial=True)

    def layer(index: int, base: str) -> Layer:
        mixer = build.mixer(base, build.attention(rope, window=build.window()))
        qkv = Linear((Part(f"{base}.self_attn.qkv_proj", mixer.into.outputs),), build.hidden)
        return Layer(replace(mixer, into=qkv), build.mlp(base, ups=["gate_up_proj"]))

    return build.decoder(layer)
