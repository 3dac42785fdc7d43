"""The engines under comparison, in the order of the tables' columns."""

from dataclasses import dataclass

OURS = "rowmill"
PLAIN = "transformers"
REFERENCE = "transformers-tuned"  # in fp32: its answers are the right ones


@dataclass(frozen=True)
class Engine:
    title: str
    runner: str  # a module of peers/
    environment: str | None = None  # None is rowmill's own
    form: str | None = None  # of its models; None is the checkpoint as it is


ENGINES = {
    OURS: Engine("rowmill", "rowmill_int8"),
    "ctranslate2": Engine("CTranslate2", "ctranslate2_int8", "torch", "ct2"),
    "openvino": Engine("OpenVINO GenAI", "openvino_int8", "openvino", "ov"),
    "llama.cpp": Engine("llama.cpp", "llamacpp_q8", "torch", "gguf"),
    REFERENCE: Engine("Transformers, tuned", "transformers_tuned", "torch"),
    PLAIN: Engine("Transformers, plain", "transformers_plain", "torch"),
}
