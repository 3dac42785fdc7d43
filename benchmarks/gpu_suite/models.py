"""Random weights, made on the device by Transformers. Every engine gets the same ones."""

from typing import Any

import torch
import transformers

from gpu_suite.workloads import EXPERTS, LARGE, SMALL, TINY, TINY_EXPERTS, TOKEN_IDS
from rowmill.backends.torch.devices import default_precision
from rowmill.backends.weights import Linear, Norm, Part, Table
from rowmill.models.shapes import KNOWN_CONFIGS

ADAPTER_RANK = 64
CONFIGS = {
    SMALL: KNOWN_CONFIGS["Qwen2.5-0.5B-Instruct"],
    LARGE: KNOWN_CONFIGS["Qwen2-7B"],
    TINY: {
        **KNOWN_CONFIGS["Qwen2-7B"],
        "hidden_size": 56,
        "num_hidden_layers": 2,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "intermediate_size": 64,
        "vocab_size": TOKEN_IDS.stop,
        "max_position_embeddings": 512,
    },
    EXPERTS: {  # a quarter of Qwen3-30B-A3B's layers, so that two copies fit on one card
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "num_hidden_layers": 12,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "vocab_size": 151_936,
    },
}
CONFIGS[TINY_EXPERTS] = {
    **CONFIGS[EXPERTS],
    **dict.fromkeys(("hidden_size", "moe_intermediate_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("num_attention_heads", "num_experts"), 4),
    "head_dim": 8,
    "vocab_size": TOKEN_IDS.stop,
}


def transformers_config(name: str) -> Any:
    return transformers.AutoConfig.for_model(**CONFIGS[name], eos_token_id=None)


def random_model(name: str, device: str) -> Any:
    """It has no end token. All but the small one have an adapter merged into every layer."""
    torch.manual_seed(0)
    config = transformers_config(name)
    dtype = getattr(torch, default_precision(device))
    with torch.device(device), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)  # type: ignore[no-untyped-call]
        for layer in model.model.layers.modules() if name != SMALL else ():
            if isinstance(layer, torch.nn.Linear):
                up = torch.randn(layer.out_features, ADAPTER_RANK, dtype=dtype)
                down = torch.randn(ADAPTER_RANK, layer.in_features, dtype=dtype)
                layer.weight.addmm_(up, down, alpha=1e-3)
    return model.eval()


class ModelWeights:
    """A WeightSource whose blocks are already on the device, which the torch backend accepts."""

    key = "0"

    def __init__(self, model: Any) -> None:
        self._tensors: dict[str, torch.Tensor] = model.state_dict()

    def rows(self, weight: Linear | Table, start: int, stop: int) -> Any:
        return self._stacked(weight, "weight")[start:stop]

    def bias(self, weight: Linear | Norm) -> Any:
        return self._stacked(weight, "bias")

    def gain(self, norm: Norm) -> Any:
        return self._stacked(norm, "weight")

    def shares(self, weight: Linear) -> bool:
        return weight.tied is not None

    def _stacked(self, weight: Linear | Table | Norm, kind: str) -> torch.Tensor:
        modules = weight.parts if isinstance(weight, Linear) else (weight,)
        tensors = [self._tensor(module, kind) for module in modules]
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    def _tensor(self, module: Part | Table | Norm, kind: str) -> torch.Tensor:
        if isinstance(module, Part) and (place := module.stacked):
            return self._tensors[place.name][place.expert, place.first :][: module.outputs]
        return self._tensors[f"{module.name}.{kind}"]
