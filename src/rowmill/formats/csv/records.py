"""Splits lines into cells, and recovers from quotation marks that break the rules."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from rowmill.formats import limits
from rowmill.formats.header import Record
from rowmill.formats.notes import Notes

_PLAIN_BACKSLASH = re.compile(r'\\(?!\\?")')
_JOINED = (
    "a quoted cell runs over lines that each look like a whole row. "
    "It is read as one cell, so check its quotation marks."
)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    spaced: bool = False  # A space follows each delimiter.
    row_names: bool = False  # As R writes them: in a first column that the header has no cell for.


def split_records(
    lines: Iterable[str], dialect: Dialect, notes: Notes, number: int, width: int = 0
) -> Iterator[Record]:
    """The records of `lines`, whose first is line `number`. `width` is the header's, or else 0.

    A stray quotation mark costs one row at most.
    """
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARACTERS))
    mark, most, rest = dialect.delimiter, limits.ROW_CHARACTERS, iter(lines)
    put_back: deque[str] = deque()
    # The characters that may still be read twice, so that stray marks cannot take quadratic time.
    credit = 2 * most

    def next_line() -> str:
        return put_back.popleft() if put_back else next(rest, "")

    def feed(taken: list[str]) -> Iterator[str]:
        yield taken[0]
        size = len(taken[0])
        while size < credit and (line := next_line()):
            taken.append(line)
            if (size := size + len(line)) > most:
                return
            yield line

    def attempt(line: str, escaped: bool) -> tuple[Record | None, list[str]]:
        """Also gives the lines that it looked at. All but the first are put back."""
        nonlocal credit
        taken = [line]
        record = _quoted(feed(taken), taken, number, dialect, width, notes, escaped)
        put_back.extendleft(reversed(taken[1:]))
        credit -= sum(map(len, taken))
        return record, taken

    while line := next_line():
        credit += 4 * len(line)
        text = line.rstrip("\r\n")
        if len(text) > most:
            yield Record(number, [], limits.TOO_LONG, text[: limits.KEPT_CHARACTERS])
        elif '"' not in line:
            cells = text.split(mark, limits.COLUMNS)
            if dialect.spaced:
                cells[1:] = [cell.lstrip(" ") for cell in cells[1:]]
            yield Record(number, cells, None, text)
        else:
            record, taken = attempt(line, escaped=False)
            if not (record and width in (0, len(record.cells))) and '\\"' in "".join(taken):
                other, more = attempt(line, escaped=True)
                if other and width in (0, len(other.cells)):
                    notes.at(number, '\\" is read as a quotation mark.')
                    record, taken = other, more
            yield record or _misquoted(text, number, dialect, width, notes)
            for _ in taken[1:] if record else ():
                credit, number = credit + 4 * len(put_back.popleft()), number + 1
        number += 1


def _quoted(
    feed: Iterator[str],
    taken: list[str],
    number: int,
    dialect: Dialect,
    width: int,
    notes: Notes,
    escaped: bool,
) -> Record | None:
    """One record, by the csv module's rules. `taken` holds each line that `feed` has given."""
    mark, escape = dialect.delimiter, "\\" if escaped else None
    if escaped:  # The module would also drop the backslashes of C:\dir, so those are doubled.
        feed = (_PLAIN_BACKSLASH.sub(r"\\\\", line) for line in feed)
    reader = partial(csv.reader, delimiter=mark, skipinitialspace=dialect.spaced, strict=True)
    try:
        cells = next(reader(feed, escapechar=escape))
    except csv.Error:
        # The csv module takes no space after a closing mark.
        cells, strays = _split_loosely("".join(taken).rstrip("\r\n"), dialect)
        spills = len(taken) > 1 and len(cells) != width
        if escaped or strays or spills or sum(map(len, taken)) > limits.ROW_CHARACTERS:
            return None
    whole_rows = (line.count(mark) == width - 1 or line.isspace() for line in taken)
    if len(taken) > 1 and width > 1 and all(whole_rows):
        if mark == "\t":
            return None
        notes.at(number, _JOINED)
    return Record(number, cells, None, "".join(taken).rstrip("\r\n"))


def _misquoted(text: str, number: int, dialect: Dialect, width: int, notes: Notes) -> Record:
    """A line whose quotation marks break the rules. Many TSV files have no such rules."""
    cells, strays = _split_loosely(text, dialect)
    if dialect.delimiter == "\t" and text.count("\t") + 1 == width:
        cells = text.split("\t")
    elif any(cell.count('"') < 2 for cell in strays):
        return Record(number, cells, "A quotation mark opens a cell and is never closed.", text)
    elif width and len(cells) != width:
        return Record(number, cells, "Its quotation marks do not pair up.", text)
    notes.at(number, "quotation marks that are not doubled are kept as text.")
    return Record(number, cells, None, text)


def _split_loosely(text: str, dialect: Dialect) -> tuple[list[str], list[str]]:
    """The cells, and those of them that are wrongly quoted and so keep their marks."""
    mark = re.escape(dialect.delimiter)
    pattern = f' *"([^"]*+(?:""[^"]*+)*+)" *{mark}|([^{mark}]*+){mark}'
    cells, strays = [], []
    found = re.finditer(pattern, text + dialect.delimiter)
    for match in itertools.islice(found, limits.COLUMNS + 1):
        if match[1] is not None:
            cells.append(match[1].replace('""', '"'))
        else:
            cells.append(cell := match[2].lstrip(" " if dialect.spaced else ""))
            if cell.startswith('"') or "\n" in cell or "\r" in cell:
                strays.append(cell)
    return cells, strays
