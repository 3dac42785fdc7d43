"""Tells from its config alone that a model is of a kind that writes no text."""

from collections.abc import Mapping
from typing import Any

from rowmill.errors import RefusedError

_ENCODERS = (
    *("albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra"),
    *("modernbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta"),
)
_HEADS = {
    "ForMaskedLM": "an encoder",
    "ForSequenceClassification": "a classifier",
    "ForTokenClassification": "a tagger of words",
    "ForQuestionAnswering": "an extractor of answers",
    "ForImageClassification": "a classifier of images",
}


def check_kind(model: str, config: Mapping[str, Any]) -> None:
    family, classes = config.get("model_type"), str(config.get("architectures"))
    if config.get("is_encoder_decoder"):
        kind = "an encoder-decoder model"
    elif family in _ENCODERS and not config.get("is_decoder"):
        kind = "an encoder"
    elif not (kind := next((name for head, name in _HEADS.items() if head in classes), "")):
        return
    raise RefusedError(
        f"{model} is {kind} ({family!s:.80}), and rowmill runs only models that continue a text. "
        "Use a causal language model, such as HuggingFaceTB/SmolLM2-360M-Instruct."
    )
