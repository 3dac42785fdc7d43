"""From a GGUF file's header to the small files of an ordinary checkpoint."""

import json
from collections.abc import Sequence

import numpy as np

from rowmill.errors import RefusedError, UnsupportedModelError
from rowmill.models.architectures import build_network
from rowmill.models.gguf.families import config_of
from rowmill.models.gguf.index import INDEX, GgufIndex, Origin
from rowmill.models.gguf.layout import match_gguf
from rowmill.models.gguf.model import GgufModel, Opener
from rowmill.models.gguf.tensors import GgufTensor
from rowmill.models.gguf.vocabulary import Vocabulary
from rowmill.models.sentence_config import MODULES

_POOLINGS = {0: None, 1: "mean", 2: "cls", 3: "lasttoken"}


def translate(origin: Origin, opener: Opener | None) -> dict[str, str]:
    """Each file's name and text, with the index last. What cannot run is refused here."""
    model, label = GgufModel(origin, opener), origin.label
    model.check_kind()
    try:
        config = config_of(model)
        network = build_network(config)
        embedding = _sentence_files(model)
    except RefusedError as error:
        message = str(error).replace("config.json", label)
        if isinstance(error, UnsupportedModelError):  # the transformers backend is no way out
            message = f"{message.partition('. Use ')[0]}. Use the model's original safetensors."
        raise RefusedError(message) from error
    vocabulary = Vocabulary(model, config["vocab_size"])
    notes = list(vocabulary.notes)
    if origin.system not in (vocabulary.chat_template or ""):
        notes.append("Its system message in Ollama is not used. To use it, give --system.")
    files = embedding | {
        "tokenizer.json": vocabulary.tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(vocabulary.settings()),
        "config.json": json.dumps(config | {"eos_token_id": vocabulary.end_tokens()}, indent=2),
    }
    index = GgufIndex(
        label=label,
        files=tuple(map(str, origin.paths)),
        identity=origin.identity,
        architecture=model.architecture,
        quantisation=model.quantisation,
        tensors=model.tensors,
        notes=tuple(notes),
        derived=tuple(files),
    )
    _check_types(label, list(match_gguf(network, index).values()))
    return files | {INDEX: index.text()}


def _sentence_files(model: GgufModel) -> dict[str, str]:
    """An embedding gets length one, as it does in llama.cpp's server and in Ollama."""
    keys = model.section(f"{model.architecture}.")
    keys.expect("pooling_type", *_POOLINGS)  # a reranker has another
    if not (pooling := _POOLINGS[keys.values.get("pooling_type", 0)]):
        return {}
    kinds = ["Transformer", "Pooling"] + ["Normalize"] * keys.flag("normalize_embeddings", True)
    modules = [{"type": kind, "path": kind if kind == "Pooling" else ""} for kind in kinds]
    return {
        MODULES: json.dumps(modules),
        "Pooling/config.json": json.dumps({"pooling_mode": pooling}),
    }


def _check_types(label: str, tensors: Sequence[GgufTensor]) -> None:
    import gguf

    for name, run in {run.type: run for tensor in tensors for run in tensor.runs}.items():
        kind = gguf.GGMLQuantizationType[name]
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError as error:
            raise RefusedError(
                f"{run.name} in {label} is stored as {name}, which the gguf package cannot "
                "dequantise. Use a common quantisation, such as Q4_K_M."
            ) from error
