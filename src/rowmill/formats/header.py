"""The header of a table: which row it is, and what its columns are called."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rowmill.errors import RefusedError
from rowmill.formats import limits
from rowmill.formats.notes import Notes, visible
from rowmill.formats.protocol import ReadOptions
from rowmill.formats.row import spellings, unused_name
from rowmill.formats.values import cell_text

SAMPLE_ROWS = 100
# Headings that many tables have. They point to the header where the job names no field.
_USUAL = ["id", "text", "review", "label", "name", "title", "body", "comment", "message", "content"]
_USUAL += ["tweet", "sentence", "question", "description", "subject", "feedback", "date", "email"]
# A number but for a year, a date, or a sentence that is no question.
_VALUE = re.compile(r"(?s)(?!(?:19|20)\d\d$)[-+$€£]?\d[\d.,:/ T%-]*|\S+ \S+ .*\w[.!]|.{250}")


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


@dataclass(slots=True)
class Record:
    """A row before its cells have names."""

    line: int
    cells: list[Any]
    problem: str | None = None
    stored: Any = None

    @property
    def filled(self) -> int:
        return sum(not is_blank(cell) for cell in self.cells)

    @property
    def span(self) -> int:
        """Up to the last cell that is not blank."""
        return max((i for i, cell in enumerate(self.cells, 1) if not is_blank(cell)), default=0)

    def matches(self, needs: Sequence[str]) -> int:
        names = [cell_text(cell) for cell in self.cells]
        return sum(bool(spellings(need, names)) for need in needs)


def likely_header(sample: Sequence[Record], needs: Sequence[str]) -> Record | None:
    """The first row that names the most needed fields and is as wide as the table."""
    rows = [record for record in sample if record.span]
    if not rows:
        return None
    spans = Counter(record.span for record in rows)
    usual = max(spans, key=lambda span: (spans[span], span))
    matches = [record.matches(needs) for record in rows]
    if best := max(matches):
        named = [record for record, count in zip(rows, matches, strict=True) if count == best]
        return next((record for record in named if record.span >= usual), named[0])
    wide = next((r for r in rows if r.filled > 1 and 2 * r.span > usual), rows[0])
    # A lone heading is no title if it is over pandas' index and one column, or is a usual one.
    lone = rows[0].span == usual == 2 or rows[0].matches(_USUAL) > wide.matches(_USUAL)
    return rows[0] if usual == 1 or (lone and wide.line == rows[0].line + 1) else wide


def check_header(
    name: str, header: Record, sample: Sequence[Record], options: ReadOptions, notes: Notes
) -> None:
    """A title is skipped aloud. A guess that may take a row of data for the header is refused."""
    above = [record for record in sample if record.line < header.line and record.span]
    below = [r for r in sample if r.line > header.line and r.cells != header.cells]
    unit, guessed, flag = notes.unit, options.header_row is None, f"--header-row {header.line}"
    if guessed and (rival := _rival(header, above, below)):
        missing = [need for need in options.needs if not rival.matches([need])]
        doubt = f'no column "{missing[0]}"' if missing else f"a header on {unit} {rival.line} too"
        listed = visible(", ".join(cell_text(cell)[:40] for cell in rival.cells[:30]))
        raise RefusedError(
            f"{name} has {doubt}. It has: {listed}. If the header is {unit} {header.line}, "
            f"use {flag}."
        )
    if guessed and not (options.needs or header.matches(_USUAL)) and _is_data(header, below):
        raise RefusedError(
            f"{name}: {unit} {header.line} looks like a row of data. If the table has no header, "
            f"use --header-row 0. If that is its header, use {flag}."
        )
    way_out = " If that is not the header, use --header-row." if guessed else ""
    for record in above:
        notes.at(record.line, f"above the header on {unit} {header.line}, so skipped.{way_out}")


def _rival(header: Record, above: list[Record], below: list[Record]) -> Record | None:
    """The first row above it that could be the header too. A blank line ends a block of titles."""
    filled, span = header.filled, header.span
    wide = [r for r in above if r.filled >= filled or (r.filled > 1 and r.span >= span)]
    block = [r for at, r in enumerate(above) if header.line - r.line == len(above) - at]
    adjoins = any(record.filled >= filled for record in block)
    is_data = wide and (_is_data(header, below) or any(_recurs(r, below) for r in wide[1:]))
    return wide[0] if adjoins or is_data else None


def _is_data(record: Record, below: list[Record]) -> bool:
    """Whether a cell looks like a value, or recurs below. Numbers that count up are headings."""
    texts = (cell_text(cell).strip()[:250] for cell in record.cells)
    values = list(filter(_VALUE.fullmatch, texts))
    start = int(values[0]) if values and values[0].isdecimal() else 0
    counting = len(values) > 1 and values == [str(start + at) for at in range(len(values))]
    return (bool(values) and not counting) or _recurs(record, below)


def _recurs(record: Record, below: list[Record]) -> bool:
    pairs = (pair for other in below for pair in zip(record.cells, other.cells, strict=False))
    return any(own == other and not is_blank(own) for own, other in pairs)


class Columns:
    """A field is named by its heading as spelled, or else column_3 if blank, or a_2 if repeated."""

    def __init__(self, name: str, cells: Sequence[Any], needs: Sequence[str], notes: Notes) -> None:
        if len(cells) > limits.COLUMNS:
            raise RefusedError(f"{name} has more than the limit of {limits.COLUMNS:,} columns.")
        texts = [cell_text(cell) for cell in cells]
        for need in needs:
            found = [text for text in texts if text == need] or spellings(need, texts)
            if len(found) > 1:
                raise RefusedError(
                    f'{name} has {len(found)} columns that could be "{need}". Rename all but one.'
                )
        self._taken = set(texts)
        self._unnamed = [index for index, text in enumerate(texts) if not text.strip()]
        self.keys: list[str] = []
        self.headings: dict[str, str] = {}
        repeats: Counter[str] = Counter()
        for text in texts:
            key = text
            if not text.strip():
                key = self._new_key(f"column_{len(self.keys) + 1}")
            elif text in self.headings:
                repeats[text] += 1
                key = self._new_key(f"{text}_{repeats[text] + 1}")
            self.keys.append(key)
            self.headings[key] = text
        if repeats:
            listed = ", ".join(f'"{text[:50]}"' for text in list(repeats)[:5])
            notes.add(f"headings repeat ({listed}), so the later fields end in _2, _3 and so on.")

    def fields(self, cells: Sequence[Any]) -> dict[str, Any]:
        """A column with no heading counts only where it has a value."""
        while len(self.keys) < len(cells):
            self._unnamed.append(len(self.keys))
            self.keys.append(self._new_key(f"column_{len(self.keys) + 1}"))
        fields = dict(zip(self.keys, cells, strict=False))
        for index in self._unnamed:
            if index >= len(cells):
                break
            if is_blank(cells[index]):
                del fields[self.keys[index]]
        return fields

    def _new_key(self, name: str) -> str:
        key = unused_name(name, self._taken)
        self._taken.add(key)
        return key
