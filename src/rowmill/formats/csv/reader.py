"""Settles the header of a CSV or TSV file, and reads its rows."""

import itertools
import re
from collections.abc import Iterator

from rowmill.errors import RefusedError
from rowmill.formats.csv.records import split_records
from rowmill.formats.csv.sniffing import DELIMITERS, NO_DELIMITER, best_trials
from rowmill.formats.decoding import DecodedText
from rowmill.formats.header import Columns, Record, check_header
from rowmill.formats.notes import BLANK, Notes
from rowmill.formats.protocol import OpenedFile, ReadOptions
from rowmill.formats.row import RAW, Row, unused_name

_SHORT = "fewer cells than the header has. The last columns are left empty."


def open_delimited(text: DecodedText, kind: str, options: ReadOptions, notes: Notes) -> OpenedFile:
    trial, *rivals = best_trials(text, options, "\t" if kind == "tsv" else ",")
    if rivals:
        marks = {mark: name for name, mark in DELIMITERS.items()}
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
        return split_records(lines, dialect, notes, first, width)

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

    delimiter = None if dialect.delimiter == NO_DELIMITER else dialect.delimiter
    return OpenedFile(rows, columns.headings, delimiter, header_row=first if headed else 0)
