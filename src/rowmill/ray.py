"""A callable class for Ray Data's `map_batches`: a file job's work, with no coordinator."""

import datetime
import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import xxhash

from rowmill.engine.protocol import Stepper
from rowmill.engine.request import Request, Result, check_integer
from rowmill.errors import PromptError, RefusedError
from rowmill.executors.mock import MockEngine
from rowmill.executors.placement import replicas
from rowmill.extras import require
from rowmill.jobs.codec import PromptCodec, Unpicked
from rowmill.jobs.options import READING, Options
from rowmill.jobs.prompting import prompting, remarks
from rowmill.text.template import field_text

__all__ = ["Predictor"]

log = logging.getLogger(__name__)

_FOR_FILES = (*READING, "sample", "limit", "strict", "label_field", "timeout", "restart", "report")


class Predictor:
    """Loads the model once, and adds a job's fields to each batch. It always returns Arrow.

    The keyword arguments are those of `rowmill.run`. A row's random stream follows from the seed
    and its `index_field`, or without one from its text, and so never from the batch that it is in.
    """

    def __init__(self, *, index_field: str | None = None, **settings: Any) -> None:
        for name in (*_FOR_FILES, "ray", "workers"):
            if name in settings:
                raise RefusedError(
                    f"Predictor takes no {name}: Ray Data reads and places the rows."
                )
        options = Options.from_keywords(settings)
        self._job = prompting(options)
        for remark in remarks(options, self._job):
            log.warning("%s", remark)
        self._index_field = index_field
        self._prefix = options.output_prefix or ""
        self._engine = _load(options, self._job.answers.labels)
        self._codec = PromptCodec(self._job, datetime.date.today(), picks=False)
        self._codec.open(self._engine)

    def __call__(self, batch: Any) -> Any:
        """`batch` is an Arrow table, a pandas frame, or a dict of NumPy arrays."""
        table = _as_arrow(batch)
        self._check_columns(table.column_names)
        columns = [table[name].to_pylist() for name in self._job.template.fields]
        indexes = table[self._index_field].to_pylist() if self._index_field else None
        rows = [[column[place] for column in columns] for place in range(table.num_rows)]
        answers = self._answer(rows, indexes)
        for name in self._job.answers.fields:
            values = _column(name, answers, self._job.answers.labels)
            table = table.append_column(self._prefix + name, values)
        return table

    def _check_columns(self, names: Sequence[str]) -> None:
        for name in filter(None, (*self._job.template.fields, self._index_field)):
            if name not in names:
                raise RefusedError(f'The data has no column "{name}". It has: {", ".join(names)}.')
        for name in self._job.answers.fields:
            if self._prefix + name in names:
                raise RefusedError(
                    f'The data already has a column "{self._prefix + name}". Give output_prefix.'
                )

    def _answer(self, rows: list[list[object]], indexes: list[Any] | None) -> list[dict[str, Any]]:
        results, requests = {}, []
        for place, row in enumerate(rows):
            try:
                requests.append(self._request(place, row, indexes))
            except PromptError as error:
                results[place] = Result(place, 0, error=str(error))
        try:
            for request in sorted(requests, key=lambda request: request.prompt):
                self._engine.add(request)
            while self._engine.busy:
                results |= {e.id: e for e in self._engine.step() if isinstance(e, Result)}
        except BaseException:  # Ray may try the batch again
            self._engine.reset()
            raise
        answers = [self._codec.answer(place, [results[place]]) for place in range(len(rows))]
        return [self._job.answers.of(*a) for a in answers if isinstance(a, Unpicked)]

    def _request(self, place: int, row: list[object], indexes: list[Any] | None) -> Request:
        texts = tuple(map(field_text, row))
        stream = indexes[place] if indexes else xxhash.xxh3_64_intdigest(ascii(texts).encode())
        check_integer(f"A value of {self._index_field}", stream, 0)
        [request] = self._codec.requests(place, texts, itertools.count(place))
        return replace(request, row=stream)


def _load(options: Options, labels: Sequence[str]) -> Stepper:
    settings = replace(options.engine_settings(), use="library")  # the next batch shares prefixes
    if options.mock:
        log.warning("mock answers by keywords. No model is loaded, so the results are not real.")
        return MockEngine(settings, labels)
    if options.devices and len(options.devices) > 1:
        raise RefusedError("A Predictor runs on one device. Have Ray start one for each.")
    from rowmill.executors.loader import load_engine
    from rowmill.planning.fit import check_fits

    devices = options.devices
    if (reserved := _reserved()) is not None:  # other actors have the rest of the node
        devices = devices or ["cuda:0" if reserved.get("GPU") else "cpu"]
        settings = replace(
            settings, threads=settings.threads or max(1, int(reserved.get("CPU", 1)))
        )
    settings = replicas(settings, devices)[0]
    check_fits(settings, [settings.device])
    return load_engine(settings)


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


def _column(name: str, answers: Sequence[Mapping[str, Any]], labels: Sequence[str]) -> Any:
    """Every batch gives a column the same type, even one in which it is all null."""
    arrow = require("pyarrow", extra="ray", purpose="rowmill.ray")
    text, number = arrow.string(), arrow.float64()
    values = [answer[name] for answer in answers]
    if name == "parsed":  # a schema can allow values that no one Arrow type holds
        values = [None if v is None else json.dumps(v, ensure_ascii=False) for v in values]
    kinds = {
        "label_probs": arrow.struct([(label, number) for label in labels]),
        "samples": arrow.list_(
            arrow.struct({"text": text, "logprob": number, "finish_reason": text})
        ),
        "truncated": arrow.bool_(),
    }
    return arrow.array(values, kinds.get(name, text))
