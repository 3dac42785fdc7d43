"""One module an architecture, each written once against the backend protocol."""

from collections.abc import Callable, Mapping
from typing import Any

from rowmill.backends.protocol import Network
from rowmill.errors import UnsupportedModelError
from rowmill.models.architectures.bert import bert, xlm_roberta
from rowmill.models.architectures.gemma import gemma2, gemma3
from rowmill.models.architectures.gemma4 import gemma4
from rowmill.models.architectures.gpt2 import gpt2
from rowmill.models.architectures.gpt_oss import gpt_oss
from rowmill.models.architectures.granite import granite, granitemoe, granitemoehybrid
from rowmill.models.architectures.lfm2 import lfm2
from rowmill.models.architectures.llama import llama
from rowmill.models.architectures.mistral import ministral3, mistral
from rowmill.models.architectures.mixtral import mixtral
from rowmill.models.architectures.olmo3 import olmo3
from rowmill.models.architectures.phi3 import phi3
from rowmill.models.architectures.qwen import qwen2, qwen3
from rowmill.models.architectures.qwen3_5 import qwen3_5, qwen3_5_moe
from rowmill.models.architectures.qwen3_moe import qwen3_moe
from rowmill.models.architectures.smollm3 import smollm3
from rowmill.models.config import ConfigReader

ENCODERS = {"bert": bert, "xlm-roberta": xlm_roberta}
ARCHITECTURES: Mapping[str, Callable[[ConfigReader], Network]] = {
    "llama": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "gpt2": gpt2,
    "mistral": mistral,
    "ministral3": ministral3,
    "gemma2": gemma2,
    "gemma3_text": gemma3,
    "gemma4_text": gemma4,
    "phi3": phi3,
    "granite": granite,
    "smollm3": smollm3,
    "olmo3": olmo3,
    "qwen3_moe": qwen3_moe,
    "mixtral": mixtral,
    "granitemoe": granitemoe,
    "gpt_oss": gpt_oss,
    "granitemoehybrid": granitemoehybrid,
    "lfm2": lfm2,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe_text": qwen3_5_moe,
    **ENCODERS,
}
# Models that also see, and the type of their `text_config` unless it states another.
TEXT_HALVES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "Model")
_ENCODING_CLASSES = ("ForMaskedLM", "ForPreTraining", "Model")


def build_network(config: Mapping[str, Any]) -> Network:
    """Describe the network that a config.json stands for. No weight is read."""
    options = _text_half(ConfigReader(config))
    kind = options.values.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        known = ", ".join([*ARCHITECTURES, *TEXT_HALVES])
        if config.get("auto_map"):
            raise UnsupportedModelError(
                f"This {kind} model comes with its own code (auto_map in config.json), and rowmill "
                f"never runs remote code. Use a model of one of these types: {known}."
            )
        raise options.unsupported("model_type", f"implements only {known}")
    quantised = config.get("quantization_config") or config.get("quantization")
    method = quantised.get("quant_method") if isinstance(quantised, dict) else None
    if quantised and (kind, method) != ("gpt_oss", "mxfp4"):
        raise UnsupportedModelError(
            "This checkpoint is already quantised (quantization_config in config.json). Use the "
            "original fp32, fp16 or bf16 one: rowmill makes its own int8 weights from it."
        )
    classes = config.get("architectures")
    endings = _ENCODING_CLASSES if kind in ENCODERS else _GENERATING_CLASSES
    if isinstance(classes, list) and not all(str(name).endswith(endings) for name in classes):
        raise UnsupportedModelError(
            f"architectures in config.json is {classes}, which does not generate text or "
            "embeddings. Use a causal language model, or an embedding model."
        )
    if kind not in ENCODERS:
        options.expect("is_causal", True)
    return ARCHITECTURES[kind](options)


def _text_half(config: ConfigReader) -> ConfigReader:
    kind = TEXT_HALVES.get(str(config.values.get("model_type")))
    if kind is None:
        return config
    text = config.section("text_config").with_defaults(model_type=kind)
    if not config.has("tie_word_embeddings"):
        return text
    return text.with_values(tie_word_embeddings=config.flag("tie_word_embeddings"))
