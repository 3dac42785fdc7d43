"""The questions, from the command line and from a file."""

import logging
from dataclasses import dataclass
from itertools import islice

from rowmill.errors import RefusedError
from rowmill.formats.row import Row
from rowmill.formats.source import Source
from rowmill.text.template import field_text

log = logging.getLogger(__name__)

FIELD = "question"
MAX_QUESTIONS = 10_000


@dataclass(frozen=True)
class Question:
    row: Row  # goes to the output unchanged
    text: str
    problem: str | None = None


def typed_question(text: str) -> Question:
    if not text.strip():
        raise RefusedError('A question is empty. Write it in quotes: -q "Who signed it?"')
    return Question(Row(0, {FIELD: text}), text.strip())


def read_questions(source: Source) -> list[Question]:
    """A question a line, or the rows of a file that has a "question" field."""
    rows = list(islice(source, MAX_QUESTIONS + 1))
    for note in source.notes:
        log.info("%s", note)
    if not rows:
        raise RefusedError(f"{source.name} has no questions. Write one on each line.")
    if len(rows) > MAX_QUESTIONS:
        raise RefusedError(f"{source.name} has over {MAX_QUESTIONS:,} questions. Split it.")
    if not any(row.key(FIELD) for row in rows):
        present = ", ".join(list(rows[0].fields)[:20])
        raise RefusedError(
            f'{source.name} has no field "{FIELD}". It has: {present}. Rename the field, or give '
            "a .txt file with a question on each line."
        )
    return [_question(row, f"{source.name}, {source.unit} {row.line}") for row in rows]


def _question(row: Row, place: str) -> Question:
    key = row.key(FIELD)
    text = "" if key is None else field_text(row.fields[key]).strip()
    problem = row.problem or (None if text else "It has no question.")
    return Question(row, text, problem and f"{place}: {problem}")
