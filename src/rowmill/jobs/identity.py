"""Everything that decides a job's answers, so that a resumed job cannot mix two of them."""

import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rowmill.errors import RefusedError
from rowmill.jobs.journal import Journal
from rowmill.jobs.options import Options, flag
from rowmill.models.digest import file_digest, text_digest
from rowmill.models.hub import locate, locate_adapter

_CONTENTS = ("input", "model_files", "adapter")  # compared by digest, which is not worth showing
_NAMES = {"input": "the input", "model_files": "the model's files"}
_MODEL_FILES = (".json", ".jinja", ".safetensors")


def model_settings(options: Options) -> dict[str, Any]:
    if options.mock:
        return {"mock": True}
    settings = {"model": os.fspath(options.model), **options.given("precision", "backend")}
    if options.ray is None:  # a cluster's files may not be on this machine
        settings["model_files"] = _model_digest(settings["model"])
    if options.adapter is not None:
        try:
            folder = locate_adapter(os.fspath(options.adapter))
            settings["adapter"] = _digest(folder, "adapter_")
        except RefusedError:
            if options.ray is None:
                raise
            settings["adapter"] = os.fspath(options.adapter)
    return settings


def _model_digest(model: str) -> str:
    folder = locate(model, weights=False)
    if not Path(model).expanduser().is_dir():
        return folder.name  # the Hub's commit
    return _digest(folder, ("config", "generation_", "tokenizer", "chat_", "special_", "model"))


def _digest(folder: Path, starts: str | tuple[str, ...]) -> str:
    files = [path for path in sorted(folder.iterdir()) if path.name.startswith(starts)]
    return text_digest(*(file_digest(path) for path in files if path.suffix in _MODEL_FILES))


def function_name(function: object) -> str:
    """Changes when the function is edited, where its source can be found."""
    name = getattr(function, "__qualname__", type(function).__qualname__)
    try:
        return f"{name} ({text_digest(inspect.getsource(function))[:8]})"  # type: ignore[arg-type]
    except (OSError, TypeError):
        return name


def check_same_job(journal: Journal, settings: Mapping[str, Any]) -> None:
    """Settings at their defaults are left out, so that a later release can add one."""
    now = json.loads(json.dumps(settings))
    before = journal.remember("settings", now)
    names = [name for name in before | now if before.get(name) != now.get(name)]
    if "model" in names or "model_files" not in before.keys() & now.keys():
        names = [name for name in names if name != "model_files"]
    if names:
        changes = "; ".join(_change(name, before.get(name), now.get(name)) for name in names)
        raise RefusedError(
            f"{journal.path} holds {journal.rows:,} finished rows of a job that differs from this "
            f"one: {changes}. Undo that to resume, or use --restart to drop those rows."
        )


def _change(name: str, before: object, now: object) -> str:
    if name in _CONTENTS and before is not None and now is not None:
        return f"{_NAMES.get(name) or flag(name)} changed"
    return f"{flag(name)} was {_shown(name, before)} and is now {_shown(name, now)}"


def _shown(name: str, value: object) -> str:
    if value is None:
        return "not given"
    return "given" if value is True or name in _CONTENTS else f"{value!r:.80}"
