"""A tiny random checkpoint of each family, and Transformers' answers for it, each made once."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from support.checkpoints import write_tokenizer
from support.oracle import prompt
from transformers import AutoModel, AutoModelForCausalLM

from rowmill.models.architectures import ENCODERS
from rowmill.models.synthetic import write_random_checkpoint

FULL, SLIDING = "full_attention", "sliding_attention"
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 384,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOW = {"sliding_window": 21}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
# The epsilons are large enough for a wrong one to show.
GEMMA = SMALL | WINDOW | {"head_dim": 32, "rms_norm_eps": 0.05}
GRANITE = SMALL | {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.11,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.3,
    "tie_word_embeddings": True,
}
ROUTED = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 32}
GEMMA4 = GEMMA | {
    "model_type": "gemma4_text",
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 5.0,
}
QWEN3_5 = SMALL | {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 300.0,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
ENCODER = {n: v for n, v in SMALL.items() if n != "num_key_value_heads"} | {"layer_norm_eps": 0.01}
FAMILIES = {
    "mistral": SMALL | WINDOW | {"model_type": "mistral", "head_dim": 24},
    "ministral3": SMALL
    | {
        "model_type": "ministral3",
        "head_dim": 16,
        "rope_parameters": YARN
        | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
    },
    "gemma2": GEMMA
    | {
        "model_type": "gemma2",
        "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 5.0,
    },
    "gemma3_text": GEMMA
    | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 20,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 200.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4_text": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 384,
    },
    "gemma4_text with experts": GEMMA4
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "phi3": SMALL | WINDOW | {"model_type": "phi3"},
    "phi3 with LongRoPE": SMALL
    | {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 39,  # one prompt passes it as it is continued
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
            "long_factor": [1.2, 2.0, 4.0, 8.0, 12.0, 16.0],
        },
    },
    "granite": GRANITE | {"model_type": "granite", "attention_bias": True, "mlp_bias": True},
    "smollm3": SMALL | {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "olmo3": SMALL
    | WINDOW
    | {
        "model_type": "olmo3",
        "layer_types": [SLIDING, FULL],
        "rope_scaling": YARN | {"attention_factor": 1.2},
    },
    "qwen3_moe": SMALL
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
    "mixtral": SMALL | ROUTED | {"model_type": "mixtral"},
    "granitemoe": GRANITE | ROUTED | {"model_type": "granitemoe"},
    "gpt_oss": SMALL
    | WINDOW
    | ROUTED
    | {
        "model_type": "gpt_oss",
        "head_dim": 16,
        "swiglu_limit": 2.0,
        "rope_scaling": YARN | {"truncate": False, "beta_fast": 4.0},
    },
    "granitemoehybrid that only attends": GRANITE
    | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention", "attention"],
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 96,
    },
    "granitemoehybrid": GRANITE
    | ROUTED
    | {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "shared_intermediate_size": 48,
        "mamba_n_heads": 8,
        "mamba_n_groups": 2,
        "mamba_d_state": 12,
        "mamba_chunk_size": 16,
        "mamba_proj_bias": True,
    },
    "lfm2": SMALL
    | {
        "model_type": "lfm2",
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "conv_bias": True,
        "block_ff_dim": 100,
        "block_multiple_of": 16,
    },
    "qwen3_5_text": QWEN3_5 | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe_text": QWEN3_5
    | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 48,
    },
    "bert": ENCODER | {"model_type": "bert"},
    "xlm-roberta": ENCODER | {"model_type": "xlm-roberta", "pad_token_id": 1, "type_vocab_size": 1},
}
DECODERS = [name for name, config in FAMILIES.items() if config["model_type"] not in ENCODERS]
# The last two share a prefix that ends inside a page, and is longer than the windows.
PROMPTS = [prompt(1, 1), prompt(37, 2), prompt(90, 3), prompt(90, 3)[:53] + prompt(9, 4)]


@dataclass(frozen=True)
class Family:
    folder: Path
    model: torch.nn.Module

    @cache  # noqa: B019
    def logprobs(self, ids):
        """After the last token, from one whole pass."""
        with torch.no_grad():
            logits = self.model(torch.tensor([ids]), use_cache=False).logits
        return logits[0, -1].log_softmax(-1).numpy()

    @cache  # noqa: B019
    def hidden(self, ids):
        with torch.no_grad():
            return self.model(torch.tensor([ids])).last_hidden_state[0].numpy()

    def distance(self, result, ids):
        """The largest difference from the log-probabilities of a result's sample."""
        sample = result.samples[0]
        return np.max(
            [
                abs(
                    candidate.logprob
                    - self.logprobs((*ids, *sample.token_ids[:made]))[candidate.token]
                )
                for made, choice in enumerate(sample.logprobs)
                for candidate in choice.alternatives
            ]
        )


def load(folder, loader=AutoModelForCausalLM, **options):
    """Only eager attention has Gemma 2's soft cap."""
    model, loading = loader.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        **options,
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    return model.eval()


def make_family(folder, name):
    write_random_checkpoint(folder, FAMILIES[name])
    write_tokenizer(folder)
    if name in DECODERS:
        return Family(folder, load(folder))
    return Family(folder, load(folder, AutoModel, add_pooling_layer=False))
