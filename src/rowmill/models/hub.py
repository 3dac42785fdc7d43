"""Finds a model or an adapter: in a folder, in the Hugging Face cache, or else on the Hub.

A Hub id may carry a revision, as in `owner/name@v2`. Without one it means `main`. A branch means
the commit that the cache has for it, and the Hub's newest only where the cache has none.

A GGUF model is a file, `owner/name:QUANT` or `ollama:NAME`. Its folder is made from its header.
"""

import contextlib
import logging
import os
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rowmill.errors import RefusedError
from rowmill.models import files
from rowmill.models.config import read_config, read_json
from rowmill.models.hub_cache import CachedCommit, find_snapshot
from rowmill.models.kinds import check_kind
from rowmill.models.sentence_config import MODULES, is_embedding_model, sentence_files

if TYPE_CHECKING:
    from rowmill.models.download import Repository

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
_OLDER_TOKENIZER = ("vocab.json", "merges.txt", "added_tokens.json")  # in place of tokenizer.json
_OLLAMA = "ollama:"
_OLLAMA_NAME = re.compile(r"\w[\w./-]{1,199}:\w[\w.-]{0,79}", re.ASCII)
_QUANT = re.compile(r"\w[\w./+-]{0,255}", re.ASCII)  # or a file's whole name
_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]{0,99}(/\w[\w.+-]{0,99}){0,4}")
# Snapshots in use although the Hub could not confirm them. A start locates its model many times.
_unconfirmed: set[Path] = set()


def pin(model: str, revision: str | None = None, *, remote: bool = False) -> str:
    """A name for a model or an adapter that means the same commit on every machine.

    A folder stays as it is. If the commit cannot be learnt because the Hub is out of reach, the
    name keeps its branch, with a warning. `remote` says that other machines load the model: they
    may have a token or a folder that this one lacks, so the Hub's refusal is a warning too.
    """
    if revision is not None:
        model = with_revision(model, revision)
    if _is_ollama(model):
        return _pin_ollama(model, remote=remote)
    if not _is_hub_id(model):
        return model
    name, revision = _split(model)
    if snapshot := find_snapshot(name, revision):
        return f"{plain_name(model)}@{snapshot.commit}"

    from rowmill.models.download import UnreachableError

    try:
        return f"{plain_name(model)}@{_open(name, revision).snapshot.commit}"
    except RefusedError as error:
        if not remote and not isinstance(error, UnreachableError):
            raise
        log.warning(
            "This machine cannot learn which commit of %s is %s, so each machine that loads it "
            "will use its own. To be sure of one, give its full hash to --revision.",
            *(name, revision),
        )
        return model


def _pin_ollama(model: str, *, remote: bool) -> str:
    from rowmill.models.gguf.ollama import find_ollama

    try:
        return f"{plain_name(model)}@{find_ollama(model).identity}"
    except RefusedError:
        if not remote:
            raise
        log.warning("This machine cannot read %s, so each that loads it will use its own.", model)
        return model


def with_revision(model: str, revision: str) -> str:
    if not _is_hub_id(model):
        kind = "Ollama's, whose tag says which" if _is_ollama(model) else "a path"
        raise RefusedError(
            f"--revision is for a model on the Hub, and {model!r:.200} is {kind}. "
            "Leave it out, or give the model's Hub id (owner/name)."
        )
    name, at, carried = model.partition("@")
    if at and carried != revision:
        raise RefusedError(f"{model} names a revision, and so does --revision. Give one.")
    return f"{name}@{revision.strip()}"


def plain_name(model: str) -> str:
    """The name without its revision, for messages and reports."""
    return model.partition("@")[0] if _is_hub_id(model) or _is_ollama(model) else model


def locate(model: str | Path, *, weights: bool = True, embeds: bool = False) -> Path:
    """The model's folder. Without `weights`, only its config and tokenizer need be there.

    `embeds` says that it matters whether even a decoder has sentence-transformers' files.
    """
    if folder := _local_gguf(model):
        return folder
    if quant := _quant(model):
        from rowmill.models.gguf.on_hub import locate_on_hub

        name, revision = _split(str(model))
        connect = partial(_repository, name, revision)
        return locate_on_hub(name, quant, revision, connect, weights=weights)
    if folder := _local_folder(model):
        _refuse_gguf_folder(folder)
        if not (folder / CONFIG).is_file():
            raise files.no_config(str(folder), (path.name for path in folder.iterdir()))
        check_kind(str(folder), read_config(folder))
        if weights:
            files.weight_files(folder)
        return folder

    name, revision = _split(str(model))
    cached = _snapshot(model)
    if cached and cached.has(CONFIG):
        check_kind(name, read_config(cached.folder))
        if not weights or _has_weights(cached.folder):
            return _completed(cached, embeds or is_embedding_model(cached.folder))

    repository = _open(name, revision)
    folder = repository.snapshot.folder
    _refuse_gguf_repository(repository)
    if CONFIG not in repository.names:
        raise files.no_config(name, repository.names)
    check_kind(name, read_config(folder))
    if weights and not {files.WEIGHTS, files.INDEX} & repository.names:
        raise files.no_weights(name, repository.names)
    _fetch_companions(repository)
    if weights and not _has_weights(folder):
        _fetch_weights(repository)
    return folder


