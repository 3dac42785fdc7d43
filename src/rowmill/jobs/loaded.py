"""A model that stays loaded between calls, and serves one of them at a time."""

import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

from rowmill.engine.request import new_id
from rowmill.errors import RefusedError, RowmillError
from rowmill.executors.executor import Assignment, Events, Executor, backends_of
from rowmill.options import Options, group
from rowmill.planning.launch import open_loaded


class LoadedModel:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._resources = ExitStack()
        loaded = open_loaded(options, options.engine_settings("library"))
        self._executor: Executor | None = self._resources.enter_context(loaded)
        self._lock = threading.Lock()
        self.backend = backends_of(self._executor)

    def close(self) -> None:
        with self._lock:
            self._executor = None
            self._resources.close()

    @contextmanager
    def _using(self) -> Iterator[Executor]:
        with self._lock:
            if self._executor is None:
                raise RowmillError("This LLM is closed. Make a new one.")
            yield self._executor


def job_options(settings: Mapping[str, Any]) -> tuple[Options, LoadedModel | None]:
    """Where `model` is an LLM, the job takes over the options that it was loaded with."""
    if "llm" in settings:
        raise RefusedError("A job has no setting 'llm'. Pass a loaded model as model=llm.")
    if not isinstance(llm := settings.get("model"), LoadedModel):
        return Options.of(settings), None
    options = Options.of({**settings, "model": None})
    for name in options.given(*group("model", "endpoint", "workers")):
        raise RefusedError(f"{name} does not go with an LLM that is loaded already. Leave it out.")
    loading = llm._options.given(*group("model", "endpoint"))
    return replace(options, named=options.named.union(loading), **loading), llm


@contextmanager
def borrow(llm: LoadedModel) -> Iterator[Executor]:
    with llm._using() as executor:
        yield cast(Executor, _Borrowed(executor))


@dataclass(frozen=True)
class _RandomStreams:
    """Gives a shifted key the random stream that the job's own key would have."""

    shift: int
    rows: Mapping[int, int] | None

    def __getitem__(self, key: int) -> int:
        return key - self.shift if self.rows is None else self.rows[key - self.shift]


class _Borrowed:
    """Shifts a job's keys, which count from 0, since an executor takes each key only once."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._shift = (new_id() + 1) << 64
        self._given: Assignment | None = None
        self._shifted: Assignment | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def submit(self, items: Mapping[int, Any], assignment: Assignment) -> None:
        shifted = {key + self._shift: item for key, item in items.items()}
        self._executor.submit(shifted, self._assign(assignment))

    def cancel(self, keys: Collection[int] | None = None) -> None:
        self._executor.cancel(None if keys is None else [key + self._shift for key in keys])

    def events(self) -> Events:
        return Events((), [(key - self._shift, it) for key, it in self._executor.events().answers])

    def set_canary(self, key: int, item: Any, assignment: Assignment) -> None:
        self._executor.set_canary(key + self._shift, item, self._assign(assignment))

    def close(self) -> None:
        """The model is its owner's to close."""

    def _assign(self, assignment: Assignment) -> Assignment:
        if assignment is not self._given or self._shifted is None:
            rows: Any = _RandomStreams(self._shift, assignment.rows)
            self._given, self._shifted = assignment, replace(assignment, rows=rows)
        return self._shifted
