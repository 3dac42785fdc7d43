"""Everything that decides a job's answers, so that a resumed job cannot mix two of them."""

import inspect
import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from rowmill.declarations import declared, flag
from rowmill.errors import RefusedError
from rowmill.executors.executor import Executor
from rowmill.jobs.job import Job
from rowmill.jobs.journal import Journal
from rowmill.models.digest import file_digest, text_digest
from rowmill.models.files import weight_files
from rowmill.models.gguf.index import is_gguf, read_index
from rowmill.models.hub import locate, locate_adapter, plain_name
from rowmill.models.sentence_config import sentence_files
from rowmill.options import Options, group
from rowmill.paths import expanded

log = logging.getLogger(__name__)

# These are compared by digest, which is not worth showing.
_CONTENTS = ("input", "documents", "questions", "task", "examples", "adapter")
_FILES = ("model_files", "proxy_files")
_NAMES = {"input": "the input", "model_files": "the model's files"}
_NAMES |= {"documents": "the documents", "questions": "the questions"}
_NAMES |= {"embed": "the command embed", "proxy_files": "the proxy's files"}
_MODEL_FILES = (".json", ".jinja", ".safetensors")
_BYTES = " with 8-bit activations"  # in a backend's description


def identity(job: Job) -> dict[str, Any]:
    """Options at their defaults are left out, so that a later release can add one."""
    options, settings = job.options, dict(job.identity())
    for name, option in declared(Options).items():
        value = getattr(options, name)
        if option.identity and value not in (option.default, ""):
            settings[name] = _function_name(value) if callable(value) else value
    if options.proxy is not None:
        settings |= {"proxy": plain_name(options.proxy), "agreement": options.agreement}
        settings |= {} if options.mock else {"proxy_files": _model_digest(options.proxy)}
    if options.mock:
        return {name: value for name, value in settings.items() if name not in group("model")}
    if options.url:  # not its address, which may change when the server is started again
        return settings | {"model": options.model, "url": True}
    settings["model"] = plain_name(options.model)  # even the default, which may change
    if options.ray is None:  # a cluster's files may not be on this machine
        settings["model_files"] = _model_digest(options.model)
        if options.embed and (folder := expanded(options.model)).is_dir():
            files = (folder / name for name in sentence_files(folder))
            settings["model_files"] += text_digest(*map(file_digest, filter(Path.is_file, files)))
    elif settings["model"] != options.model:
        settings["revision"] = options.model.partition("@")[2]
    if options.adapter is not None:
        try:
            settings["adapter"] = _digest(locate_adapter(options.adapter), "adapter_")
        except RefusedError:
            if options.ray is None:
                raise
    return settings


def _model_digest(model: str) -> str:
    folder = locate(model, weights=False)
    if is_gguf(folder):
        return read_index(folder).identity or text_digest(*map(file_digest, weight_files(folder)))
    if not expanded(model).is_dir():
        return folder.name  # the Hub's commit
    return _digest(folder, ("config", "generation_", "tokenizer", "chat_", "special_", "model"))


def _digest(folder: Path, starts: str | tuple[str, ...]) -> str:
    files = [path for path in sorted(folder.iterdir()) if path.name.startswith(starts)]
    return text_digest(*(file_digest(path) for path in files if path.suffix in _MODEL_FILES))


def _function_name(function: object) -> str:
    """Changes when the function is edited, where its source can be found."""
    name = getattr(function, "__qualname__", type(function).__qualname__)
    try:
        return f"{name} ({text_digest(inspect.getsource(function))[:8]})"  # type: ignore[arg-type]
    except (OSError, TypeError):
        return name


def check_same_job(journal: Journal, job: Job, executor: Executor) -> None:
    now = json.loads(json.dumps(identity(job)))
    before = journal.setdefault("settings", now)
    names = [name for name in before | now if before.get(name) != now.get(name)]
    for name in () if "url" in names else {"backend", "precision"}.intersection(names):
        if (name not in before and _ran_with(journal, name, now[name])) or (
            name not in now and before[name] == _default(job, executor, name)
        ):
            names.remove(name)
    if "precision" in names and now.get("precision") == "w8a16" and _ran_in_w8a16(journal):
        names.remove("precision")
    if "model" in names or "model_files" not in before.keys() & now.keys():
        names = [name for name in names if name != "model_files"]
    if "proxy" in names:
        names = [name for name in names if name not in ("proxy_files", "agreement")]
    if names:
        changes = "; ".join(_change(name, before.get(name), now.get(name)) for name in names)
        raise RefusedError(
            f"{journal.path} holds {journal.rows:,} finished rows of a job that differs from this "
            f"one: {changes}. Undo that to resume, or use --restart to drop those rows."
        )


def _ran_with(journal: Journal, name: str, value: str) -> bool:
    """The default that the first run took is in a description such as "cpu (avx2, int8)"."""
    if (description := journal.get("backend")) is None:  # no model has answered a row yet
        return True
    backend, *details = re.findall(r"\w+", description)
    return value == backend if name == "backend" else value in details


def _ran_in_w8a16(journal: Journal) -> bool:
    """It is what int8 means in release 0.1.0, and on a processor with no 8-bit product."""
    description = journal.get("backend") or ""
    return bool(re.match(r"cpu \([\w-]+, int8", description)) and _BYTES not in description


def warn_of_other_arithmetic(before: str, now: str) -> None:
    """Both are descriptions of a backend: that of a journal's rows, and that of this run."""
    if before.replace("w8a16", "int8") != now.replace("w8a16", "int8"):
        same_but_for_bytes = before == now.replace(_BYTES, "")
        way = " --precision w8a16 keeps to their arithmetic." if same_but_for_bytes else ""
        log.warning("The finished rows ran on %s, so their last digits may differ.%s", before, way)


def _default(job: Job, executor: Executor, name: str) -> object:
    """It depends on the model and on the device."""
    from rowmill.executors.selection import resolve

    settings = replace(job.options.engine_settings(), device=executor.workers[0].device)
    return getattr(resolve(settings), name)


def _change(name: str, before: object, now: object) -> str:
    if name in (*_CONTENTS, *_FILES) and before is not None and now is not None:
        return f"{_NAMES.get(name) or flag(name)} changed"
    said = _NAMES.get(name) or flag(name)
    return f"{said} was {_shown(name, before)} and is now {_shown(name, now)}"


def _shown(name: str, value: object) -> str:
    if value is None:
        return "not given"
    return "given" if value is True or name in _CONTENTS else f"{value!r:.80}"
