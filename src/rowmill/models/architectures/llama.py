"""Llama: RMSNorm, RoPE, grouped queries and SwiGLU."""

from rowmill.backends.weights import Attention, Linear, Norm, Part, Table
from rowmill.errors import RefusedError
from rowmill.models.architectures.decoder import MAX_LAYERS, Decoder, Layer
from rowmill.models.config import Options
from rowmill.models.rope import rope_frequencies


def llama(config: Options) -> Decoder:
    bias = config.flag("attention_bias")
    return llama_like(config, qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias"))


def llama_like(
    config: Options,
    *,
    qkv_bias: bool,
    out_bias: bool,
    mlp_bias: bool = False,
    head_norms: bool = False,
    default_head_size: int | None = None,
    default_context: int = 2048,
) -> Decoder:
    config.expect("hidden_act", "silu", "swish")
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise RefusedError(
            f"num_key_value_heads ({kv_heads}) in config.json must divide "
            f"num_attention_heads ({heads})."
        )
    head_size = config.size("head_dim", default_head_size or hidden // heads)
    context = config.size("max_position_embeddings", default_context)
    eps = config.number("rms_norm_eps", 1e-6)
    rope = rope_frequencies(config, head_size, context)

    def layer(index: int) -> Layer:
        base = f"model.layers.{index}"
        attn, mlp = f"{base}.self_attn", f"{base}.mlp"
        qkv = tuple(
            Part(f"{attn}.{name}_proj", count * head_size)
            for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        gate_up = (Part(f"{mlp}.gate_proj", inner), Part(f"{mlp}.up_proj", inner))
        return Layer(
            attention_norm=Norm(f"{base}.input_layernorm", hidden, eps),
            qkv=Linear(qkv, hidden, qkv_bias),
            attention=Attention(
                index,
                heads,
                kv_heads,
                head_size,
                scale=head_size**-0.5,
                rope=rope,
                q_norm=Norm(f"{attn}.q_norm", head_size, eps) if head_norms else None,
                k_norm=Norm(f"{attn}.k_norm", head_size, eps) if head_norms else None,
            ),
            out=Linear((Part(f"{attn}.o_proj", hidden),), heads * head_size, out_bias),
            mlp_norm=Norm(f"{base}.post_attention_layernorm", hidden, eps),
            up=Linear(gate_up, hidden, mlp_bias, activation="swiglu"),
            down=Linear((Part(f"{mlp}.down_proj", hidden),), inner, mlp_bias),
        )

    tokens = Table("model.embed_tokens", config.size("vocab_size"), hidden)
    tied = tokens if config.flag("tie_word_embeddings") else None
    return Decoder(
        tokens=tokens,
        layers=[layer(i) for i in range(config.size("num_hidden_layers", most=MAX_LAYERS))],
        final_norm=Norm("model.norm", hidden, eps),
        head=Linear((Part("lm_head", tokens.rows),), hidden, tied=tied),
        context=context,
    )
