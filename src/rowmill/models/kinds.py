"""Tells from its config alone what a model can do: continue a text, embed one, or neither."""

from collections.abc import Mapping
from typing import Any

from rowmill.errors import RefusedError

DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

RUNNABLE_ENCODERS = ("bert", "xlm-roberta")
_ENCODERS = (
    *RUNNABLE_ENCODERS,
    *("albert", "camembert", "deberta", "deberta-v2", "distilbert", "electra"),
    *("modernbert", "mpnet", "nomic_bert", "roberta"),
)
_HEADS = {
    "ForSequenceClassification": "a classifier",
    "ForTokenClassification": "a tagger of words",
    "ForQuestionAnswering": "an extractor of answers",
    "ForImageClassification": "a classifier of images",
}


def is_encoder(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in _ENCODERS and not config.get("is_decoder")


def check_kind(model: str, config: Mapping[str, Any]) -> None:
    """Refuse a model that rowmill has no use for."""
    family, classes = config.get("model_type"), str(config.get("architectures"))
    kind = next((name for head, name in _HEADS.items() if head in classes), None)
    if config.get("is_encoder_decoder"):
        kind = "an encoder-decoder model"
    elif family not in RUNNABLE_ENCODERS and (is_encoder(config) or "ForMaskedLM" in classes):
        kind = kind or "an encoder"
    if kind is not None:
        raise RefusedError(
            f"{model} is {kind} ({family!s:.80}), which rowmill does not run. For text and labels, "
            f"use a causal language model, such as {_LANGUAGE_MODEL}. For embeddings, use a "
            f"{' or '.join(RUNNABLE_ENCODERS)} encoder, such as {DEFAULT_EMBEDDING_MODEL}."
        )


def embeds_only(model: str) -> RefusedError:
    return RefusedError(
        f"{model} is an embedding model, so it cannot write text, or choose a label unaided. It "
        "can make embeddings (rowmill embed, llm.embed, /v1/embeddings), and it can choose among "
        "labels once --examples gives it rows with known answers, 30 or more for each question. "
        f"For anything else, use a language model, such as {_LANGUAGE_MODEL}."
    )
