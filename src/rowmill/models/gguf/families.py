"""The config.json that a GGUF file's keys stand for.

What the converter leaves out has the value that llama.cpp gives it, which is the published one.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rowmill.errors import RefusedError
from rowmill.models.architectures.builder import FULL, RECURRENT, SLIDING
from rowmill.models.architectures.decoder import MAX_LAYERS
from rowmill.models.config import ConfigReader
from rowmill.models.gguf.model import GgufModel
from rowmill.models.tensors import damaged

Config = dict[str, Any]

# Ollama's own converter spells some keys otherwise.
_OLLAMA_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_YARN_KEYS = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.attn_factor": "attention_factor",
    "rope.scaling.yarn_attn_factor": "attention_factor",
}
_GRANITE_KEYS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


class _Keys:
    """A file's keys, less their architecture's prefix, and what most families make of them."""

    def __init__(self, model: GgufModel) -> None:
        self.model = model
        own = model.section(f"{model.architecture}.")
        self.own = own = own.with_defaults(**_renamed(own, _OLLAMA_KEYS))
        # The layers that draft later tokens come last, and are not run.
        blocks = own.size("block_count", most=MAX_LAYERS)
        self.depth = blocks - own.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
        if not any(name.startswith(f"blk.{self.depth - 1}.") for name in model.tensors):
            raise damaged(model.label, f"it has fewer layers than the {self.depth} that it claims")
        if any(name.startswith(f"blk.{blocks}.") for name in model.tensors):
            raise damaged(model.label, f"it has more layers than the {blocks} that it claims")
        self.hidden = own.size("embedding_length")
        self.heads = max(1, *self.by_layer("attention.head_count"))
        self.kv_heads = self.by_layer("attention.head_count_kv", self.heads)
        self.head_size = own.size("attention.key_length", self.hidden // self.heads)
        self.experts = own.size("expert_count", 0, least=0)

    def by_layer(self, name: str, default: int | None = None) -> list[int]:
        """A key that holds one number, or a list with one for each layer."""
        stated = self.own.values.get(name)
        if not isinstance(stated, list):
            return [self.own.size(name, default, least=0)] * self.depth
        if len(stated) < self.depth or not all(isinstance(n, int) and n >= 0 for n in stated):
            raise damaged(self.model.label, f"its {name} is not a number for each layer")
        return [int(number) for number in stated[: self.depth]]

    def number(self, name: str, default: float | None = None) -> float | None:
        """Zero stands for a number that is not set."""
        return self.own.number(name) if self.own.values.get(name) else default

    def windows(self, period: int) -> Config:
        """Unless the file says otherwise, every `period`th layer has none."""
        window = self.own.values.get("attention.sliding_window")
        name = "attention.sliding_window_pattern"
        if isinstance(self.own.values.get(name), list):
            slides = self.by_layer(name)
        else:
            period = self.own.size(name, period)
            slides = [(index + 1) % period for index in range(self.depth)]
        kinds = [SLIDING if window and slid else FULL for slid in slides]
        return {"sliding_window": window or None, "layer_types": kinds}

    def rope(self, theta: float = 10_000.0, kind: str = "linear") -> Config:
        own = self.own
        rope: Config = {"rope_type": "default", "rope_theta": self.number("rope.freq_base", theta)}
        if (turned := own.size("rope.dimension_count", self.head_size)) != self.head_size:
            rope["partial_rotary_factor"] = (turned + 0.5) / self.head_size  # it is rounded down
        own.expect("rope.scaling.type", kind, "none", "linear", "yarn", "longrope")
        kind = own.values.get("rope.scaling.type", kind)
        factor = self.number("rope.scaling.factor", self.number("rope.scale_linear"))
        if "rope_factors_long.weight" in self.model.tensors:
            short, long = (
                self.model.factors(f"rope_factors_{n}.weight") for n in ("short", "long")
            )
            rope |= _renamed(own, _YARN_KEYS)
            return rope | {"rope_type": "longrope", "short_factor": short, "long_factor": long}
        if "rope_freqs.weight" in self.model.tensors:
            # Llama 3's scaling, as a divisor for each pair: LongRoPE with one list for any length.
            divisors = self.model.factors("rope_freqs.weight")
            rope |= {"rope_type": "longrope", "attention_factor": 1.0}
            return rope | {"short_factor": divisors, "long_factor": divisors}
        if factor and kind in ("linear", "yarn"):
            rope |= {"rope_type": kind, "factor": factor}
        return rope | _renamed(own, _YARN_KEYS) if kind == "yarn" else rope

    def common(self, model_type: str) -> Config:
        model, own = self.model, self.own
        own.expect("attention.causal", True)
        own.expect("attention.value_length", self.head_size)
        config = {
            "model_type": model_type,
            "hidden_size": self.hidden,
            "num_hidden_layers": self.depth,
            "num_attention_heads": self.heads,
            "num_key_value_heads": max(self.kv_heads),
            "head_dim": self.head_size,
            "max_position_embeddings": own.size("context_length"),
            "vocab_size": self.vocabulary(),
            "rms_norm_eps": self.number("attention.layer_norm_rms_epsilon", 1e-6),
            "tie_word_embeddings": "output.weight" not in model.tensors,
            "attention_bias": model.has(".attn_output.bias") or model.has(".attn_out.bias"),
            "mlp_bias": model.has(".ffn_down.bias"),
        }
        if model.has(".ffn_down.weight"):
            config["intermediate_size"] = self.inner("ffn_down")
        if self.experts:
            own.expect("expert_gating_func", 1)  # a softmax
            config["num_local_experts"] = self.model.rows(".ffn_gate_inp.weight")
            config["num_experts_per_tok"] = own.size("expert_used_count")
            config["moe_intermediate_size"] = self.inner("ffn_down_exps")
            config.setdefault("intermediate_size", config["moe_intermediate_size"])
        return config

    def plain(self, model_type: str) -> Config:
        return self.common(model_type) | {"rope_parameters": self.rope()}

    def vocabulary(self) -> int:
        return self.model.rows("token_embd.weight")

    def inner(self, down: str) -> int:
        return self.model.rows(f".{down}.weight", -1)


def _renamed(keys: ConfigReader, names: Mapping[str, str]) -> Config:
    return {new: keys.values[old] for old, new in names.items() if keys.has(old)}


def _plain(model_type: str, keys: _Keys) -> Config:
    return keys.plain(model_type)


def _llama(keys: _Keys) -> Config:
    """Mistral and Mixtral are written as Llama, without their window."""
    return keys.plain("mixtral" if keys.experts else "llama")


def _mistral3(keys: _Keys) -> Config:
    config = keys.plain("ministral3")
    if all_dim := keys.number("rope.scaling.yarn_log_multiplier"):
        config["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": all_dim}
    config["rope_parameters"]["llama_4_scaling_beta"] = keys.number("attention.temperature_scale")
    return config


def _smollm3(keys: _Keys) -> Config:
    listed = keys.own.has("attention.rope_pattern")
    turned = keys.by_layer("attention.rope_pattern") if listed else None
    return keys.plain("smollm3") | {"no_rope_layers": turned}


def _olmo(keys: _Keys) -> Config:
    """Olmo 2 is Olmo 3 without windows."""
    config = keys.plain("olmo3") | keys.windows(4)
    if theta := keys.number("rope.freq_base_swa"):
        ropes = {FULL: config["rope_parameters"], SLIDING: {"rope_theta": theta}}
        config["rope_parameters"] = ropes
    return config


def _phi3(keys: _Keys) -> Config:
    config = keys.plain("phi3") | {"sliding_window": keys.windows(1)["sliding_window"]}
    trained = keys.own.size("rope.scaling.original_context_length", 4096)
    return config | {"original_max_position_embeddings": trained}


def _qwen3_moe(keys: _Keys) -> Config:
    return keys.plain("qwen3_moe") | {"norm_topk_prob": True}


def _gpt_oss(keys: _Keys) -> Config:
    rope = {"truncate": False} | keys.rope(150_000.0, "yarn")
    return keys.common("gpt_oss") | keys.windows(2) | {"rope_parameters": rope}


def _gemma(keys: _Keys, model_type: str, period: int, depth_of_27b: int) -> Config:
    """Only the largest model scales its scores by something other than the size of a head."""
    scalar = keys.hidden // keys.heads if keys.depth == depth_of_27b else keys.head_size
    caps = {n: keys.number(n) for n in ("attn_logit_softcapping", "final_logit_softcapping")}
    return keys.common(model_type) | keys.windows(period) | caps | {"query_pre_attn_scalar": scalar}


def _gemma2(keys: _Keys) -> Config:
    return _gemma(keys, "gemma2", 2, 46) | {"rope_parameters": keys.rope()}


def _gemma3(keys: _Keys) -> Config:
    config, rope = _gemma(keys, "gemma3_text", 6, 62), keys.rope(1e6)
    by_ollama = any(name.startswith("mm.") for name in keys.model.tensors)
    if by_ollama and rope["rope_type"] == "default":  # it leaves out the larger models' scaling
        rope |= {"rope_type": "linear", "factor": 8.0}
    near = {"rope_theta": keys.number("rope.freq_base_swa", 10_000.0)}
    return config | {"rope_parameters": {FULL: rope, SLIDING: near}}


def _gemma4(keys: _Keys) -> Config:
    model, own = keys.model, keys.own
    config = keys.common("gemma4_text") | keys.windows(6)
    kv_heads = dict(zip(config["layer_types"], keys.kv_heads, strict=True))
    divisors = model.factors("rope_freqs.weight")  # 1e30 for a pair that does not turn
    far = {
        "rope_type": "proportional",
        "rope_theta": keys.number("rope.freq_base", 1e6),
        "partial_rotary_factor": (divisors.count(1) + 0.25) / len(divisors),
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


def _granite(keys: _Keys) -> Config:
    """A hybrid with no Mamba layer is written as plain Granite."""
    model, own = keys.model, keys.own
    turned, shared = own.flag("rope.scaling.finetuned", True), model.has(".ffn_down_shexp.weight")
    config = keys.plain("granitemoe" if keys.experts else "granite") | _renamed(own, _GRANITE_KEYS)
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


def _lfm2(keys: _Keys) -> Config:
    keys.own.expect("attention.sliding_window", 0)
    config = keys.plain("lfm2")
    return config | {
        "norm_eps": config["rms_norm_eps"],
        "layer_types": [FULL if heads else "conv" for heads in keys.kv_heads],
        "conv_L_cache": keys.own.size("shortconv.l_cache"),
        "conv_bias": keys.model.has(".shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def _qwen3_5(keys: _Keys) -> Config:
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


def _gpt2(keys: _Keys) -> Config:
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


def _bert(keys: _Keys) -> Config:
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


FAMILIES: Mapping[str, Callable[[_Keys], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": partial(_plain, "qwen2"),
    "qwen3": partial(_plain, "qwen3"),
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
    return FAMILIES[model.architecture](_Keys(model))
