"""A callable class for Ray Data's `map_batches`: a file job's work, with no coordinator."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import xxhash

from rowmill.checks import check_integer
from rowmill.errors import PromptError, RefusedError
from rowmill.executors.answering import answer_list
from rowmill.executors.devices import choose_devices
from rowmill.extras import require
from rowmill.jobs.choosing import choose_task, warn_of_idle_options
from rowmill.jobs.examples import read_examples
from rowmill.jobs.preparing import fit_task, use_fits
from rowmill.options import Options, group
from rowmill.planning.launch import open_loaded
from rowmill.tasks.questions.task import QuestionsTask
from rowmill.tasks.task import Fields, Task

__all__ = ["Predictor"]

log = logging.getLogger(__name__)

_FOR_FILES = (*group("input", "reading"), "strict", "timeout", "restart", "report", "show_prompt")
_FOR_JOBS = group("endpoint", "saving")  # a job's coordinator carries these out


class Predictor:
    """Loads the model once, and adds a job's fields to each batch. It always returns Arrow.

    The keyword arguments are those of `rowmill.run`. A row's random stream follows from the seed
    and its `index_field`, or without one from its text, and so never from the batch that it is in.
    """

    def __init__(self, *, index_field: str | None = None, **settings: Any) -> None:
        _check_settings(settings)
        self._task, options = choose_task(Options.of(settings), _no_text_field)
        examples = read_examples(options.examples, self._task, options)
        warn_of_idle_options(options, self._task)
        self._index_field = index_field
        self._prefix = options.output_prefix
        options = _on_one_device(options)
        engine_settings = options.engine_settings("library")  # the next batch shares prefixes
        self._resources = ExitStack()  # keeps the model loaded for as long as this object lives
        loaded = open_loaded(options, engine_settings, labels=self._task.labels)
        self._executor = self._resources.enter_context(loaded)
        short_and_long = (False, True)  # the rows to come are unknown, so the fits must serve both
        use_fits(self._task, fit_task(self._task, examples, self._executor, short_and_long))

    def __call__(self, batch: Any) -> Any:
        """`batch` is an Arrow table, a pandas frame, or a dict of NumPy arrays."""
        table = _as_arrow(batch)
        used = list(dict.fromkeys(filter(None, (*self._task.needs, self._index_field))))
        self._check_columns(table.column_names, used)
        columns = {name: table[name].to_pylist() for name in used}
        rows = [{name: columns[name][at] for name in used} for at in range(table.num_rows)]
        answers = self._answer(rows)
        for name, values in _columns(self._task, answers).items():
            table = table.append_column(self._prefix + name, values)
        return table

    def _check_columns(self, names: Sequence[str], used: Sequence[str]) -> None:
        for name in used:
            if name not in names:
                raise RefusedError(f'The data has no column "{name}". It has: {", ".join(names)}.')
        for name in self._task.fields:
            if self._prefix + name in names:
                raise RefusedError(
                    f'The data already has a column "{self._prefix + name}". Give output_prefix.'
                )

    def _answer(self, rows: list[Fields]) -> list[Fields]:
        task, answers, items = self._task, {}, {}
        for place, row in enumerate(rows):
            try:
                items[place] = task.item(row, task.needs)
            except PromptError as error:
                answers[place] = task.failure(f"Bad input. {error}")
        streams = [self._stream(rows[place], item) for place, item in items.items()]
        found = answer_list(self._executor, task, list(items.values()), streams)
        answers.update(zip(items, found, strict=True))
        return [answers[place] for place in range(len(rows))]

    def _stream(self, row: Fields, item: object) -> int:
        if self._index_field is None:
            return xxhash.xxh3_64_intdigest(ascii(item).encode())
        check_integer(f"A value of {self._index_field}", row[self._index_field], 0)
        return int(row[self._index_field])


def _check_settings(settings: Mapping[str, Any]) -> None:
    for name in (*_FOR_FILES, "ray", "workers"):
        if name in settings:
            raise RefusedError(f"Predictor takes no {name}: Ray Data reads and places the rows.")
    for name in _FOR_JOBS:
        if settings.get(name) is not None:
            raise RefusedError(
                f"Predictor takes no {name}: each actor computes all its rows with its own model. "
                "Leave it out, or use rowmill.run."
            )


def _no_text_field(_: object) -> str:
    raise RefusedError("Give text_field, the column that the question is about.")


def _on_one_device(options: Options) -> Options:
    if options.mock:
        log.warning("mock answers by keywords. No model is loaded, so the results are not real.")
        return options
    devices, threads = options.devices, options.threads
    if devices and len(devices) > 1:
        raise RefusedError("A Predictor runs on one device. Have Ray start one for each.")
    if (reserved := _reserved()) is not None:  # other actors have the rest of the node
        devices = devices or ("cuda:0" if reserved.get("GPU") else "cpu",)
        threads = threads or max(1, int(reserved.get("CPU", 1)))
    return replace(options, devices=choose_devices(devices)[:1], threads=threads)


def _reserved() -> dict[str, float] | None:
    """What Ray gave this actor. None outside one."""
    ray = require("ray", extra="ray", purpose="rowmill.ray")
    context = ray.get_runtime_context() if ray.is_initialized() else None
    if context is None or context.get_actor_id() is None:
        return None
    return dict(context.get_assigned_resources())


def _as_arrow(batch: Any) -> Any:
    accessor = require("ray.data.block", extra="ray", purpose="rowmill.ray").BlockAccessor
    return accessor.for_block(accessor.batch_to_block(batch)).to_arrow()


def _columns(task: Task, answers: Sequence[Fields]) -> dict[str, Any]:
    """An Arrow array for each field. Its type is the same in every batch, even an all-null one."""
    arrow = require("pyarrow", extra="ray", purpose="rowmill.ray")
    text, number = arrow.string(), arrow.float64()
    types = {"truncated": arrow.bool_()}  # of the fields that may not be text
    if isinstance(task, QuestionsTask):
        questions = [asker.question for asker in task.askers]
        types |= {question.name: text for question in questions}
        as_json = {question.name for question in questions if question.type == "extract"}
    else:
        sample = arrow.struct({"text": text, "logprob": number, "finish_reason": text})
        types["samples"], as_json = arrow.list_(sample), {"parsed"}
    for verdict in task.verdicts:
        types[verdict.field] = {"noul": arrow.bool_(), "score": number}.get(verdict.type, text)
        if verdict.probs:
            types[verdict.probs] = arrow.struct([(label, number) for label in verdict.labels])
    columns = {}
    for name in task.fields:
        values = [answer[name] for answer in answers]
        if name in as_json:  # a schema can allow values that no one Arrow type holds
            values = [None if v is None else json.dumps(v, ensure_ascii=False) for v in values]
        columns[name] = arrow.array(values, types.get(name, text))
    return columns
