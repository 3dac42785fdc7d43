"""What a task takes from a row, whose fields may be spelled in another case or spacing."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from rowmill.errors import PromptError, RefusedError
from rowmill.formats.row import Row, spellings
from rowmill.jobs.wording import printable
from rowmill.tasks.task import Task

_LOOKED_AT = 500  # rows, to find the field that holds the text
_LONGEST_CODE = 40  # characters; a value with no space is longer only in a script without spaces


def item_of(task: Task, row: Row) -> Any:
    """Raises PromptError for a bad row."""
    if row.problem is not None:
        raise PromptError(row.problem)
    fields = row.fields | row.shown if row.shown else row.fields
    for name in task.needs:
        if name not in fields:
            return task.item(fields, [_key(row, name) for name in task.needs])
    return task.item(fields, task.needs)


def only_text_field(name: str, rows: Iterable[Row], answers: Iterable[str]) -> str:
    """Numbers, dates and codes are no text, and nor are the `answers` fields."""
    texts: dict[str, list[str]] = {}
    for row in islice(rows, _LOOKED_AT):
        for key, value in () if row.problem else row.fields.items():
            worded = isinstance(value, str) and any(map(str.isalpha, value))
            texts.setdefault(key, []).extend([value.strip()] if worded else [])
    taken = {key for answer in ("id", *answers) for key in spellings(answer, texts)}
    found = [key for key, values in texts.items() if values and key not in taken]
    if len(found) > 1:
        found = [key for key in found if any(map(_is_prose, texts[key]))] or found
    if len(found) > 1 or (texts and not found):
        listed = ", ".join(map(printable, (found or list(texts))[:30]))
        raise RefusedError(
            f"{name} has {'several text fields' if found else 'no text field'}. Say which one "
            f"to read, with --text-field: {listed}."
        )
    return found[0] if found else "text"  # with no rows, the job has the words for that


def _is_prose(text: str) -> bool:
    return " " in text or not text.isascii() or len(text) > _LONGEST_CODE


def _key(row: Row, name: str) -> str:
    if (key := row.key(name)) is not None:
        return key
    if several := spellings(name, row.fields):
        listed = " and ".join(f'"{printable(other)}"' for other in several[:5])
        raise PromptError(f'Its fields {listed} could each be "{name}". Name one exactly.')
    raise PromptError(f'It has no field "{name}".')
