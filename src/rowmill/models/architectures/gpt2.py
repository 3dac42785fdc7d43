"""GPT-2: LayerNorm, learned positions and GELU, with matrices stored transposed."""

from rowmill.backends.weights import Activation, Attention, Linear, Norm, Part, Table
from rowmill.models.architectures.blocks import Mixer, Mlp
from rowmill.models.architectures.decoder import MAX_LAYERS, Decoder, Layer
from rowmill.models.config import ConfigReader


def gpt2(config: ConfigReader) -> Decoder:
    config.expect("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    config.expect("add_cross_attention", False)
    if config.values.get("pruned_heads"):
        raise config.unsupported("pruned_heads", "has the same heads in every layer")
    hidden, heads = config.size("n_embd"), config.size("n_head")
    config.check_divides("n_head", heads, "n_embd", hidden)
    head_size, inner = hidden // heads, config.size("n_inner", 4 * hidden)
    eps = config.number("layer_norm_epsilon", 1e-5)
    scale = head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx")

    def conv(name: str, inputs: int, outputs: int, activation: Activation = "none") -> Linear:
        return Linear((Part(name, outputs),), inputs, True, activation, transposed=True)

    def layer(index: int) -> Layer:
        base = f"transformer.h.{index}"
        layer_scale = scale / (index + 1) if by_depth else scale
        return Layer(
            Mixer(
                Norm(f"{base}.ln_1", hidden, eps, centred=True),
                conv(f"{base}.attn.c_attn", hidden, 3 * hidden),
                Attention(index, heads, heads, head_size, layer_scale),
                conv(f"{base}.attn.c_proj", hidden, hidden),
            ),
            Mlp(
                Norm(f"{base}.ln_2", hidden, eps, centred=True),
                conv(f"{base}.mlp.c_fc", hidden, inner, "gelu_tanh"),
                conv(f"{base}.mlp.c_proj", inner, hidden),
            ),
        )

    tokens = Table("transformer.wte", config.size("vocab_size"), hidden)
    positions = Table("transformer.wpe", config.size("n_positions", 1024), hidden)
    tied = tokens if config.flag("tie_word_embeddings", True) else None
    return Decoder(
        tokens=tokens,
        positions=positions,
        layers=[layer(i) for i in range(config.size("n_layer", most=MAX_LAYERS))],
        final_norm=Norm("transformer.ln_f", hidden, eps, centred=True),
        head=Linear((Part("lm_head", tokens.rows),), hidden, tied=tied),
        context=positions.rows,
    )
