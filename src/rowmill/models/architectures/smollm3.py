"""SmolLM3: Llama with no RoPE in some layers."""

from rowmill.models.architectures.builder import FULL, SLIDING, Builder
from rowmill.models.architectures.decoder import Decoder, Layer
from rowmill.models.config import ConfigReader
from rowmill.models.rope import read_rope


def smollm3(config: ConfigReader) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=32_768,
        num_key_value_heads=4,
        rope_theta=2e6,
        tie_word_embeddings=True,
    )
    build = Builder(config)
    rope, period = read_rope(config, build.head_size), config.size("no_rope_layer_interval", 4)
    turned = [(index + 1) % period for index in range(build.depth)]
    if config.has("no_rope_layers"):  # despite its name, 1 marks a layer with RoPE
        turned = config.items("no_rope_layers", build.depth)
    slides = config.flag("use_sliding_window")
    kinds = build.layer_types(
        lambda i: SLIDING if slides and not turned[i] else FULL, FULL, SLIDING
    )

    def layer(index: int, base: str) -> Layer:
        attention = build.attention(
            rope if turned[index] else None, window=build.window(kinds[index])
        )
        mixer = build.mixer(base, attention, bias=config.flag("attention_bias"))
        return Layer(mixer, build.mlp(base, bias=config.flag("mlp_bias")))

    return build.decoder(layer)
