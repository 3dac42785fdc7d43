"""Finds a model in Ollama's store. It only reads, and needs no daemon."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rowmill.errors import RefusedError
from rowmill.json_files import read_json
from rowmill.models.digest import text_digest
from rowmill.models.gguf.index import Origin
from rowmill.models.naming import OLLAMA
from rowmill.paths import expanded

_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # where Linux's installer puts it
_TREES = ("manifests-v2", "manifests")  # a name in the first hides the same in the second
_PUBLIC = re.compile(r"^(https?://)?((registry\.ollama\.ai|ollama\.com)/(?=.*/))?(library/)?")
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER = "application/vnd.ollama.image."
_MOST_LISTED = 40
_MOST_TEXT = 2**16  # characters


def find_ollama(model: str) -> Origin:
    """`model` is `ollama:NAME[:TAG]`, perhaps with the `@version` that `pin` gave it."""
    asked, _, version = model[len(OLLAMA) :].lstrip("/").strip().partition("@")
    short = _PUBLIC.sub("", asked if ":" in asked.rpartition("/")[2] else f"{asked}:latest")
    manifests = list(_manifests())
    for name, store, path in manifests:
        if name.lower() == short.lower():
            found = _origin(OLLAMA + name, store, path)
            if version not in ("", found.identity):
                raise RefusedError(
                    f"{found.label} in {store} is not the version {version:.80} that the job began "
                    f"with. Run `ollama pull {name}` on every machine, and start it again."
                )
            return found
    names = sorted({name for name, _, _ in manifests})
    stores = " or ".join(map(str, _stores()))
    if not names:
        raise RefusedError(
            f"Ollama has no models in {stores}. Run `ollama pull {asked:.200}`, or set "
            "OLLAMA_MODELS to the folder that holds its manifests and blobs."
        )
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    raise RefusedError(
        f"Ollama has no {short:.200} in {stores}. It has: {', '.join(names[:_MOST_LISTED])}{more}. "
        f"Use one of those, or run `ollama pull {asked:.200}`."
    )


def _stores() -> list[Path]:
    if stated := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [expanded(stated).absolute()]
    service = [_SERVICE_STORE] if os.path.isdir(_SERVICE_STORE) else []  # noqa: PTH112 (no raising)
    return [Path.home() / ".ollama" / "models", *service]


def _manifests() -> Iterator[tuple[str, Path, Path]]:
    """Each one's name as `ollama list` shows it, its store, and its file."""
    for store in _stores():
        for tree in _TREES:
            try:
                paths = sorted(filter(Path.is_file, (store / tree).glob("*/*/*/[!.]*")))
            except OSError as error:
                raise RefusedError(f"{store} cannot be read: {error.strerror}.") from error
            for path in paths:
                host, namespace, model, tag = path.parts[-4:]
                name = f"{host.replace('%3A', ':')}/{namespace}/{model}:{tag}"
                yield _PUBLIC.sub("", name), store, path


def _origin(name: str, store: Path, path: Path) -> Origin:
    again = f"Run `ollama pull {name[len(OLLAMA) :]}` again."
    try:
        manifest = _pulled(store, read_json(path))
        layers: dict[str, list[Path]] = {}
        for layer in manifest["layers"] or ():
            kind = layer["mediaType"].removeprefix(_LAYER)
            layers.setdefault(kind, []).append(_blob(store, layer))
        config = _text([_blob(store, manifest["config"])]) if manifest.get("config") else ""
        renderer = str(json.loads(config or "{}").get("renderer") or "")
    except (TypeError, KeyError, AttributeError, ValueError, RecursionError, RefusedError) as error:
        raise RefusedError(f"{path}, the manifest of {name}, is damaged. {again}") from error
    if "adapter" in layers:
        raise RefusedError(
            f"{name} adds a LoRA adapter in GGUF to another model, and rowmill reads only PEFT's. "
            "Give that model to --model, and the adapter's original folder to --adapter."
        )
    if not (blobs := layers.get("model")):
        what = "is stored for MLX" if "tensor" in layers else "runs in Ollama's cloud"
        raise RefusedError(f"{name} has no GGUF file here: it {what}. Pull another of its tags.")
    if missing := [blob for blob in blobs if not blob.is_file()]:
        raise RefusedError(f"{name} lacks its weights, {missing[0]}. {again}")
    return Origin(
        name,
        tuple(blobs),
        identity=text_digest(*sorted(blob.name for blob in blobs))[:12],
        chat_hint=renderer or _text(layers.get("template")),
        system=_text(layers.get("system")).strip(),
    )


def _pulled(store: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    """A list of manifests has one for each of Ollama's runners, of which some were pulled."""
    children = sorted(
        manifest.get("manifests") or [],
        key=lambda child: (child.get("runner") != "llamacpp", child.get("runner") == "mlx"),
    )
    for child in children:
        if child.get("layers"):
            return dict(child)
        if (blob := _blob(store, child)).is_file():
            return read_json(blob)
    return manifest


def _text(blobs: list[Path] | None) -> str:
    """Of a small layer, which the model can do without."""
    with contextlib.suppress(OSError):
        for blob in blobs or ():
            with blob.open(encoding="utf-8", errors="replace") as file:
                return file.read(_MOST_TEXT)
    return ""


def _blob(store: Path, layer: dict[str, Any]) -> Path:
    digest = _DIGEST.fullmatch(layer["digest"])
    if not digest:
        raise KeyError("digest")
    return store / "blobs" / f"sha256-{digest[1]}"
