"""A run's figures: for Python, for --report and for the closing summary."""

import json
from typing import Any

from rowmill.errors import RowmillError
from rowmill.paths import expanded


class Report(dict[str, Any]):
    """What --report writes. Each key can also be read as an attribute."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"A report has no {name!r}. It has: {', '.join(self)}.") from None


def rate(count: int, seconds: float) -> float:
    return count / seconds if seconds > 0 else 0.0


def write_report(path: str | None, report: Report) -> None:
    try:
        if path is not None:
            expanded(path).write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise RowmillError(f"The report {path} cannot be written: {error.strerror}.") from error