def on_disk(model: str | Path) -> Path | None:
    """The folder of a model whose config is on this machine. It never asks the Hub."""
    if quant := _quant(model):
        from rowmill.models.gguf.on_hub import cached_on_hub

        name, revision = _split(str(model))
        return cached_on_hub(name, quant, revision)
    folder = _local_gguf(model) or _local_folder(model)
    if not folder and (cached := _snapshot(model)):
        folder = cached.folder
    return folder if folder and (folder / CONFIG).is_file() else None


def locate_adapter(adapter: str | Path) -> Path:
    if _quant(adapter) or _is_ollama(str(adapter)) or str(adapter).lower().endswith(".gguf"):
        raise RefusedError(
            f"{adapter} is in GGUF format, and --adapter takes only PEFT's. Give the folder or Hub "
            f"id that it was converted from, which has an {ADAPTER_CONFIG}."
        )
    if folder := _local_folder(adapter):
        _check_adapter_files(str(folder), {path.name for path in folder.iterdir()})
        return folder
    name, revision = _split(str(adapter))
    cached = _snapshot(adapter)
    if cached and cached.has(ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        return cached.folder
    repository = _open(name, revision)
    _check_adapter_files(name, repository.names)
    repository.fetch([ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    return repository.snapshot.folder


def _repository(name: str, revision: str) -> "Repository":
    """The commit that a revision means here."""
    from rowmill.models.download import Repository

    cached = find_snapshot(name, revision)
    return Repository(name, cached.commit if cached else revision)


def _open(name: str, revision: str) -> "Repository":
    """With its config fetched."""
    repository = _repository(name, revision)
    repository.fetch({CONFIG, ADAPTER_CONFIG} & repository.names)
    repository.snapshot.add_ref(revision)
    return repository


def _completed(cached: CachedCommit, embeds: bool) -> Path:
    """Another program may have fetched only some small files, with no record of the others."""
    wanted = _companions(["tokenizer.json"] if cached.has("tokenizer.json") else [])
    unknown = [file for file in wanted if not cached.is_settled(file)]
    modules = (
        [f for f in sentence_files(cached.folder) if not cached.is_settled(f)] if embeds else []
    )
    if not modules and (not unknown or cached.folder in _unconfirmed):
        return cached.folder

    from rowmill.models.download import Repository

    lacking = modules[0] if modules else _essential(cached, unknown)
    try:
        repository = Repository(cached.name, cached.commit, retry=lacking is not None)
    except RefusedError as error:
        if lacking:
            raise RefusedError(
                f"The cache has no {lacking} for {cached.name}, and no record that the model has "
                f"none. If it has none, give {cached.folder} to --model. {error}"
            ) from error
        log.info("The Hub did not list the files of %s: using those in the cache.", cached.name)
        _unconfirmed.add(cached.folder)
    else:
        _refuse_gguf_repository(repository)
        _fetch_companions(repository)
    return cached.folder


def _essential(cached: CachedCommit, unknown: list[str]) -> str | None:
    """What the model may have, and would give wrong answers without."""
    if not cached.has("tokenizer.json") and not cached.has("vocab.json", "merges.txt"):
        return "tokenizer"
    if "tokenizer_config.json" in unknown:
        return "tokenizer_config.json"
    if is_embedding_model(cached.folder):
        return None
    if "chat_template.jinja" in unknown and not cached.has("chat_template.json"):
        settings = cached.folder / "tokenizer_config.json"
        if not (settings.is_file() and read_json(settings).get("chat_template")):
            return "chat template"
    return None


def _companions(present: Iterable[str]) -> tuple[str, ...]:
    return _COMPANIONS if "tokenizer.json" in present else _COMPANIONS + _OLDER_TOKENIZER


def _fetch_companions(repository: "Repository") -> None:
    repository.fetch({MODULES} & repository.names)  # it names the other files of its kind
    wanted = {*_companions(repository.names), *sentence_files(repository.snapshot.folder)}
    repository.fetch(wanted & repository.names)
    repository.snapshot.note_absent(wanted - repository.names)


def _fetch_weights(repository: "Repository") -> None:
    name = repository.snapshot.name
    log.info("Downloading the weights of %s.", name)
    shards = [files.WEIGHTS]
    if files.WEIGHTS not in repository.names:
        repository.fetch([files.INDEX])
        shards = files.shard_names(repository.snapshot.folder / files.INDEX)
    if missing := sorted(set(shards) - repository.names):
        raise RefusedError(f"{name} lacks its shard {missing[0]}. Use another copy of it.")
    repository.fetch(shards)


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


def _local_gguf(given: str | Path) -> Path | None:
    """The folder that stands for a GGUF file on this machine. None for any other kind of model."""
    text = os.path.expanduser(str(given))  # noqa: PTH111 (Path's raises on an unknown user)
    if isinstance(given, str) and _is_ollama(text):
        from rowmill.models.gguf.folder import of_local_files
        from rowmill.models.gguf.ollama import find_ollama

        return of_local_files(find_ollama(text))
    named = text.lower().endswith(".gguf") and not _quant(given)
    if os.path.isdir(text) or not (named or _starts_as_gguf(text)):  # noqa: PTH112
        return None
    from rowmill.models.gguf.folder import of_file

    return of_file(Path(os.path.abspath(text)))  # noqa: PTH100 (a link keeps its own name)


def _starts_as_gguf(path: str) -> bool:
    """Ollama's blobs have no extension."""
    with contextlib.suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(4) == b"GGUF"
    return False


def _refuse_gguf_folder(folder: Path) -> None:
    if not _has_weights(folder) and (found := sorted(folder.glob("*.gguf"), key=_projectors_last)):
        raise RefusedError(
            f"{folder} is a folder of GGUF files. Give one of them, as in --model {found[0]}."
        )


def _projectors_last(path: Path) -> tuple[bool, str]:
    return "mmproj" in path.name.lower(), path.name


def _refuse_gguf_repository(repository: "Repository") -> None:
    name, names = repository.snapshot.name, repository.names
    if not {files.WEIGHTS, files.INDEX} & names and any(n.endswith(".gguf") for n in names):
        from rowmill.models.gguf.on_hub import offer

        raise RefusedError(f"{name} is a repository of GGUF files. {offer(name, names)}")


def _local_folder(given: str | Path) -> Path | None:
    """None for what can only be a Hub id."""
    text = str(given)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises on an unknown user)
    if text and os.path.isdir(path):  # noqa: PTH112 (Path's raises on a name that is too long)
        return path
    if os.path.isfile(path):  # noqa: PTH113
        raise RefusedError(
            f"{path} is a file. Give a GGUF file, or the folder that holds the config and weights."
        )
    if isinstance(given, Path) or not _is_hub_id(text):
        tagged = _OLLAMA_NAME.fullmatch(text)
        raise RefusedError(
            f"There is no folder {text!r:.200}, and it is not a Hub id (owner/name)."
            + (f" For a model that Ollama has pulled, write {_OLLAMA}{text}." if tagged else "")
        )
    return None


def _is_hub_id(text: str) -> bool:
    name, colon, quant = text.partition("@")[0].partition(":")
    spelled = _HUB_ID.fullmatch(name) and "--" not in name and ".." not in name
    if colon and not ("/" in name and _QUANT.fullmatch(quant)):  # C:model is a path
        return False
    return bool(spelled) and not os.path.exists(text)  # noqa: PTH110 (as above)


def _is_ollama(text: str) -> bool:
    return text.lower().startswith(_OLLAMA)


def _quant(model: str | Path) -> str | None:
    """What follows the colon in a Hub id."""
    if isinstance(model, Path) or not _is_hub_id(model):
        return None
    return model.partition("@")[0].partition(":")[2] or None


def _split(model: str) -> tuple[str, str]:
    """A Hub id's repository and revision."""
    name, at, revision = model.partition("@")
    name = name.partition(":")[0]
    if at and not _REVISION.fullmatch(revision):
        raise RefusedError(
            f"{revision!r:.200} cannot be a revision of {name}. Give a branch, a tag or a commit."
        )
    return name, revision if at else "main"


def _snapshot(model: str | Path) -> CachedCommit | None:
    return find_snapshot(*_split(str(model)))


def _has_weights(snapshot: Path) -> bool:
    try:
        return bool(files.weight_files(snapshot))
    except RefusedError:
        return False
