"""Progress: a bar on a terminal or in a notebook, and an occasional line in a log."""

import datetime
import logging
import sys
import time
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger(__name__)

LOG_SECONDS = 10.0
NOTEBOOK_SECONDS = 0.25


class ProgressBar:
    """The rate and the time left come from what was done since it was first shown."""

    def __init__(self, total: int, done: int = 0, *, unit: str = "rows", bar: bool = True) -> None:
        self.total = total
        self.done = self._done_at_start = done
        self._unit = unit
        self._on_terminal = bar and sys.stderr is not None and sys.stderr.isatty()
        self._in_notebook = bar and _in_notebook()
        self._display: Any = None
        self._bar: Progress | None = None
        self._started = self._said = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.hide()
        if self._display is not None:  # it stays, and says how far the job got
            self._draw()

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
        if self._in_notebook:
            if self._display is None or now - self._said >= NOTEBOOK_SECONDS:
                self._said = now
                self._draw()
        elif self._on_terminal:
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

    def _draw(self) -> None:
        """Plain HTML, which needs no widgets."""
        bar = f'<progress value="{self.done}" max="{self.total}"></progress> {self}'
        shown = {"text/html": bar, "text/plain": str(self)}
        if self._display is None:
            self._display = sys.modules["IPython.display"].display(shown, raw=True, display_id=True)
        else:
            self._display.update(shown, raw=True)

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


def _in_notebook() -> bool:
    """Jupyter, Colab and VS Code run a kernel, which has imported IPython already."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
