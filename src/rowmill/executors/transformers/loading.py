"""Loads a checkpoint with Transformers: safetensors only, and never the checkpoint's own code."""

import json
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rowmill.backends.protocol import Shape
from rowmill.backends.torch.devices import activation_type, default_precision, is_out_of_memory
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.executors.transformers.adapters import with_adapters
from rowmill.executors.transformers.decoding import PAD, Decoding
from rowmill.models.config import end_tokens, read_config, stated_context
from rowmill.models.hub import locate, plain_name

log = logging.getLogger(__name__)

_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "Model")
# An implementation named like a repository is a kernel that Transformers would fetch and run.
_REMOTE_KERNEL = re.compile(r'_implementation\w*": (\{[^}]*|"[^"]*)/')


@dataclass(frozen=True)
class Loaded:
    model: Any
    shape: Shape
    precision: str
    end_tokens: tuple[int, ...]
    pads: bool  # padding leaves its results alone


def load_model(settings: EngineSettings) -> Loaded:
    precision = settings.precision or default_precision(settings.device)
    if precision == "int8":
        raise RefusedError(
            "The transformers backend has no int8. Use --precision float32, bfloat16 or float16."
        )
    dtype = activation_type(settings.device, precision)
    name, folder = plain_name(settings.model), locate(settings.model, weights=False)
    _check_config(name, read_config(folder))
    _check_readable(name, folder)
    folder = locate(settings.model)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    with _quiet():
        try:
            model = with_adapters(_read(folder, dtype), settings).to(settings.device).eval()
            vocabulary, pads = _try_out(model)
            config = model.config.get_text_config(decoder=True)
            shape = _shape(config, vocabulary)
        except RefusedError:
            raise
        except Exception as error:  # each architecture, quantiser and version raises its own
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            way_out = "Use a larger device" if is_out_of_memory(error) else "Upgrade Transformers"
            raise RefusedError(
                f"Transformers cannot run {name} on {settings.device} "
                f"({type(error).__name__}: {reason}). {way_out}, or use another model."
            ) from error
    if not pads:
        log.warning("Padding changes this model's results, so a batch holds prompts of one length.")
    nested = getattr(config, "eos_token_id", None)
    ends = (*end_tokens(folder), *([nested] if isinstance(nested, int) else nested or ()))
    return Loaded(model, shape, precision, ends, pads)


def _check_config(name: str, config: dict[str, Any]) -> None:
    kind = config.get("model_type")
    known = isinstance(kind, str) and kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if (config.get("auto_map") and not known) or _REMOTE_KERNEL.search(json.dumps(config)):
        raise RefusedError(
            f"{name} calls for code from the Hub in its config.json, and rowmill never runs "
            "remote code. Use a model that Transformers itself implements."
        )
    if not known:
        raise RefusedError(
            f"Transformers {transformers.__version__} has no causal language model of type "
            f"{kind!r:.80}, which {name} is. Upgrade Transformers, or use another model."
        )
    classes = config.get("architectures") or []
    if not isinstance(classes, list) or not all(str(c).endswith(_GENERATING) for c in classes):
        raise RefusedError(f"{name} is {classes!s:.200}. Use a causal language model.")
    if not str(config.get("transformers_weights", ".safetensors")).endswith(
        (".safetensors", ".safetensors.index.json")
    ):
        raise RefusedError(f"{name}'s config.json names weights that are not in safetensors.")


def _check_readable(name: str, folder: Path) -> None:
    """Before the weights are downloaded."""
    with _quiet():
        try:
            transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        except Exception as error:  # each architecture checks its options in its own way
            reason = " ".join(str(error).split())[:300].rstrip(".")
            raise RefusedError(
                f"Transformers {transformers.__version__} cannot read the config.json of {name} "
                f"({reason}). Correct that file, upgrade Transformers, or use another model."
            ) from error


def _read(folder: Path, dtype: torch.dtype) -> Any:
    loader: Any = transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(
        folder,
        dtype=dtype,
        trust_remote_code=False,
        use_safetensors=True,
        local_files_only=True,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):  # Transformers fills them with random values
        raise RefusedError(
            f"{folder} has no tensor {missing[0]}, which its config.json calls for. "
            "Check that the config and the weights belong together."
        )
    # The checkpoint's penalties and end tokens must not act before ours.
    cache = model.generation_config.cache_implementation
    model.generation_config = transformers.GenerationConfig(  # type: ignore[no-untyped-call]
        do_sample=False, pad_token_id=PAD, cache_implementation=cache, disable_compile=True
    )
    return model


def _try_out(model: Any) -> tuple[int, bool]:
    """The vocabulary's size, and whether a padded row gets the logits that it gets alone."""

    def second_logits(rows: list[list[int]]) -> torch.Tensor:
        decoding = Decoding(model, rows, steps=2)
        try:
            decoding.logits()
            return decoding.logits([5] * len(rows))[0]
        finally:
            decoding.close()

    alone, padded = second_logits([[3, 4]]), second_logits([[3, 4], list(range(3, 11))])
    allowed = alone > torch.finfo(torch.float32).min
    error = (alone - padded)[allowed].norm() / (alone[allowed] - alone[allowed].mean()).norm()
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
    return len(alone), not bool(error > tolerance)


def _shape(config: Any, vocabulary: int) -> Shape:
    """Where layers differ, each size is the largest, so that memory is not underestimated."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]

    def size(name: str, default: int) -> int:
        values = (getattr(layer, name, None) for layer in layers)
        return max((v for v in values if isinstance(v, int) and v > 0), default=default)

    hidden, heads = size("hidden_size", default=1), size("num_attention_heads", default=1)
    return Shape(
        layers=size("num_hidden_layers", default=1),
        hidden=hidden,
        heads=heads,
        kv_heads=size("num_key_value_heads", default=heads),
        head_size=size("head_dim", default=max(1, hidden // heads)),
        vocabulary=vocabulary,
        context=stated_context(config.to_dict()),
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """Transformers' progress bars and reports would cut across ours."""
    switches: Any = transformers.logging
    verbosity, bars = switches.get_verbosity(), switches.is_progress_bar_enabled()
    switches.set_verbosity_error()
    switches.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        switches.set_verbosity(verbosity)
        if bars:
            switches.enable_progress_bar()
