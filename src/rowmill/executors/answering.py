"""Takes items through an executor to their fields, in memory that does not grow with them."""

import datetime
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

from rowmill.engine.request import new_id
from rowmill.errors import RefusedError
from rowmill.executors.executor import Assignment, Executor, Failure, Outcome, Refusal
from rowmill.tasks.task import Fields, Task

WINDOW_ITEMS = 8192
WINDOW_CHARACTERS = 4_000_000

Outcomes = list[tuple[int, Outcome]]  # by key


def answer_stream(
    executor: Executor, assignment: Assignment, items: Iterable[tuple[int, Any] | None]
) -> Generator[Outcomes, None, None]:
    """Yields several times a second, whether or not anything has been answered.

    A None among the items submits those before it, and yields before any more are taken. Closing
    it early cancels what is in flight.
    """
    windows, left = _windows(assignment.task, items), 0
    try:
        while True:
            window = None
            while executor.hungry and (window := next(windows, None)):
                left += len(window)
                executor.submit(window, assignment)
            if not left and window is None:
                return
            answers = executor.events().answers if left else ()
            left -= len(answers)
            yield [
                (key, answer if type(answer) is Outcome else _settle(assignment, answer))
                for key, answer in answers
            ]
    except BaseException:
        executor.cancel()
        raise


def answer_list(
    executor: Executor,
    task: Task,
    items: Sequence[Any],
    rows: Iterable[int] | None = None,
    date: datetime.date | None = None,
) -> list[Fields]:
    """Each item's fields, in order. `rows` picks their random streams: by default their places."""
    keys = [new_id() for _ in items]
    streams = dict(zip(keys, range(len(keys)) if rows is None else rows, strict=True))
    pairs = zip(keys, items, strict=True)
    assignment = Assignment(task, date or datetime.date.today(), rows=streams)
    with closing(answer_stream(executor, assignment, pairs)) as stream:
        found = {key: outcome.fields for outcomes in stream for key, outcome in outcomes}
    return [found[key] for key in keys]


def wait_for_model(executor: Executor) -> None:
    """Until its context is known. No item may be in flight."""
    while executor.started is None:
        executor.events()


def _windows(task: Task, items: Iterable[tuple[int, Any] | None]) -> Iterator[dict[int, Any]]:
    """Each is sorted, which puts items with a common prefix side by side, and the shorter first.

    An empty one stands for a None.
    """

    def ordered() -> dict[int, Any]:
        return dict(sorted(window, key=lambda entry: task.sort_key(entry[1])))

    window, size = [], 0
    for entry in items:
        if entry is not None:
            window.append(entry)
            size += task.size(entry[1])
        if window and (entry is None or len(window) == WINDOW_ITEMS or size >= WINDOW_CHARACTERS):
            yield ordered()
            window, size = [], 0
        if entry is None:
            yield {}
    if window:
        yield ordered()


def _settle(assignment: Assignment, answer: Any) -> Outcome:
    """A Refusal raises, a Failure becomes an error row, and an Unfinished is finished here."""
    task = assignment.task
    if isinstance(answer, Refusal):
        raise RefusedError(answer.message)
    if isinstance(answer, Failure):
        message = f"This row ended every worker that ran it: {answer.reason}"
        return assignment.outcome(task.failure(message))
    fields = task.finish(answer.state, answer.results)
    assert isinstance(fields, dict)
    return assignment.outcome(fields, answer.results)
