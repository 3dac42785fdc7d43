"""Run a language model over every row of a file, and get the results in order."""

import importlib
from typing import TYPE_CHECKING, Any

from rowmill.errors import RowmillError

if TYPE_CHECKING:
    from rowmill.jobs.apply import apply
    from rowmill.jobs.run import run
    from rowmill.llm import LLM

__all__ = ["LLM", "RowmillError", "apply", "run"]

# Imported on first use: every command and worker imports this package, and start-up counts.
_HOMES = {"LLM": "rowmill.llm", "apply": "rowmill.jobs.apply", "run": "rowmill.jobs.run"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in ("cluster", "ray"):
        return importlib.import_module(f"rowmill.{name}")
    raise AttributeError(f"module 'rowmill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
