"""Finds the delimiter and the header, by reading the first rows with each delimiter in turn."""

import io
import itertools
import re
from dataclasses import dataclass

from rowmill.errors import RefusedError
from rowmill.formats.csv.records import Dialect, split_records
from rowmill.formats.decoding import DecodedText
from rowmill.formats.header import SAMPLE_ROWS, Record, likely_header
from rowmill.formats.notes import Notes
from rowmill.formats.protocol import ReadOptions

# A noncharacter stands for the delimiter of a file with one column.
NO_DELIMITER = "\ufdd0"
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|"}
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t ]*(?:\r\n?|\n)', re.IGNORECASE)


@dataclass(frozen=True)
class DialectTrial:
    """The first rows, as one delimiter would read them."""

    dialect: Dialect
    sample: list[Record]
    header: Record | None
    matches: int  # How many of the fields that the job needs are in the header.
    fit: float  # The share of the rows below the header that are as wide as it.

    @property
    def splits(self) -> bool:
        return self.header is not None and len(self.header.cells) > 1

    @property
    def rank(self) -> tuple[int, bool, bool]:
        return self.matches, self.fit >= 0.5 and self.splits, self.splits


def _trial(
    text: DecodedText, delimiter: str, options: ReadOptions, spaced: bool = False
) -> DialectTrial:
    dialect = Dialect(delimiter, spaced)
    first = options.header_row or (2 if _SEP_LINE.match(text.head) else 1)
    lines = text.lines() if options.header_row else io.StringIO(text.head, newline="")
    records = split_records(itertools.islice(lines, first - 1, None), dialect, Notes(""), first)
    sample = list(itertools.islice(records, SAMPLE_ROWS if not options.header_row else 10))
    if options.header_row != 0 and _has_row_names(sample, delimiter, options):
        dialect, sample[0].cells = Dialect(delimiter, spaced, True), ["", *sample[0].cells]
        header: Record | None = sample[0]
    elif options.header_row is None:
        header = likely_header(sample, options.needs)
    else:
        header = next((record for record in sample if record.span), None)
    if header is None:
        return DialectTrial(dialect, sample, None, 0, 0.0)
    padded = header.stored.count(delimiter + " ") >= len(header.cells) - 1 > 0
    if padded and not spaced and options.header_row != 0:
        return _trial(text, delimiter, options, spaced=True)
    below = [record for record in sample if record.line > header.line and record.span]
    fitting = sum(len(record.cells) == len(header.cells) for record in below)
    fit = fitting / len(below) if below else 1.0
    return DialectTrial(dialect, sample, header, header.matches(options.needs), fit)


def _has_row_names(sample: list[Record], delimiter: str, options: ReadOptions) -> bool:
    """Whether the first line lacks a cell for a first column of row names, as R writes them.

    A title, or a comma in each row's text, also makes it short. So the names must be distinct, the
    file must be quoted or a TSV, and the names must be numbers or the line must look like a header.
    """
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


def best_trials(text: DecodedText, options: ReadOptions, usual: str) -> list[DialectTrial]:
    """The delimiter that fits best, or several if the file is ambiguous."""
    if options.delimiter is not None:
        return [_trial(text, _stated(options.delimiter), options)]
    if stated := _SEP_LINE.match(text.head):
        return [_trial(text, stated[1], options)]
    trials = [_trial(text, mark, options) for mark in dict.fromkeys([usual, *DELIMITERS.values()])]
    best = max(trials, key=lambda trial: (trial.rank, trial.fit))
    if not best.splits:
        return [_trial(text, NO_DELIMITER, options)]
    return [trial for trial in trials if (trial.rank, trial.fit) == (best.rank, best.fit)]


def _stated(delimiter: str) -> str:
    mark = {**DELIMITERS, "\\t": "\t", "space": " "}.get(delimiter.lower(), delimiter)
    if len(mark) != 1 or mark in '"\r\n':
        raise RefusedError(
            f"--delimiter {delimiter!r} cannot part cells. Give one character, "
            f"or one of {', '.join(DELIMITERS)}."
        )
    return mark


def looks_like_table(text: DecodedText, options: ReadOptions, *, one_column: bool) -> bool:
    """For a file whose extension does not say. Prose has commas too, so a header is required."""
    trial = best_trials(text, options, ",")[0]
    if trial.header is None or trial.fit < 0.5:
        return False
    first = trial.header is next(record for record in trial.sample if record.span)
    if not trial.splits:
        return one_column and first and trial.matches > 0
    if trial.matches:
        return not trial.dialect.spaced or trial.fit == 1
    terse = all(re.fullmatch(r"(?:[^\W\d][\w.-]* ?){0,3}", c[:40]) for c in trial.header.cells)
    return first and terse and trial.fit >= 0.9 and not trial.dialect.spaced
