"""Finds a model or an adapter: in a folder, in the Hugging Face cache, or else on the Hub.

A Hub id may carry a revision, as in `owner/name@v2`. Without one it means `main`. A branch means
the commit that the cache has for it, and the Hub's newest only where the cache has none.

A GGUF model is a file, `owner/name:QUANT` or `ollama:NAME`. Its folder is made from its header.
"""

import logging
from functools import partial
from pathlib import Path

from rowmill.errors import RefusedError
from rowmill.models import fetching, files, local
from rowmill.models.hub_cache import CachedCommit, find_snapshot
from rowmill.models.naming import HubId, is_hub_id, is_ollama, parse_hub_id

log = logging.getLogger(__name__)


def locate(model: str | Path, *, weights: bool = True, embeds: bool = False) -> Path:
    """The model's folder. Without `weights`, only its config and tokenizer need be there.

    `embeds` says that it matters whether even a decoder has sentence-transformers' files.
    """
    hub_id = parse_hub_id(model)
    if hub_id and hub_id.quant:
        from rowmill.models.gguf.on_hub import locate_on_hub

        connect = partial(fetching.connect, hub_id)
        return locate_on_hub(
            hub_id.repository, hub_id.quant, hub_id.revision, connect, weights=weights
        )
    if folder := local.gguf_folder(model):
        return folder
    if hub_id:
        return fetching.fetch_model(hub_id, weights=weights, embeds=embeds)
    return local.model_folder(model, weights=weights)


def on_disk(model: str | Path) -> Path | None:
    """The folder of a model whose config is on this machine. It never asks the Hub."""
    hub_id = parse_hub_id(model)
    if hub_id and hub_id.quant:
        from rowmill.models.gguf.on_hub import cached_on_hub

        return cached_on_hub(hub_id.repository, hub_id.quant, hub_id.revision)
    if folder := local.gguf_folder(model):
        return folder
    if hub_id:
        cached = _snapshot(hub_id)
        return cached.folder if cached and cached.has(files.CONFIG) else None
    folder = local.existing_folder(model)
    return folder if (folder / files.CONFIG).is_file() else None


def locate_adapter(adapter: str | Path) -> Path:
    hub_id, text = parse_hub_id(adapter), str(adapter)
    if (hub_id and hub_id.quant) or is_ollama(text) or text.lower().endswith(".gguf"):
        raise RefusedError(
            f"{adapter} is in GGUF format, and --adapter takes only PEFT's. Give the folder or Hub "
            f"id that it was converted from, which has an {files.ADAPTER_CONFIG}."
        )
    if hub_id:
        return fetching.fetch_adapter(hub_id)
    folder = local.existing_folder(adapter)
    files.check_adapter_files(str(folder), {path.name for path in folder.iterdir()})
    return folder


def pin(model: str, revision: str | None = None, *, remote: bool = False) -> str:
    """A name for a model or an adapter that means the same commit on every machine.

    A folder stays as it is. If the commit cannot be learnt because the Hub is out of reach, the
    name keeps its branch, with a warning. `remote` says that other machines load the model: they
    may have a token or a folder that this one lacks, so the Hub's refusal is a warning too.
    """
    if revision is not None:
        model = with_revision(model, revision)
    if is_ollama(model):
        return _pin_ollama(model, remote=remote)
    if (hub_id := parse_hub_id(model)) is None:
        return model
    if snapshot := _snapshot(hub_id):
        return f"{plain_name(model)}@{snapshot.commit}"

    from rowmill.models.download import UnreachableError

    try:
        return f"{plain_name(model)}@{fetching.fetch_config(hub_id).snapshot.commit}"
    except RefusedError as error:
        if not remote and not isinstance(error, UnreachableError):
            raise
        log.warning(
            "This machine cannot learn which commit of %s is %s, so each machine that loads it "
            "will use its own. To be sure of one, give its full hash to --revision.",
            hub_id.repository,
            hub_id.revision,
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
    if not is_hub_id(model):
        kind = "Ollama's, whose tag says which" if is_ollama(model) else "a path"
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
    return model.partition("@")[0] if is_hub_id(model) or is_ollama(model) else model


def _snapshot(hub_id: HubId) -> CachedCommit | None:
    return find_snapshot(hub_id.repository, hub_id.revision)
