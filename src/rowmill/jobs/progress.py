"""Progress on standard error: a bar on a terminal, and an occasional line in a log."""

import datetime
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

LOG_SECONDS = 10.0


class _Pace:
    """The rate and the time left, from this run's rows alone."""

    def __init__(self, total: int, done: int, unit: str) -> None:
        self.total = total
        self.done = self._resumed = done
        self._unit = unit
        self._started = time.monotonic()

    def __str__(self) -> str:
        count = f"{self.done:,}/{self.total:,} {self._unit}"
        seconds = time.monotonic() - self._started
        if self.done == self._resumed or seconds <= 0:
            return count
        rate = (self.done - self._resumed) / seconds
        left = datetime.timedelta(seconds=round((self.total - self.done) / rate))
        return f"{count}, {rate:,.{2 if rate < 10 else 0}f} {self._unit}/s, {left} left"


@contextmanager
def progress_bar(
    total: int, done: int = 0, *, unit: str = "rows", bar: bool = True
) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts finished rows. The clock starts now."""
    pace = _Pace(total, done, unit)
    on_terminal = bar and sys.stderr is not None and sys.stderr.isatty()
    with _bar(pace) if on_terminal else _lines(pace) as show:

        def advance(rows: int) -> None:
            pace.done += rows
            show()

        yield advance


@contextmanager
def _lines(pace: _Pace) -> Iterator[Callable[[], None]]:
    said = time.monotonic()

    def show() -> None:
        nonlocal said
        if time.monotonic() - said >= LOG_SECONDS:
            said = time.monotonic()
            log.info("%s", pace)

    yield show


@contextmanager
def _bar(pace: _Pace) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[pace]}", markup=False)
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4
    ) as progress:
        task = progress.add_task("", total=pace.total, completed=pace.done, pace=pace)
        yield lambda: progress.update(task, completed=pace.done)
