"""A tiny config of each family, within what a GGUF file can state."""

from support.families import FAMILIES, FULL, SLIDING, YARN
from support.oracle import CONFIGS, LLAMA3

_GEMMA = {"query_pre_attn_scalar": 32}
_CHANGES = {
    "mistral": {"sliding_window": None},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 6, "num_hidden_layers": 6},
    "lfm2": {"conv_bias": False},
    "gpt_oss": {"swiglu_limit": 7.0},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "granitemoehybrid": {"mamba_d_head": 16},
}
CONVERTIBLE = {
    **CONFIGS,
    "gpt2": CONFIGS["gpt2"] | {"n_ctx": 512},
    "llama with Llama 3's RoPE": CONFIGS["llama"] | {"rope_theta": 500.0, "rope_scaling": LLAMA3},
    "qwen2 with YaRN": CONFIGS["qwen2"] | {"rope_scaling": YARN},
    **{name: config | _CHANGES.get(name, {}) for name, config in FAMILIES.items()},
    "gemma2 at the depth of 27B": FAMILIES["gemma2"]
    | {"num_hidden_layers": 46, "query_pre_attn_scalar": 16, "intermediate_size": 8},
    "granitemoehybrid without experts": FAMILIES["granitemoehybrid"]
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_d_head": 16},
    "qwen3_5_moe_text with fused tensors": FAMILIES["qwen3_5_moe_text"],
    "llama with fused tensors": CONFIGS["llama"],
}
CONVERTIBLE["gemma4_text with experts"] |= {"layer_types": [SLIDING, FULL]}
