"""For each family, the config.json that a GGUF file's keys stand for.

What the converter leaves out has the value that llama.cpp gives it, which is the published one.
"""

from collections.abc import Callable, Mapping

from rowmill.errors import RefusedError
from rowmill.models.architectures.builder import FULL, RECURRENT, SLIDING
from rowmill.models.gguf.keys import Config, Keys
from rowmill.models.gguf.model import GgufModel

_GRANITE_KEYS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def _llama(keys: Keys) -> Config:
    """Mistral and Mixtral are written as Llama, without their window."""
    return keys.plain("mixtral" if keys.experts else "llama")


def _mistral3(keys: Keys) -> Config:
    config = keys.plain("ministral3")
    if all_dim := keys.number("rope.scaling.yarn_log_multiplier"):
        config["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": all_dim}
    config["rope_parameters"]["llama_4_scaling_beta"] = keys.number("attention.temperature_scale")
    return config


def _smollm3(keys: Keys) -> Config:
    listed = keys.own.has("attention.rope_pattern")
    turned = keys.by_layer("attention.rope_pattern") if listed else None
    return keys.plain("smollm3") | {"no_rope_layers": turned}


def _olmo(keys: Keys) -> Config:
    """Olmo 2 is Olmo 3 without windows."""
    config = keys.plain("olmo3") | keys.windows(4)
    if theta := keys.number("rope.freq_base_swa"):
        ropes = {FULL: config["rope_parameters"], SLIDING: {"rope_theta": theta}}
        config["rope_parameters"] = ropes
    return config


def _phi3(keys: Keys) -> Config:
    config = keys.plain("phi3") | {"sliding_window": keys.windows(1)["sliding_window"]}
    trained = keys.own.size("rope.scaling.original_context_length", 4096)
    return config | {"original_max_position_embeddings": trained}


def _qwen3_moe(keys: Keys) -> Config:
    return keys.plain("qwen3_moe") | {"norm_topk_prob": True}


def _gpt_oss(keys: Keys) -> Config:
    rope = {"truncate": False} | keys.rope(150_000.0, "yarn")
    return keys.common("gpt_oss") | keys.windows(2) | {"rope_parameters": rope}


def _gemma(keys: Keys, model_type: str, period: int, depth_of_27b: int) -> Config:
    """Only the largest model scales its scores by something other than the size of a head."""
    scalar = keys.hidden // keys.heads if keys.depth == depth_of_27b else keys.head_size
    caps = {n: keys.number(n) for n in ("attn_logit_softcapping", "final_logit_softcapping")}
    return keys.common(model_type) | keys.windows(period) | caps | {"query_pre_attn_scalar": scalar}


def _gemma2(keys: Keys) -> Config:
    return _gemma(keys, "gemma2", 2, 46) | {"rope_parameters": keys.rope()}


def _gemma3(keys: Keys) -> Config:
    config, rope = _gemma(keys, "gemma3_text", 6, 62), keys.rope(1e6)
    by_ollama = any(name.startswith("mm.") for name in keys.model.tensors)
    if by_ollama and rope["rope_type"] == "default":  # it leaves out the larger models' scaling
        rope |= {"rope_type": "linear", "factor": 8.0}
    near = {"rope_theta": keys.number("rope.freq_base_swa", 10_000.0)}
    return config | {"rope_parameters": {FULL: rope, SLIDING: near}}


def _gemma4(keys: Keys) -> Config:
    model, own = keys.model, keys.own
    config = keys.common("gemma4_text") | keys.windows(6)
    kv_heads = dict(zip(config["layer_types"], keys.kv_heads, strict=True))
    divisors = model.factors("rope_freqs.weight")  # 1e30 for a pair that does not turn
    far = {
        "rope_type": "proportional",
        "rope_theta": keys.number("rope.freq_base", 1e6),
        "partial_rotary_factor": (divisors.count(1) + 0.25) / len(divisors),  # it is rounded down
    }
    first_full = config["layer_types"].index(FULL) if FULL in kv_heads else 0
    widths = keys.by_layer("feed_forward_length")
    return config | {
        "head_dim": own.size("attention.key_length_swa"),
        "global_head_dim": keys.head_size,
        "num_key_value_heads": kv_heads.get(SLIDING),
        "num_global_key_value_heads": kv_heads.get(FULL),
        "attention_k_eq_v": not any(
            f"blk.{first_full}.attn_{name}.weight" in model.tensors for name in ("v", "qkv")
        ),
        "num_kv_shared_layers": own.size("attention.shared_kv_layers", 0, least=0),
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "hidden_size_per_layer_input": own.size("embedding_length_per_layer_input", 0, least=0),
        "final_logit_softcapping": keys.number("final_logit_softcapping"),
        "enable_moe_block": bool(keys.experts),
        "top_k_experts": config.get("num_experts_per_tok"),
        "rope_parameters": {
            FULL: far,
            SLIDING: {"rope_theta": keys.number("rope.freq_base_swa", 10_000.0)},
        },
    }


