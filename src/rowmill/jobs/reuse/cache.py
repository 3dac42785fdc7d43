"""What one model has answered: in --reuse's file, or else in this run alone."""

import datetime
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property

from rowmill.errors import RefusedError
from rowmill.executors.executor import Assignment, Executor
from rowmill.jobs.reuse.answering import Reuser
from rowmill.jobs.reuse.keys import key_of, model_key
from rowmill.jobs.reuse.repeats import Repeats
from rowmill.jobs.reuse.store import Store
from rowmill.options import Options
from rowmill.paths import expanded
from rowmill.tasks.questions.fit import Fit


@contextmanager
def open_store(options: Options) -> Iterator[Store]:
    if options.reuse is not None and callable(options.pick) and options.n > 1:
        raise RefusedError(
            "reuse cannot tell whether a pick function would choose as it did before. Leave out "
            "one of them; the field samples has every sample, to choose from afterwards."
        )
    with Store(None if options.reuse is None else expanded(options.reuse)) as store:
        yield store


class AnswerCache:
    def __init__(
        self, store: Store, options: Options, executor: Executor, date: datetime.date
    ) -> None:
        self.persistent = store.path is not None  # so it must also serve later jobs
        self._store = store
        self._options = options
        self._executor = executor
        self._date = date

    def for_model(self, options: Options, executor: Executor) -> "AnswerCache":
        """Another model's, in the same store."""
        return AnswerCache(self._store, options, executor, self._date)

    @cached_property
    def _model(self) -> str:
        """Ask only while no item is in flight."""
        if not self.persistent:  # the name is enough to tell the proxy's answers from --model's
            return self._options.model
        return model_key(self._options, self._executor, self._date)

    def reuser(self, assignment: Assignment, repeats: Repeats) -> Reuser:
        looked_up = repeats if repeats.known and not self.persistent else None
        return Reuser(self._executor, assignment, self._store, self._model, looked_up)

    def fit(self, settings: object, make: Callable[[], Fit]) -> Fit:
        """A fit that was made again could differ in its last digits, and so miss every answer."""
        if not self.persistent:
            return make()
        key = key_of(self._model, "fit", settings)
        if not self._store.get([key]):
            self._store.put(key, json.dumps(asdict(make())))
            self._store.commit()
        return Fit.from_json(json.loads(self._store.get([key])[key]))
