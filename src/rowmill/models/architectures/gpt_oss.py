"""gpt-oss: attention sinks, a window in every other layer, and experts with a clamped SwiGLU."""

from dataclasses import replace

from rowmill.backends.weights import CLAMPED_SWIGLU_ALPHA, Expert, Experts, Vector
from rowmill.models.architectures.blocks import Mixture
from rowmill.models.architectures.builder import SLIDING, Builder
from rowmill.models.architectures.decoder import Decoder, Layer
from rowmill.models.config import ConfigReader
from rowmill.models.rope import read_rope

_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(config: ConfigReader) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=131_072,
        num_key_value_heads=8,
        head_dim=64,
        rms_norm_eps=1e-5,
        sliding_window=128,
        num_experts_per_tok=4,
        rope_theta=150_000,
        rope_parameters=_ROPE,
    )
    config.expect("swiglu_alpha", CLAMPED_SWIGLU_ALPHA)
    build = Builder(config)
    rope, kinds = read_rope(config, build.head_size), build.every(2, SLIDING)
    limit = config.number("swiglu_limit", 7)

    def expert(plain: Expert) -> Expert:
        """Its matrices are stored transposed, with the outputs of gate and up taking turns."""
        parts = tuple(
            replace(part, stacked=part.stacked and replace(part.stacked, first=first, step=2))
            for first, part in enumerate(plain.up.parts)
        )
        up = replace(plain.up, parts=parts, activation="clamped_swiglu", limit=limit)
        return Expert(*(replace(w, bias=True, transposed=True) for w in (up, plain.down)))

    def layer(index: int, base: str) -> Layer:
        attention = build.attention(rope, window=build.window(kinds[index]))
        attention = replace(attention, sinks=Vector(f"{base}.self_attn.sinks", (build.heads,)))
        mixer = build.mixer(base, attention, bias=config.flag("attention_bias", True))
        plain = build.experts(f"{base}.mlp", "router", config.size("intermediate_size"))
        router = replace(plain.router, bias=True)
        experts = Experts(router, tuple(map(expert, plain.experts)), plain.active)
        return Layer(mixer, Mixture(build.mlp_norm(base), experts))

    return build.decoder(layer)