def _granite(keys: Keys) -> Config:
    """A hybrid with no Mamba layer is written as plain Granite."""
    model, own = keys.model, keys.own
    turned, shared = own.flag("rope.scaling.finetuned", True), model.has(".ffn_down_shexp.weight")
    config = keys.plain("granitemoe" if keys.experts else "granite") | keys.renamed(_GRANITE_KEYS)
    config["attention_multiplier"] = keys.number("attention.scale", keys.head_size**-0.5)
    if all(keys.kv_heads) and turned and not shared:
        return config
    config |= {
        "model_type": "granitemoehybrid",
        "layer_types": [FULL if heads else RECURRENT for heads in keys.kv_heads],
        "position_embedding_type": "rope" if turned else "nope",
        "num_local_experts": config.get("num_local_experts", 0),
        "shared_intermediate_size": keys.inner("ffn_down_shexp" if shared else "ffn_down"),
    }
    if all(keys.kv_heads):
        return config
    return config | {
        "mamba_expand": own.size("ssm.inner_size") // keys.hidden,
        "mamba_n_heads": own.size("ssm.time_step_rank"),
        "mamba_n_groups": own.size("ssm.group_count"),
        "mamba_d_state": own.size("ssm.state_size"),
        "mamba_d_conv": own.size("ssm.conv_kernel"),
        "mamba_conv_bias": model.has(".ssm_conv1d.bias"),
        "mamba_proj_bias": model.has(".ssm_in.bias"),
    }


def _lfm2(keys: Keys) -> Config:
    keys.own.expect("attention.sliding_window", 0)
    config = keys.plain("lfm2")
    return config | {
        "norm_eps": config["rms_norm_eps"],
        "layer_types": [FULL if heads else "conv" for heads in keys.kv_heads],
        "conv_L_cache": keys.own.size("shortconv.l_cache"),
        "conv_bias": keys.model.has(".shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def _qwen3_5(keys: Keys) -> Config:
    model, own = keys.model, keys.own
    own.expect("ssm.v_head_reordered", True)
    heads = own.size("ssm.time_step_rank")
    config = keys.plain("qwen3_5_moe_text" if keys.experts else "qwen3_5_text")
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    if keys.experts:
        config["shared_expert_intermediate_size"] = keys.inner("ffn_down_shexp")
    recurrent = (f"blk.{index}.ssm_out.weight" in model.tensors for index in range(keys.depth))
    return config | {
        "layer_types": [RECURRENT if recurs else FULL for recurs in recurrent],
        "linear_num_value_heads": heads,
        "linear_value_head_dim": own.size("ssm.inner_size") // heads,
        "linear_num_key_heads": own.size("ssm.group_count"),
        "linear_key_head_dim": own.size("ssm.state_size"),
        "linear_conv_kernel_dim": own.size("ssm.conv_kernel"),
    }


def _gpt2(keys: Keys) -> Config:
    return {
        "model_type": "gpt2",
        "n_embd": keys.hidden,
        "n_layer": keys.depth,
        "n_head": keys.heads,
        "n_inner": keys.inner("ffn_down"),
        "n_positions": keys.model.rows("position_embd.weight"),
        "vocab_size": keys.vocabulary(),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
        "tie_word_embeddings": "output.weight" not in keys.model.tensors,
    }


def _bert(keys: Keys) -> Config:
    """XLM-RoBERTa is written as BERT, without the positions that it skips."""
    types = keys.model.tensors.get("token_types.weight")
    return {
        "model_type": "bert",
        "hidden_size": keys.hidden,
        "num_hidden_layers": keys.depth,
        "num_attention_heads": keys.heads,
        "intermediate_size": keys.inner("ffn_down"),
        "max_position_embeddings": keys.model.rows("position_embd.weight"),
        "vocab_size": keys.vocabulary(),
        "type_vocab_size": types.shape[0] if types and len(types.shape) > 1 else 1,
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
    }


FAMILIES: Mapping[str, Callable[[Keys], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda keys: keys.plain("qwen2"),
    "qwen3": lambda keys: keys.plain("qwen3"),
    "qwen3moe": _qwen3_moe,
    **dict.fromkeys(("qwen35", "qwen35moe"), _qwen3_5),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi3": _phi3,
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), _granite),
    "smollm3": _smollm3,
    **dict.fromkeys(("olmo2", "olmo3"), _olmo),
    **dict.fromkeys(("gpt-oss", "gptoss"), _gpt_oss),
    "lfm2": _lfm2,
    "gpt2": _gpt2,
    "bert": _bert,
}


def config_of(model: GgufModel) -> Config:
    if model.architecture not in FAMILIES:
        raise RefusedError(
            f"{model.label} has the architecture {model.architecture!r:.80}. From GGUF, rowmill "
            f"runs {', '.join(FAMILIES)}. Use one of those, or this model's original safetensors, "
            "which may run on the transformers backend."
        )
    if any(key.startswith("prism.hadamard.") for key in model.metadata):
        raise RefusedError(
            f"{model.label} has rotated weights (prism.hadamard), which rowmill cannot undo. Use "
            "a common quantisation, such as Q4_K_M."
        )
    return FAMILIES[model.architecture](Keys(model))
