"""CSV and TSV. The delimiter and the header are settled from the first rows."""

import codecs
import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO

from rowmill.errors import RefusedError
from rowmill.formats import limits
from rowmill.formats.decoding import SURROGATE, DecodedText
from rowmill.formats.header import SAMPLE_ROWS, Columns, Record, check_header, likely_header
from rowmill.formats.notes import BLANK, ESCAPED, Notes
from rowmill.formats.protocol import OpenedFile, ReadOptions
from rowmill.formats.row import RAW, Row, unused_name
from rowmill.formats.table import SpooledTable
from rowmill.formats.values import cell_text

# A noncharacter stands for the delimiter of a file with one column.
_NO_DELIMITER = "\ufdd0"
_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|"}
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t ]*(?:\r\n?|\n)', re.IGNORECASE)
_PLAIN_BACKSLASH = re.compile(r'\\(?!\\?")')
_SHORT = "fewer cells than the header has. The last columns are left empty."
_JOINED = (
    "a quoted cell runs over lines that each look like a whole row. "
    "It is read as one cell, so check its quotation marks."
)
_FORMULA = re.compile(r"[\t\r]|[\s\x00]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_GUARDED = "the model's text begins like a formula, so it has a ' in front."


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    spaced: bool = False  # A space follows each delimiter.
    row_names: bool = False  # As R writes them: in a first column that the header has no cell for.


def _records(
    lines: Iterable[str], dialect: _Dialect, notes: Notes, number: int, width: int = 0
) -> Iterator[Record]:
    """The records from line `number` on. A stray quotation mark costs one row at most."""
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
    dialect: _Dialect,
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


def _misquoted(text: str, number: int, dialect: _Dialect, width: int, notes: Notes) -> Record:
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


def _split_loosely(text: str, dialect: _Dialect) -> tuple[list[str], list[str]]:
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


@dataclass(frozen=True)
class _Guess:
    """The first rows, as one delimiter would read them."""

    dialect: _Dialect
    sample: list[Record]
    header: Record | None
    matches: int
    fit: float  # The share of the rows below the header that are as wide as it.

    @property
    def splits(self) -> bool:
        return self.header is not None and len(self.header.cells) > 1

    @property
    def rank(self) -> tuple[int, bool, bool]:
        return self.matches, self.fit >= 0.5 and self.splits, self.splits


def _trial(text: DecodedText, delimiter: str, options: ReadOptions, spaced: bool = False) -> _Guess:
    dialect = _Dialect(delimiter, spaced)
    first = options.header_row or (2 if _SEP_LINE.match(text.head) else 1)
    lines = text.lines() if options.header_row else io.StringIO(text.head, newline="")
    records = _records(itertools.islice(lines, first - 1, None), dialect, Notes(""), first)
    sample = list(itertools.islice(records, SAMPLE_ROWS if not options.header_row else 10))
    if options.header_row != 0 and _has_row_names(sample, delimiter, options):
        dialect, sample[0].cells = _Dialect(delimiter, spaced, True), ["", *sample[0].cells]
        header: Record | None = sample[0]
    elif options.header_row is None:
        header = likely_header(sample, options.needs)
    else:
        header = next((record for record in sample if record.span), None)
    if header is None:
        return _Guess(dialect, sample, None, 0, 0.0)
    padded = header.stored.count(delimiter + " ") >= len(header.cells) - 1 > 0
    if padded and not spaced and options.header_row != 0:
        return _trial(text, delimiter, options, spaced=True)
    below = [record for record in sample if record.line > header.line and record.span]
    fitting = sum(len(record.cells) == len(header.cells) for record in below)
    fit = fitting / len(below) if below else 1.0
    return _Guess(dialect, sample, header, header.matches(options.needs), fit)


def _has_row_names(sample: list[Record], delimiter: str, options: ReadOptions) -> bool:
    """Commas in text, or a title, also make the first line short, so more is asked."""
    rows = [record.cells for record in sample[1:SAMPLE_ROWS] if record.span]
    if len(rows) > 1 and len(rows[-1]) < len(rows[0]):
        rows.pop()  # The sample may end inside it.
    if {len(cells) for cells in rows} != {len(sample[0].cells) + 1 if sample else 0}:
        return False
    names, quoted = {cells[0] for cells in rows}, all(r.stored[:1] in '"' for r in sample)
    if len(names) < len(rows) or not (quoted or delimiter == "\t") or not any(c[-1] for c in rows):
        return False
    named = len(rows[0]) > 2 and (sample[0].matches(options.needs) if options.needs else quoted)
    return sample[0].span > 0 and (all(map(str.isdecimal, names)) or bool(named))


def _best_trials(text: DecodedText, options: ReadOptions, usual: str) -> list[_Guess]:
    """The delimiter that fits best, or several if the file is ambiguous."""
    if options.delimiter is not None:
        return [_trial(text, _stated(options.delimiter), options)]
    if stated := _SEP_LINE.match(text.head):
        return [_trial(text, stated[1], options)]
    trials = [_trial(text, mark, options) for mark in dict.fromkeys([usual, *_NAMES.values()])]
    best = max(trials, key=lambda trial: (trial.rank, trial.fit))
    if not best.splits:
        return [_trial(text, _NO_DELIMITER, options)]
    return [trial for trial in trials if (trial.rank, trial.fit) == (best.rank, best.fit)]


def _stated(delimiter: str) -> str:
    mark = {**_NAMES, "\\t": "\t", "space": " "}.get(delimiter.lower(), delimiter)
    if len(mark) != 1 or mark in '"\r\n':
        raise RefusedError(
            f"--delimiter {delimiter!r} cannot part cells. Give one character, "
            f"or one of {', '.join(_NAMES)}."
        )
    return mark


def looks_like_table(text: DecodedText, options: ReadOptions, *, one_column: bool) -> bool:
    """For a file whose extension does not say. Prose has commas too, so a header is required."""
    trial = _best_trials(text, options, ",")[0]
    if trial.header is None or trial.fit < 0.5:
        return False
    first = trial.header is next(record for record in trial.sample if record.span)
    if not trial.splits:
        return one_column and first and trial.matches > 0
    if trial.matches:
        return not trial.dialect.spaced or trial.fit == 1
    terse = all(re.fullmatch(r"(?:[^\W\d][\w.-]* ?){0,3}", c[:40]) for c in trial.header.cells)
    return first and terse and trial.fit >= 0.9 and not trial.dialect.spaced


def open_delimited(text: DecodedText, kind: str, options: ReadOptions, notes: Notes) -> OpenedFile:
    trial, *rivals = _best_trials(text, options, "\t" if kind == "tsv" else ",")
    if rivals:
        marks = {mark: name for name, mark in _NAMES.items()}
        names = [marks[each.dialect.delimiter] for each in (trial, *rivals)]
        raise RefusedError(
            f"The cells of {text.name} could be parted by {' or by '.join(names)}. "
            f"Say which, as with --delimiter {names[0]}."
        )
    header, dialect = trial.header, trial.dialect
    if options.header_row and (header is None or header.line != options.header_row):
        raise RefusedError(
            f"{text.name} has nothing on line {options.header_row}. "
            "--header-row is the line that names the columns, counting from 1."
        )
    if header is None and any(re.search(r'[^\s,;"]', line) for line in text.lines()):
        raise RefusedError(f"{text.name} has no header near its top. Use --header-row.")
    headed, first = header is not None and options.header_row != 0, header.line if header else 1

    def records(width: int) -> Iterator[Record]:
        lines = itertools.islice(text.lines(), first - 1, None)
        return _records(lines, dialect, notes, first, width)

    names = [f"column_{number + 1}" for number in range(len(header.cells) if header else 0)]
    span = len(names)
    if headed:
        header = next(records(0))  # The sample may end inside the header.
        if header.problem:
            raise RefusedError(f"{text.name}, line {header.line}, the header: {header.problem}")
        above = trial.sample
        if options.header_row:
            lines = itertools.islice(text.lines(), first - 1)
            above = [Record(number, [line[:80]]) for number, line in enumerate(lines, 1)]
        if dialect.row_names:
            notes.add("the header is one cell short, so the first column is read as row names.")
            header.cells.insert(0, "")
        check_header(text.name, header, above, options, notes)
        names, span = header.cells, header.span
    columns, width = Columns(text.name, names, options.needs, notes), len(names)

    def rows() -> Iterator[Row]:
        for record in itertools.islice(records(width), headed, None):
            cells, problem = record.cells, record.problem
            # In a table of one column, "" is how an empty value is told from a blank line.
            if not (problem or any(map(str.strip, cells)) or record.stored == '""'):
                notes.at(record.line, BLANK)
                continue
            if len(cells) > width and record.span > span and not problem:
                problem = (
                    f"It has {len(cells):,} cells, and the header has {width:,}. "
                    f"A cell that holds {dialect.delimiter!r} must be in quotation marks."
                )
            fields = columns.fields(cells[:width])
            if problem:
                fields[unused_name(RAW, columns.headings)] = record.stored
            elif len(cells) < span:
                notes.at(record.line, _SHORT)
                fields = columns.fields(cells + [""] * (width - len(cells)))
            yield Row(record.line, fields, problem)

    delimiter = None if dialect.delimiter == _NO_DELIMITER else dialect.delimiter
    return OpenedFile(rows, columns.headings, delimiter, header_row=first if headed else 0)


def write_delimited(file: IO[bytes], table: SpooledTable, delimiter: str, *, mark: bool) -> None:
    """UTF-8 with CRLF, as RFC 4180 has it. `mark` asks for a byte-order mark."""
    file.write(codecs.BOM_UTF8 if mark else b"")
    writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"), delimiter=delimiter)

    def write(number: int, cells: list[str]) -> None:
        if not (text := "".join(cells)).isascii() and SURROGATE.search(text):
            table.notes.at(number, ESCAPED)
        writer.writerow(cells)

    inputs = table.inputs()
    write(1, [*inputs.values(), *table.outputs()])
    for number, (row, outputs) in enumerate(table.rows(), 2):
        cells = [cell_text(row.fields.get(key)) for key in inputs]
        for text in map(cell_text, outputs):
            if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
                table.notes.at(number, _GUARDED)
                text = "'" + text
            cells.append(text)
        write(number, cells)
