"""Settles the delimiter and the header from the first rows, then reads the rest."""

import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rowmill.errors import RefusedError
from rowmill.formats.decoding import Text
from rowmill.formats.delimited.records import NO_DELIMITER, Dialect, Records
from rowmill.formats.header import SAMPLE_ROWS, Columns, Record, check_rows_above, likely_header
from rowmill.formats.jsonl import BLANK
from rowmill.formats.notes import Notes
from rowmill.formats.protocol import Layout, ReadOptions
from rowmill.formats.row import RAW, Row, unused_name

_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|"}
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t ]*(?:\r\n?|\n)', re.IGNORECASE)
_SHORT = "fewer cells than the header has. The last columns are left empty."


@dataclass(frozen=True)
class _Trial:
    """The first rows, as one delimiter would read them."""

    dialect: Dialect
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


def _trial(text: Text, delimiter: str, options: ReadOptions, spaced: bool = False) -> _Trial:
    dialect = Dialect(delimiter, spaced)
    first = options.header_row or (2 if _SEP_LINE.match(text.head) else 1)
    lines = text.lines() if options.header_row else io.StringIO(text.head, newline="")
    records = Records(itertools.islice(lines, first - 1, None), dialect, Notes(""), first)
    sample = list(itertools.islice(records, SAMPLE_ROWS if not options.header_row else 10))
    if options.header_row is None:
        header = likely_header(sample, options.needs)
    else:
        header = next((record for record in sample if record.span), None)
    if header is None:
        return _Trial(dialect, sample, None, 0, 0.0)
    padded = header.stored.count(delimiter + " ") >= len(header.cells) - 1 > 0
    if padded and not spaced and options.header_row != 0:
        return _trial(text, delimiter, options, spaced=True)
    below = [record for record in sample if record.line > header.line and record.span]
    fitting = sum(len(record.cells) == len(header.cells) for record in below)
    fit = fitting / len(below) if below else 1.0
    return _Trial(dialect, sample, header, header.matches(options.needs), fit)


def _best_trials(text: Text, options: ReadOptions, usual: str) -> list[_Trial]:
    """More than one if the file is ambiguous."""
    if options.delimiter is not None:
        return [_trial(text, _stated(options.delimiter), options)]
    if stated := _SEP_LINE.match(text.head):
        return [_trial(text, stated[1], options)]
    trials = [_trial(text, mark, options) for mark in dict.fromkeys([usual, *_NAMES.values()])]
    best = max(trials, key=lambda trial: (trial.rank, trial.fit))
    if not best.splits:
        return [_trial(text, NO_DELIMITER, options)]
    return [trial for trial in trials if (trial.rank, trial.fit) == (best.rank, best.fit)]


def _stated(delimiter: str) -> str:
    mark = {**_NAMES, "\\t": "\t", "space": " "}.get(delimiter.lower(), delimiter)
    if len(mark) != 1 or mark in '"\r\n':
        raise RefusedError(
            f"--delimiter {delimiter!r} cannot part cells. Give one character, "
            f"or one of {', '.join(_NAMES)}."
        )
    return mark


def looks_like_table(text: Text, options: ReadOptions, *, one_column: bool) -> bool:
    """For text whose name does not say. Prose has commas too, so the header must convince."""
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


class DelimitedReader:
    def __init__(self, text: Text, kind: str, options: ReadOptions, notes: Notes) -> None:
        self._text, self._notes = text, notes
        trial, *rivals = _best_trials(text, options, "\t" if kind == "tsv" else ",")
        if rivals:
            marks = {mark: name for name, mark in _NAMES.items()}
            names = [marks[each.dialect.delimiter] for each in (trial, *rivals)]
            raise RefusedError(
                f"The cells of {text.name} could be parted by {' or by '.join(names)}. "
                f"Say which, as with --delimiter {names[0]}."
            )
        header, self._dialect = trial.header, trial.dialect
        if options.header_row and (header is None or header.line != options.header_row):
            raise RefusedError(
                f"{text.name} has nothing on line {options.header_row}. "
                "--header-row is the line that names the columns, counting from 1."
            )
        if header is None and any(re.search(r'[^\s,;"]', line) for line in text.lines()):
            raise RefusedError(f"{text.name} has no header near its top. Use --header-row.")
        self._headed = header is not None and options.header_row != 0
        self._first = header.line if header else 1
        if header is not None and self._headed:
            header = next(iter(self._records(0)))  # The sample may end inside it.
            if header.problem:
                raise RefusedError(f"{text.name}, line {header.line}, the header: {header.problem}")
            above = trial.sample if options.header_row is None else self._lines_above()
            check_rows_above(text.name, header, above, notes, guessed=options.header_row is None)
        self._width = len(header.cells) if header else 0
        self._span = header.span if header and self._headed else self._width
        names = [f"column_{number + 1}" for number in range(self._width)]
        cells = header.cells if header and self._headed else names
        self._columns = Columns(text.name, cells, options.needs, notes)
        delimiter = self._dialect.delimiter
        self.layout = Layout(
            self._columns.headings,
            delimiter=None if delimiter == NO_DELIMITER else delimiter,
            header_row=self._first if self._headed else 0,
            wants_mark=text.wants_mark,
        )

    def rows(self) -> Iterator[Row]:
        columns, width = self._columns, self._width
        for record in itertools.islice(self._records(width), self._headed, None):
            cells, problem = record.cells, record.problem
            # In a table of one column, "" is how an empty value is told from a blank line.
            if not (problem or any(map(str.strip, cells)) or record.stored == '""'):
                self._notes.at(record.line, BLANK)
                continue
            if len(cells) > width and record.span > self._span and not problem:
                problem = (
                    f"It has {len(cells):,} cells, and the header has {width:,}. "
                    f"A cell that holds {self._dialect.delimiter!r} must be in quotation marks."
                )
            fields = columns.fields(cells[:width])
            if problem:
                fields[unused_name(RAW, columns.headings)] = record.stored
            elif len(cells) < self._span:
                self._notes.at(record.line, _SHORT)
                fields = columns.fields(cells + [""] * (width - len(cells)))
            yield Row(record.line, fields, problem)

    def close(self) -> None:
        pass

    def _records(self, width: int) -> Records:
        lines = itertools.islice(self._text.lines(), self._first - 1, None)
        return Records(lines, self._dialect, self._notes, self._first, width)

    def _lines_above(self) -> list[Record]:
        lines = itertools.islice(self._text.lines(), self._first - 1)
        return [Record(number, [line[:80]]) for number, line in enumerate(lines, 1)]
