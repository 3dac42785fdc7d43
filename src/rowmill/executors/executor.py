"""The one way to an engine: submit items, cancel them, and take the events."""

import datetime
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple, Protocol

from rowmill.engine.request import Delta, EngineStats, Result
from rowmill.tasks.task import Fields, Task

# ASCII, so that SQLite can hold any string, a lone surrogate included. It is spaced as an output
# is, so that most rows go there as they are.
to_json = json.JSONEncoder(check_circular=False).encode


class Outcome(NamedTuple):
    """An item's fields, and what they cost. A named tuple, since one is made for every row."""

    fields: Any
    prompt_tokens: int = 0
    computed_prompt_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True, eq=False)
class Assignment:
    """What to do with items. Without one, an item is a Request, keyed by its id."""

    task: Task
    date: datetime.date = field(default_factory=datetime.date.today)
    as_json: bool = False  # fields come as the journal keeps them, encoded by the workers
    rows: Mapping[int, int] | None = None  # each key's random stream, if that is not the key

    def outcome(self, fields: Fields, results: Sequence[Result] = ()) -> Outcome:
        prompt = computed = output = 0
        for result in results:
            prompt += result.prompt_tokens
            computed += result.computed_prompt_tokens
            output += result.unlisted_output_tokens
            for sample in result.samples:
                output += len(sample.token_ids)
        return Outcome(to_json(fields) if self.as_json else fields, prompt, computed, output)


@dataclass(frozen=True, slots=True)
class Refusal:
    """The task cannot be used with this model."""

    message: str


@dataclass(frozen=True, slots=True)
class Failure:
    """The item has no answer, because its workers died or none was ready."""

    reason: str


class Events(NamedTuple):
    """An item that is not cancelled gets its deltas, if it streams, and then exactly one answer."""

    deltas: Sequence[Delta] = ()
    # A key, and an Outcome, Unfinished or Refusal; a Request's Result; or a Failure.
    answers: Sequence[tuple[int, Any]] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """Outcomes travel as columns, since pickling a named tuple calls Python code twice."""
        keys, answers = zip(*self.answers, strict=True) if self.answers else ((), ())
        if set(map(type, answers)) == {Outcome}:
            return _from_columns, (self.deltas, keys, *zip(*answers, strict=True))
        return Events, tuple(self)


def _from_columns(deltas: Sequence[Delta], keys: Sequence[int], *columns: Sequence[Any]) -> Events:
    outcomes = map(tuple.__new__, repeat(Outcome), zip(*columns, strict=True))
    return Events(deltas, list(zip(keys, outcomes, strict=True)))


@dataclass
class WorkerStatus:
    """One replica, over all its restarts."""

    device: str
    state: str = "loading"  # or "ready", or "lost" for good
    backend: str | None = None  # says which path runs
    pid: int | None = None
    stats: EngineStats = field(default_factory=EngineStats)  # of its present life
    rows: int = 0
    load_seconds: float = 0.0
    busy_seconds: float = 0.0
    lost: int = 0  # how many times it died or was killed
    restarts: int = 0
    last_loss: str | None = None


class Executor(Protocol):
    workers: list[WorkerStatus]
    context: int  # the model's, once a worker is ready
    started: float | None  # `time.perf_counter()` when the first item could be handed out

    @property
    def hungry(self) -> bool:
        """Whether every item so far has been handed to an engine's loop."""

    def submit(self, items: Mapping[int, Any], assignment: Assignment | None = None) -> None:
        """Never blocks. A key is used once, and an assignment's items end before the next's."""

    def cancel(self, keys: Collection[int] | None = None) -> None:
        """Free all that these items hold, by default every item. An unknown key is ignored."""

    def events(self) -> Events:
        """What has happened, after a short wait. Work goes on only as long as this is called.

        Raises RefusedError if the model cannot be loaded, and RowmillError if no worker is left.
        """

    def set_canary(self, key: int, item: Any, assignment: Assignment) -> None:
        """Name an item that has been answered before, with which a worker can be tested."""

    def close(self) -> None: ...


def backends_of(executor: Executor) -> str:
    """Says which paths run."""
    return ", ".join(dict.fromkeys(filter(None, (w.backend for w in executor.workers))))
