"""One module an architecture, each written once against the backend protocol."""

from collections.abc import Callable, Mapping
from typing import Any

from rowmill.backends.protocol import Network
from rowmill.models.architectures.gpt2 import gpt2
from rowmill.models.architectures.llama import llama
from rowmill.models.architectures.qwen import qwen2, qwen3
from rowmill.models.config import Options, UnsupportedModelError

ARCHITECTURES: Mapping[str, Callable[[Options], Network]] = {
    "llama": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "gpt2": gpt2,
}
_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "Model")


def build_network(config: Mapping[str, Any]) -> Network:
    """Describe the network that a config.json stands for. No weight is read."""
    options = Options(config)
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        if config.get("auto_map"):
            raise UnsupportedModelError(
                f"This {kind} model comes with its own code (auto_map in config.json), and rowmill "
                f"never runs remote code. Use a model of one of these types: {known}."
            )
        raise options.unsupported("model_type", f"implements only {known}")
    if config.get("quantization_config") or config.get("quantization"):
        raise UnsupportedModelError(
            "This checkpoint is already quantised (quantization_config in config.json). Use the "
            "original fp32, fp16 or bf16 one: rowmill makes its own int8 weights from it."
        )
    classes = config.get("architectures")
    if isinstance(classes, list) and not all(str(c).endswith(_GENERATING_CLASSES) for c in classes):
        raise UnsupportedModelError(
            f"architectures in config.json is {classes}, which does not generate text. "
            "Use a causal language model."
        )
    return ARCHITECTURES[kind](options)
