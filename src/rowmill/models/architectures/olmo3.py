"""Olmo 3: norms after each block and none before, norms across heads, and sliding windows."""

from dataclasses import replace

from rowmill.models.architectures.builder import SLIDING, Builder
from rowmill.models.architectures.decoder import Decoder, Layer
from rowmill.models.config import ConfigReader
from rowmill.models.rope import rope_of_layers


def olmo3(config: ConfigReader) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=2048, rms_norm_eps=1e-5, rope_theta=5e5, sliding_window=4096
    )
    build = Builder(config)
    kinds = build.every(4, SLIDING)
    ropes = {kind: rope_of_layers(config, kind, build.head_size) for kind in set(kinds)}

    def layer(index: int, base: str) -> Layer:
        attention = replace(
            build.attention(ropes[kinds[index]], window=build.window(kinds[index])),
            q_norm=build.norm(f"{base}.self_attn.q_norm", build.heads * build.head_size),
            k_norm=build.norm(f"{base}.self_attn.k_norm", build.kv_heads * build.head_size),
        )
        mixer = build.mixer(base, attention, bias=config.flag("attention_bias"))
        mixer, mlp = build.normed_after(base, mixer, build.mlp(base))
        return Layer(replace(mixer, norm=None), replace(mlp, norm=None))

    return build.decoder(layer)
