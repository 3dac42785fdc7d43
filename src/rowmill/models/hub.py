"""Finds a model or an adapter: in a folder, in the Hugging Face cache, or else on the Hub."""

import logging
import os
import re
from pathlib import Path

from rowmill.errors import RefusedError
from rowmill.models import files

log = logging.getLogger(__name__)

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Beside the config, whichever of these a repository has.
_COMPANIONS = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def locate(model: str | Path, *, weights: bool = True) -> Path:
    """The model's folder. Without `weights`, only its config and tokenizer need be there."""
    if folder := _local_folder(model):
        if not (folder / CONFIG).is_file():
            raise files.no_config(str(folder), (path.name for path in folder.iterdir()))
        if weights:
            files.weight_files(folder)
        return folder

    name = str(model)
    cached = _snapshot(name)
    if cached and not ((cached / CONFIG).is_file() and (not weights or _has_weights(cached))):
        cached = None
    if cached and all(_is_settled(cached, companion) for companion in _COMPANIONS):
        return cached

    from rowmill.models.download import Repository, UnreachableError

    try:
        repository = Repository(name, _cache_root())
    except UnreachableError:
        # Another program filled the cache, and left no record of which files the model lacks.
        if cached and (cached / "tokenizer.json").is_file():
            log.info("The Hub cannot be reached: using the cached files of %s.", name)
            return cached
        raise
    if CONFIG not in repository.names:
        raise files.no_config(name, repository.names)
    if weights and not {files.WEIGHTS, files.INDEX} & repository.names:
        raise files.no_weights(name, repository.names)
    folder = repository.fetch([CONFIG, *_COMPANIONS])
    if weights and not _has_weights(folder):
        log.info("Downloading the weights of %s.", name)
        if files.WEIGHTS in repository.names:
            return repository.fetch([files.WEIGHTS])
        shards = files.shard_names(repository.fetch([files.INDEX]) / files.INDEX)
        if missing := sorted(set(shards) - repository.names):
            raise RefusedError(f"{name} lacks its shard {missing[0]}. Use another copy of it.")
        return repository.fetch(shards)
    return folder


def on_disk(model: str | Path) -> Path | None:
    """The folder of a model whose config is on this machine. It never asks the Hub."""
    folder = _local_folder(model) or _snapshot(str(model))
    return folder if folder and (folder / CONFIG).is_file() else None


def locate_adapter(adapter: str | Path) -> Path:
    wanted = {ADAPTER_CONFIG, ADAPTER_WEIGHTS}
    if folder := _local_folder(adapter):
        _check_adapter_files(str(folder), {path.name for path in folder.iterdir()})
        return folder
    cached = _snapshot(str(adapter))
    if cached and all((cached / name).is_file() for name in wanted):
        return cached

    from rowmill.models.download import Repository

    repository = Repository(str(adapter), _cache_root())
    _check_adapter_files(str(adapter), repository.names)
    return repository.fetch(sorted(wanted))


def _check_adapter_files(adapter: str, names: set[str]) -> None:
    if ADAPTER_CONFIG not in names:
        raise RefusedError(f"{adapter} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter.")
    if ADAPTER_WEIGHTS not in names:
        if "adapter_model.bin" in names:
            raise RefusedError(
                f"{adapter} has its weights only as a pickle, which can run code, so rowmill does "
                "not load it. If you trust it, load it with PEFT and call save_pretrained."
            )
        raise RefusedError(f"{adapter} has no {ADAPTER_WEIGHTS}. Download its weights.")


def _local_folder(given: str | Path) -> Path | None:
    """None for what can only be a Hub id."""
    text = str(given)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises on an unknown user)
    if text and os.path.isdir(path):  # noqa: PTH112 (Path's raises on a name that is too long)
        return path
    if os.path.isfile(path):  # noqa: PTH113
        raise RefusedError(f"{path} is a file. Give the folder that holds the config and weights.")
    if isinstance(given, Path) or not _HUB_ID.fullmatch(text) or "--" in text or ".." in text:
        raise RefusedError(
            f"There is no folder {text!r:.200}, and it is not a Hub id (owner/name)."
        )
    return None


def _cache_root() -> Path:
    """Where huggingface_hub keeps its cache. Asking it would cost a large part of a start."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{user_cache}/huggingface"
    root = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(os.path.expandvars(root or f"{home}/hub")).expanduser()


def _snapshot(name: str) -> Path | None:
    repository = _cache_root() / f"models--{name.replace('/', '--')}"
    try:
        commit = (repository / "refs" / "main").read_text("ascii").strip()
    except (OSError, ValueError):
        return None
    return repository / "snapshots" / commit if commit.isalnum() else None


def _is_settled(snapshot: Path, name: str) -> bool:
    """Whether the cache holds a file, or knows that the repository has none."""
    absent = snapshot.parents[1] / ".no_exist" / snapshot.name / name
    return (snapshot / name).is_file() or absent.is_file()


def _has_weights(snapshot: Path) -> bool:
    try:
        return bool(files.weight_files(snapshot))
    except RefusedError:
        return False
