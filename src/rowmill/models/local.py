"""Finds a model or an adapter on this machine: in a folder, a GGUF file or Ollama's store."""

import contextlib
import os
import re
from pathlib import Path

from rowmill.errors import RefusedError
from rowmill.models import files
from rowmill.models.config import read_config
from rowmill.models.kinds import check_kind
from rowmill.models.naming import OLLAMA, is_ollama
from rowmill.paths import expanded

_OLLAMA_NAME = re.compile(r"\w[\w./-]{1,199}:\w[\w.-]{0,79}", re.ASCII)


def model_folder(given: str | Path, *, weights: bool) -> Path:
    """A folder of safetensors. Without `weights`, it need only have a config."""
    folder = existing_folder(given)
    _refuse_gguf_folder(folder)
    if not (folder / files.CONFIG).is_file():
        raise files.no_config(str(folder), (path.name for path in folder.iterdir()))
    check_kind(str(folder), read_config(folder))
    if weights:
        files.weight_files(folder)
    return folder


def existing_folder(given: str | Path) -> Path:
    """`given` is known to be no Hub id."""
    text = str(given)
    path = expanded(text)
    if text and os.path.isdir(path):  # noqa: PTH112 (Path's raises on a name that is too long)
        return path
    if os.path.isfile(path):  # noqa: PTH113
        raise RefusedError(
            f"{path} is a file. Give a GGUF file, or the folder that holds the config and weights."
        )
    tagged = _OLLAMA_NAME.fullmatch(text)
    raise RefusedError(
        f"There is no folder {text!r:.200}, and it is not a Hub id (owner/name)."
        + (f" For a model that Ollama has pulled, write {OLLAMA}{text}." if tagged else "")
    )


def gguf_folder(given: str | Path) -> Path | None:
    """The folder that stands for a GGUF file on this machine. None for any other kind of model."""
    text = os.path.expanduser(str(given))  # noqa: PTH111 (Path's raises on an unknown user)
    if isinstance(given, str) and is_ollama(text):
        from rowmill.models.gguf.folder import of_local_files
        from rowmill.models.gguf.ollama import find_ollama

        return of_local_files(find_ollama(text))
    named = text.lower().endswith(".gguf")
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
    if files.has_weights(folder):
        return
    if found := sorted(folder.glob("*.gguf"), key=_projectors_last):
        raise RefusedError(
            f"{folder} is a folder of GGUF files. Give one of them, as in --model {found[0]}."
        )


def _projectors_last(path: Path) -> tuple[bool, str]:
    return "mmproj" in path.name.lower(), path.name
