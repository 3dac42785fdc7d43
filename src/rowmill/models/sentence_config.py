"""How a model's token states become one embedding, as sentence-transformers' files state it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rowmill.errors import RefusedError
from rowmill.json_files import read_json
from rowmill.models import files
from rowmill.models.config import ConfigReader, read_config
from rowmill.models.kinds import is_encoder

MODULES = "modules.json"
MAX_MODULES = 16
_TRANSFORMER = "sentence_bert_config.json"
_PROMPTS = "config_sentence_transformers.json"
_FILES = {"Pooling": ("config.json",), "Dense": ("config.json", files.WEIGHTS)}
_FOLDER = re.compile(r"(\w[\w.-]{0,99})?")
_OLDER_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ENCODER_MODES = ("mean", "cls", "lasttoken", "mean_sqrt_len_tokens")
# The engine sums states before a decoder's final norm, so only a single token's can be normed.
_DECODER_MODES = ("lasttoken",)
_TANH = "torch.nn.modules.activation.Tanh"
_IDENTITY = "torch.nn.modules.linear.Identity"


@dataclass(frozen=True)
class Dense:
    weights: Path
    outputs: int
    bias: bool
    tanh: bool


@dataclass(frozen=True)
class UnitLength:
    """The Normalize module."""


@dataclass(frozen=True)
class SentenceConfig:
    pooling: str
    pools_prompt: bool = True
    stages: tuple[Dense | UnitLength, ...] = ()  # after the pooling, in order
    dimensions: int | None = None  # only the first so many are kept
    max_tokens: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # its name

    def prompt(self, name: str | None) -> str:
        """What goes before each text. The empty name asks for none."""
        name = self.default_prompt if name is None else name
        if name and name not in self.prompts:
            known = f"It has: {', '.join(self.prompts)}." if self.prompts else "It has none."
            raise RefusedError(f"The model has no prompt named {name!r:.80}. {known}")
        return self.prompts[name] if name else ""


def is_embedding_model(folder: Path) -> bool:
    has_config = (folder / "config.json").is_file()
    return has_config and ((folder / MODULES).is_file() or is_encoder(read_config(folder)))


def sentence_files(folder: Path) -> list[str]:
    """The files to look for. The list is whole once modules.json is in the folder."""
    if not (folder / MODULES).is_file():
        return [MODULES]
    inner = [f"{path}/{name}" for kind, path in _modules(folder) for name in _FILES.get(kind, ())]
    return [MODULES, _TRANSFORMER, _PROMPTS, *(name for name in inner if name[0] != "/")]


def read_sentence_config(folder: Path) -> SentenceConfig:
    """It reads no weights. What it does not implement, it refuses by name."""
    encoder = is_encoder(read_config(folder))
    if not (folder / MODULES).is_file():
        return SentenceConfig("mean" if encoder else "lasttoken")
    modules = _modules(folder)
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize"}:
        raise RefusedError(
            f"The model's {MODULES} lists {', '.join(kinds) or 'nothing'}. rowmill runs a "
            "Transformer, then Pooling, then any Dense and Normalize modules. Use another model."
        )
    transformer, tokenizer, named = (
        _options(folder, name, needed=False)
        for name in (_TRANSFORMER, "tokenizer_config.json", _PROMPTS)
    )
    _expect(transformer, "transformer_task", "feature-extraction")
    _expect(transformer, "module_output_name", "token_embeddings")
    _expect(transformer, "processing_kwargs", {})
    _expect(tokenizer, "truncation_side", "right")
    if "message" in transformer.section("modality_config").values:
        raise _unfollowed("puts each text in a chat template (modality_config)")
    pooling = _options(folder, f"{modules[1][1]}/config.json")
    prompts = named.section("prompts").values
    return SentenceConfig(
        pooling=_mode(pooling, _ENCODER_MODES if encoder else _DECODER_MODES),
        pools_prompt=pooling.flag("include_prompt", True),
        stages=tuple(
            _dense(folder, path) if kind == "Dense" else UnitLength() for kind, path in modules[2:]
        ),
        dimensions=named.size("truncate_dim") if named.has("truncate_dim") else None,
        max_tokens=_max_tokens(transformer, tokenizer),
        lower_case=transformer.flag("do_lower_case"),
        prompts={name: str(text or "") for name, text in prompts.items()},
        default_prompt=str(named.values.get("default_prompt_name") or "") or None,
    )


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each one's class, and its folder. A class from another package keeps its whole name."""
    path = folder / MODULES
    try:
        modules = [(entry["type"], entry["path"]) for entry in json.loads(path.read_bytes())]
        if len(modules) > MAX_MODULES or not all(_FOLDER.fullmatch(at) for _, at in modules):
            raise ValueError(f"over {MAX_MODULES} modules, or one outside the model's folder")
        return [(re.sub(r"^sentence_transformers\..*\.", "", t), at) for t, at in modules]
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise RefusedError(f"{path} is no list of modules ({error}). Download it again.") from error


def _options(folder: Path, name: str, *, needed: bool = True) -> ConfigReader:
    path = folder / name.removeprefix("/")
    return ConfigReader(read_json(path) if needed or path.is_file() else {}, name)


def _mode(pooling: ConfigReader, known: tuple[str, ...]) -> str:
    stated = pooling.values.get("pooling_mode")
    if stated is None:
        stated = [mode for name, mode in _OLDER_MODES.items() if pooling.flag(name)] or "mean"
    mode = " + ".join(map(str, stated)) if isinstance(stated, list) else str(stated)
    if mode not in known:
        kind = "a decoder" if known == _DECODER_MODES else "an encoder"
        raise RefusedError(
            f"The model pools by {mode:.80} ({pooling.source}), and rowmill pools {kind} only by "
            f"{' or '.join(known)}. Use another model."
        )
    return mode


def _dense(folder: Path, path: str) -> Dense:
    config = _options(folder, f"{path}/config.json")
    _expect(config, "activation_function", _TANH, _IDENTITY)
    _expect(config, "use_residual", False)
    for name in ("module_input_name", "module_output_name"):
        _expect(config, name, "sentence_embedding")
    if not (weights := folder / path / files.WEIGHTS).is_file():
        raise RefusedError(
            f"The model has no {path}/{files.WEIGHTS}. rowmill loads no pickle in its place: if "
            "you trust the model, load it with sentence-transformers and call save_pretrained."
        )
    tanh = config.values.get("activation_function") != _IDENTITY
    return Dense(weights, config.size("out_features"), config.flag("bias", True), tanh)


def _max_tokens(transformer: ConfigReader, tokenizer: ConfigReader) -> int | None:
    if transformer.has("max_seq_length"):
        return transformer.size("max_seq_length")
    stated = tokenizer.values.get("model_max_length")  # 1e30 stands for no limit
    return stated if type(stated) is int and stated > 0 else None


def _expect(options: ConfigReader, name: str, *known: object) -> None:
    if options.has(name) and options.values[name] not in known:
        raise _unfollowed(f"sets {name} to {options.values[name]!r:.80} ({options.source})")


def _unfollowed(what: str) -> RefusedError:
    return RefusedError(f"The model {what}, which rowmill does not implement. Use another model.")
