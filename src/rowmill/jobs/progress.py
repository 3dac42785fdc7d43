"""Progress on standard error: a bar on a terminal, and an occasional line in a log."""

import datetime
import logging
import sys
import time
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger(__name__)

LOG_SECONDS = 10.0


class ProgressBar:
    """The rate and the time left come from what was done since it was first shown."""

    def __init__(self, total: int, done: int = 0, *, unit: str = "rows", bar: bool = True) -> None:
        self.total = total
        self.done = self._done_at_start = done
        self._unit = unit
        self._on_terminal = bar and sys.stderr is not None and sys.stderr.isatty()
        self._bar: Progress | None = None
        self._started = self._said = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.hide()

    def __str__(self) -> str:
        count = f"{self.done:,}/{self.total:,} {self._unit}"
        seconds = time.monotonic() - self._started
        if self.done == self._done_at_start or seconds <= 0:
            return count
        rate = (self.done - self._done_at_start) / seconds
        left = datetime.timedelta(seconds=round((self.total - self.done) / rate))
        return f"{count}, {rate:,.{2 if rate < 10 else 0}f} {self._unit}/s, {left} left"

    def advance(self, count: int, *, show: bool = True) -> None:
        self.done += count
        if not show or self.done >= self.total:
            self.hide()
            return
        now = time.monotonic()
        if not self._started:
            self._started, self._said, self._done_at_start = now, now, self.done
        if self._on_terminal:
            self._bar = self._bar or self._open_bar()
            self._bar.update(self._bar.task_ids[0], completed=self.done)
        elif now - self._said >= LOG_SECONDS:
            self._said = now
            log.info("%s", self)

    def hide(self) -> None:
        """Takes the bar off the terminal, until it next advances."""
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _open_bar(self) -> "Progress":
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[pace]}", markup=False)
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        bar = Progress(
            *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4
        )
        bar.add_task("", total=self.total, completed=self.done, pace=self)
        bar.start()
        return bar
