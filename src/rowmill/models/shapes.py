"""The configs of some well-known models, so that they can be planned without access to them."""

import re
from collections.abc import Mapping
from typing import Any

_QWEN2 = {"model_type": "qwen2", "rope_theta": 1e6, "rms_norm_eps": 1e-6}
_LLAMA_3_1 = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}

KNOWN_CONFIGS: Mapping[str, Mapping[str, Any]] = {
    "Qwen2.5-0.5B-Instruct": {
        **_QWEN2,
        "hidden_size": 896,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "intermediate_size": 4864,
        "vocab_size": 151_936,
        "max_position_embeddings": 32_768,
        "tie_word_embeddings": True,
    },
    "Qwen2-7B": {
        **_QWEN2,
        "hidden_size": 3584,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "intermediate_size": 18_944,
        "vocab_size": 152_064,
        "max_position_embeddings": 131_072,
    },
    "Llama-3.1-8B": {
        **_LLAMA_3_1,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "intermediate_size": 14_336,
    },
    "Llama-3.1-70B": {
        **_LLAMA_3_1,
        "hidden_size": 8192,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "intermediate_size": 28_672,
    },
    "gpt2-large": {
        "model_type": "gpt2",
        "n_embd": 1280,
        "n_layer": 36,
        "n_head": 20,
        "vocab_size": 50_257,
        "n_positions": 1024,
    },
}


def known_config(model: str) -> Mapping[str, Any] | None:
    """By a bare name or a Hub id, in any case. A model and its Instruct twin have one shape."""
    return next((c for name, c in KNOWN_CONFIGS.items() if _stem(name) == _stem(model)), None)


def _stem(model: str) -> str:
    return re.sub(r"^([\w.-]+/)?(meta-)?|-instruct$", "", model.lower())
