"""The questions, from the command line and from a file."""

import logging
from itertools import islice

from rowmill.errors import RefusedError
from rowmill.formats.protocol import Source
from rowmill.formats.row import Row
from rowmill.text.template import field_text

log = logging.getLogger(__name__)

FIELD = "question"
MAX_QUESTIONS = 10_000


def typed_question(text: str, number: int) -> Row:
    if not text.strip():
        raise RefusedError('A question is empty. Write it in quotes: -q "Who signed it?"')
    return Row(number, {FIELD: text})


def question_text(row: Row) -> str:
    """Empty for a row that has none."""
    key = row.key(FIELD)
    return "" if key is None or row.problem else field_text(row.fields[key]).strip()


def read_questions(source: Source) -> list[Row]:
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
    return rows
