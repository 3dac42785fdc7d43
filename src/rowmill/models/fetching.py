"""Fetches those files of a safetensors model or an adapter that the Hugging Face cache lacks."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rowmill.errors import RefusedError
from rowmill.json_files import read_json
from rowmill.models import files
from rowmill.models.config import read_config
from rowmill.models.hub_cache import CachedCommit, find_snapshot
from rowmill.models.kinds import check_kind
from rowmill.models.naming import HubId
from rowmill.models.sentence_config import MODULES, is_embedding_model, sentence_files

if TYPE_CHECKING:
    from rowmill.models.download import Repository

log = logging.getLogger(__name__)

# Snapshots in use although the Hub could not confirm them. A start locates its model many times.
_unconfirmed: set[Path] = set()


def fetch_model(hub_id: HubId, *, weights: bool, embeds: bool) -> Path:
    """Its folder in the cache. The options are those of `locate`."""
    name = hub_id.repository
    cached = find_snapshot(name, hub_id.revision)
    if cached and cached.has(files.CONFIG):
        check_kind(name, read_config(cached.folder))
        if not weights or files.has_weights(cached.folder):
            return _completed(cached, embeds or is_embedding_model(cached.folder))

    repository = fetch_config(hub_id)
    folder = repository.snapshot.folder
    _refuse_gguf_repository(repository)
    if files.CONFIG not in repository.names:
        raise files.no_config(name, repository.names)
    check_kind(name, read_config(folder))
    if weights and not {files.WEIGHTS, files.INDEX} & repository.names:
        raise files.no_weights(name, repository.names)
    _fetch_companions(repository)
    if weights and not files.has_weights(folder):
        _fetch_weights(repository)
    return folder


def fetch_adapter(hub_id: HubId) -> Path:
    cached = find_snapshot(hub_id.repository, hub_id.revision)
    if cached and cached.has(files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS):
        return cached.folder
    repository = fetch_config(hub_id)
    files.check_adapter_files(hub_id.repository, repository.names)
    repository.fetch([files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS])
    return repository.snapshot.folder


def connect(hub_id: HubId) -> "Repository":
    """At the commit that the cache has for the revision, or else at the Hub's."""
    from rowmill.models.download import Repository

    cached = find_snapshot(hub_id.repository, hub_id.revision)
    return Repository(hub_id.repository, cached.commit if cached else hub_id.revision)


def fetch_config(hub_id: HubId) -> "Repository":
    """Also records the commit in the cache, so that the revision means the same from now on."""
    repository = connect(hub_id)
    repository.fetch({files.CONFIG, files.ADAPTER_CONFIG} & repository.names)
    repository.snapshot.add_ref(hub_id.revision)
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
    """What the cache lacks that the model may have, and would give wrong answers without."""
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
    return files.COMPANIONS + (() if "tokenizer.json" in present else files.OLDER_TOKENIZER)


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


def _refuse_gguf_repository(repository: "Repository") -> None:
    name, names = repository.snapshot.name, repository.names
    if not {files.WEIGHTS, files.INDEX} & names and any(n.endswith(".gguf") for n in names):
        from rowmill.models.gguf.on_hub import offer

        raise RefusedError(f"{name} is a repository of GGUF files. {offer(name, names)}")
