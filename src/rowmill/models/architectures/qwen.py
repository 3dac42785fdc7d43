"""Qwen2 is Llama with a bias on q, k and v. Qwen3 has a norm on each head of q and k instead."""

from rowmill.models.architectures.decoder import Decoder
from rowmill.models.architectures.llama import llama_like
from rowmill.models.config import Options


def qwen2(config: Options) -> Decoder:
    _refuse_sliding_window(config)
    return llama_like(config, qkv_bias=True, out_bias=False, default_context=32_768)


def qwen3(config: Options) -> Decoder:
    _refuse_sliding_window(config)
    bias = config.flag("attention_bias")
    return llama_like(
        config,
        qkv_bias=bias,
        out_bias=bias,
        head_norms=True,
        default_head_size=128,
        default_context=32_768,
    )


def _refuse_sliding_window(config: Options) -> None:
    """Published configs give a `sliding_window` and turn it off, which is fine."""
    if config.flag("use_sliding_window"):
        raise config.unsupported("use_sliding_window", "has no sliding window")
    kinds = config.values.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise config.unsupported("layer_types", "implements only full_attention")
