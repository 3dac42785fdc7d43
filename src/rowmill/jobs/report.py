"""A run's figures: for Python, for --report and for the closing summary."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rowmill.errors import RefusedError, RowmillError


class Report(dict[str, Any]):
    """What --report writes. Each key can also be read as an attribute."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"A report has no {name!r}. It has: {', '.join(self)}.") from None


@dataclass
class WorkerFigures:
    """Summed over a worker's restarts."""

    device: str
    rows: int = 0
    load_seconds: float = 0.0
    busy_seconds: float = 0.0
    lost: int = 0  # how many times it died or was dismissed


def rate(count: int, seconds: float) -> float:
    return count / seconds if seconds > 0 else 0.0


def check_report_path(path: Path) -> None:
    """Called before the work, so that a mistyped folder does not come to light after it."""
    if path.is_dir():
        raise RefusedError(f"--report {path} is a folder. Name a file, such as report.json.")
    if not path.parent.is_dir():
        raise RefusedError(f"There is no folder {path.parent} for --report. Create it first.")


def write_report(path: Path, report: Report) -> None:
    try:
        path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise RowmillError(f"The report {path} cannot be written: {error.strerror}.") from error
