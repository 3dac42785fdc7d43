"""A stored answer's key: the model, the settings and the item, and nothing that only names them.

Stored files depend on these bytes. A change here makes every stored answer a miss.
"""

import datetime
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_digest

from rowmill.engine.request import Result, Sampling
from rowmill.errors import PromptError, RefusedError
from rowmill.executors.answering import answer_list
from rowmill.executors.executor import Executor
from rowmill.models.digest import file_digest, text_digest
from rowmill.options import Options
from rowmill.tasks.task import Fields, ModelView, Task, Work
from rowmill.text.template import RowTemplate

log = logging.getLogger(__name__)

# Raise it when a release gives a real model's rows other answers, beyond their last digits. The
# release's own number is no part of a key, so that an upgrade does not cost every stored answer.
ANSWER_RULES = "1"

_ANOTHER_DAY = datetime.date(2001, 2, 3)


def key_of(*settings: object) -> bytes:
    """Of values that are JSON, dataclasses or templates."""
    return xxh3_128_digest(json.dumps(settings, default=_plain).encode())


def _plain(value: Any) -> object:
    """A field at its default is left out, so that a later release can add one."""
    if isinstance(value, RowTemplate):  # the fields' names never reach the model
        return value.literals, [value.fields.index(name) for name in value.slots]
    if isinstance(value, Sampling) and not value.temperature:
        value = replace(value, seed=0, top_p=1.0, top_k=0, min_p=0.0)
    stated = ((field, getattr(value, field.name)) for field in fields(value))
    return {
        field.name: float(own) if field.type is float else own
        for field, own in stated
        if own != field.default
    }


def model_key(options: Options, executor: Executor, date: datetime.date) -> str:
    """It waits for every worker, since each says which instruction set and precision it runs."""
    while executor.started is None or any(w.state == "loading" for w in executor.workers):
        executor.events()
    backends = sorted({worker.backend for worker in executor.workers if worker.backend})
    if options.mock:
        return text_digest(*backends)
    if options.url is not None:  # its backend has the address, and the way in which labels are read
        return text_digest(ANSWER_RULES, *backends, options.model)
    [found] = answer_list(executor, _ModelTask(options), [()], date=date)
    if found["error"] is not None:
        raise RefusedError(f"--reuse cannot read the model's files. {found['error']}")
    if found["dated"]:
        log.info(
            "This model's chat template puts today's date in the prompt, so --reuse takes only "
            "today's answers."
        )
    return text_digest(ANSWER_RULES, *backends, found["files"], *found["dated"])


class _ModelTask(Task):
    """Computes nothing. It runs in a worker, since on Ray only that has the model's files."""

    def __init__(self, options: Options) -> None:
        super().__init__(fields=("files", "dated", "error"))
        self._adapter = options.adapter
        self._chats = not (options.raw or options.embed)
        # A template may write the date only where there is no system message. Those of a user's
        # prompt all have the same one, and those of a question have it or rowmill's.
        self._systems = (options.system, *["a"] * (options.prompt is None))

    def open(self, model: ModelView, date: datetime.date) -> None:
        from rowmill.models.adapter import adapter_key

        self._files = _files_digest(model.tokenizer.folder)
        self._files += adapter_key(self._adapter) if self._adapter else ""
        self._dated = []
        for system in self._systems if self._chats and not model.made_to_embed else ():
            with suppress(PromptError, RefusedError):  # some templates take no system message
                today, other = (
                    model.encoder(day, None).encode("a", system=system).ids
                    for day in (date, _ANOTHER_DAY)
                )
                self._dated += [ascii(today)] * (today != other)

    def encode(self, item: tuple[()], row: int) -> Work:
        return Work(())

    def finish(self, state: None, results: Sequence[Result]) -> Fields:
        return {"files": self._files, "dated": self._dated, "error": None}


def _files_digest(folder: Path) -> str:
    """The same wherever the folder is, and whatever else it holds."""
    from rowmill.models.files import COMPANIONS, CONFIG, OLDER_TOKENIZER, weight_files
    from rowmill.models.sentence_config import sentence_files

    small = [folder / name for name in (CONFIG, *COMPANIONS, *sentence_files(folder))]
    if not (folder / "tokenizer.json").is_file():
        small += (folder / name for name in OLDER_TOKENIZER)
    return text_digest(*map(file_digest, [*filter(Path.is_file, small), *weight_files(folder)]))
