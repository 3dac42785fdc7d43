"""Lines into cells. A stray quotation mark costs one row at most, and never joins two."""

import csv
import enum
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rowmill.formats import limits
from rowmill.formats.header import Record
from rowmill.formats.notes import Notes

# A noncharacter stands for the delimiter of a file with one column.
NO_DELIMITER = "\ufdd0"
_STRAY = "quotation marks that are not doubled are kept as text."
_UNCLOSED = "A quotation mark opens a cell and is never closed."
_JOINED = (
    "a quoted cell runs over lines that each look like a whole row. "
    "It is read as one cell, so check its quotation marks."
)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    spaced: bool = False  # A space follows each delimiter.


class _Quotes(enum.IntEnum):
    SOUND = 0
    STRAY = 1
    UNCLOSED = 2


class Records:
    """Record.stored is the record's text. `width` is the header's, once that is known."""

    def __init__(
        self, lines: Iterable[str], dialect: Dialect, notes: Notes, line: int = 1, width: int = 0
    ) -> None:
        if csv.field_size_limit() < limits.ROW_CHARACTERS:
            csv.field_size_limit(limits.ROW_CHARACTERS)
        self._lines, self._dialect, self._notes = iter(lines), dialect, notes
        self._line, self._width = line, width
        self._put_back: deque[str] = deque()
        # Lines put back are read again. This keeps a file of stray marks from taking for ever.
        self._credit = 2 * limits.ROW_CHARACTERS
        mark = re.escape(dialect.delimiter)
        end = f"(?={mark}|\\Z)"
        self._sound = re.compile(f' *"([^"]*+(?:""[^"]*+)*+)" *{end}')

    def __iter__(self) -> Iterator[Record]:
        delimiter, spaced = self._dialect.delimiter, self._dialect.spaced
        while line := self._next_line():
            self._credit += 4 * len(line)
            text = line.rstrip("\r\n")
            if len(text) > limits.ROW_CHARACTERS:
                record = Record(self._line, [], limits.TOO_LONG, text[: limits.KEPT_CHARACTERS])
            elif '"' in line:
                record = self._quoted(line)
            else:
                cells = text.split(delimiter, limits.COLUMNS)
                if spaced:
                    cells[1:] = [cell.lstrip(" ") for cell in cells[1:]]
                record = Record(self._line, cells, None, text)
            self._line += 1
            yield record

    def _next_line(self) -> str:
        return self._put_back.popleft() if self._put_back else next(self._lines, "")

    def _quoted(self, line: str) -> Record:
        number, taken, dialect = self._line, [line], self._dialect
        reader = csv.reader(
            self._feed(taken),
            delimiter=dialect.delimiter,
            skipinitialspace=dialect.spaced,
            strict=True,
        )
        cells: list[str] | None
        try:
            cells = next(reader)
        except csv.Error:
            cells = None
        text = "".join(taken).rstrip("\r\n")
        if cells is None and len(text) <= limits.ROW_CHARACTERS:
            # The csv module takes no space after a closing mark.
            loose, quotes = self._loosely(text)
            if quotes is _Quotes.SOUND and (len(taken) == 1 or len(loose) == self._width):
                cells = loose
        if cells is not None and len(taken) > 1 and self._looks_like_rows(taken):
            if dialect.delimiter == "\t":
                cells = None
            else:
                self._notes.at(number, _JOINED)
        if cells is not None:
            self._line += len(taken) - 1
            return Record(number, cells, None, text)
        self._put_back.extendleft(reversed(taken[1:]))
        self._credit -= len(text)
        return self._alone(number, line.rstrip("\r\n"))

    def _feed(self, taken: list[str]) -> Iterator[str]:
        yield taken[0]
        size = len(taken[0])
        while size < self._credit and (line := self._next_line()):
            taken.append(line)
            size += len(line)
            if size > limits.ROW_CHARACTERS:
                return
            yield line

    def _looks_like_rows(self, lines: list[str]) -> bool:
        marks = self._width - 1
        return marks > 0 and all(
            line.count(self._dialect.delimiter) == marks or line.isspace() for line in lines
        )

    def _alone(self, number: int, text: str) -> Record:
        """A line whose quotation marks break the rules. Many TSV files have no such rules."""
        cells, quotes = self._loosely(text)
        if self._dialect.delimiter == "\t" and text.count("\t") + 1 == self._width:
            cells = text.split("\t")
        elif quotes is _Quotes.UNCLOSED:
            return Record(number, cells, _UNCLOSED, text)
        elif self._width and len(cells) != self._width:
            return Record(number, cells, "Its quotation marks do not pair up.", text)
        self._notes.at(number, _STRAY)
        return Record(number, cells, None, text)

    def _loosely(self, text: str) -> tuple[list[str], _Quotes]:
        cells: list[str] = []
        quotes, start = _Quotes.SOUND, 0
        while start <= len(text) and len(cells) <= limits.COLUMNS:
            if match := self._sound.match(text, start):
                cell, end = match[1].replace('""', '"'), match.end()
            else:
                found = text.find(self._dialect.delimiter, start)
                end = len(text) if found < 0 else found
                cell = text[start:end].lstrip(" " if self._dialect.spaced else "")
                if cell.startswith('"') or "\n" in cell or "\r" in cell:
                    unclosed = cell.count('"') < 2
                    quotes = max(quotes, _Quotes.UNCLOSED if unclosed else _Quotes.STRAY)
            cells.append(cell)
            start = end + 1
        return cells, quotes
