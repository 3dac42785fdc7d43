"""Tells a Hub id and an Ollama name from a path."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from rowmill.errors import RefusedError

OLLAMA = "ollama:"
_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_QUANT = re.compile(r"\w[\w./+-]{0,255}", re.ASCII)  # or a file's whole name
_REVISION = re.compile(r"\w[\w.+-]{0,99}(/\w[\w.+-]{0,99}){0,4}")


@dataclass(frozen=True)
class HubId:
    """`owner/name[:QUANT][@revision]`."""

    repository: str
    quant: str | None  # picks one of a repository's GGUF files
    revision: str


def parse_hub_id(model: str | Path) -> HubId | None:
    """None for a path or an Ollama name. A revision that is badly spelled is refused."""
    if isinstance(model, Path) or not is_hub_id(model):
        return None
    name, at, revision = model.partition("@")
    repository, _, quant = name.partition(":")
    if at and not _REVISION.fullmatch(revision):
        raise RefusedError(
            f"{revision!r:.200} cannot be a revision of {repository}. "
            "Give a branch, a tag or a commit."
        )
    return HubId(repository, quant or None, revision if at else "main")


def is_hub_id(text: str) -> bool:
    """A file or folder that exists hides the Hub id that is spelled like it."""
    name, colon, quant = text.partition("@")[0].partition(":")
    if not _REPOSITORY.fullmatch(name) or "--" in name or ".." in name:
        return False
    if colon and not ("/" in name and _QUANT.fullmatch(quant)):  # C:model is a path
        return False
    return not os.path.exists(text)  # noqa: PTH110 (Path's raises on a name that is too long)


def is_ollama(text: str) -> bool:
    return text.lower().startswith(OLLAMA)
