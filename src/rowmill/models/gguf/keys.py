"""A GGUF file's keys, and the options that most families have in common."""

from collections.abc import Mapping
from typing import Any

from rowmill.models.architectures.builder import FULL, SLIDING
from rowmill.models.architectures.decoder import MAX_LAYERS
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


class Keys:
    """`own` has the keys without their architecture's prefix."""

    def __init__(self, model: GgufModel) -> None:
        self.model = model
        self.own = model.section(f"{model.architecture}.")
        self.own = own = self.own.with_defaults(**self.renamed(_OLLAMA_KEYS))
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
            rope |= self.renamed(_YARN_KEYS)
            return rope | {"rope_type": "longrope", "short_factor": short, "long_factor": long}
        if "rope_freqs.weight" in self.model.tensors:
            # Llama 3's scaling, as a divisor for each pair: LongRoPE with one list for any length.
            divisors = self.model.factors("rope_freqs.weight")
            rope |= {"rope_type": "longrope", "attention_factor": 1.0}
            return rope | {"short_factor": divisors, "long_factor": divisors}
        if factor and kind in ("linear", "yarn"):
            rope |= {"rope_type": kind, "factor": factor}
        return rope | self.renamed(_YARN_KEYS) if kind == "yarn" else rope

    def common(self, model_type: str) -> Config:
        """A decoder's sizes, without its RoPE."""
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
        """`common`, with one RoPE for all layers."""
        return self.common(model_type) | {"rope_parameters": self.rope()}

    def vocabulary(self) -> int:
        return self.model.rows("token_embd.weight")

    def inner(self, down: str) -> int:
        """An MLP's inner size, from the shape of the matrix that is named `down`."""
        return self.model.columns(f".{down}.weight")

    def renamed(self, names: Mapping[str, str]) -> Config:
        """Those of these keys that the file has, under their new names."""
        return {new: self.own.values[old] for old, new in names.items() if self.own.has(old)}
