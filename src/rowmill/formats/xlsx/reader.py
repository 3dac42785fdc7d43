"""Chooses a sheet, finds its header and reads its rows."""

import dataclasses
import itertools
from bisect import bisect
from collections import deque
from collections.abc import Iterator
from typing import Any

from openpyxl.utils.cell import column_index_from_string

from rowmill.errors import RefusedError
from rowmill.formats import limits
from rowmill.formats.content import Content
from rowmill.formats.header import (
    SAMPLE_ROWS,
    Columns,
    Record,
    check_header,
    is_blank,
    likely_header,
)
from rowmill.formats.notes import BLANK, Notes
from rowmill.formats.protocol import OpenedFile, ReadOptions
from rowmill.formats.row import Row, spellings, too_long
from rowmill.formats.xlsx.workbook import Merged, Sheet, StoredCell, Workbook, shown, value_of

_HEADER_ROWS = 3
_MERGED = "a merged cell counts for each row and column that it covers."
_COMPUTED = "a formula is read as its last computed value."
_NEVER_COMPUTED = (
    "a formula has never been computed, so it is read as its text. "
    "To get its value, open the workbook and save it."
)


def open_workbook(content: Content, options: ReadOptions, notes: Notes) -> OpenedFile:
    book = Workbook(content)
    sheet = _choose_sheet(book, options, notes)
    sample, header = _sample(book, sheet, options)
    merged = book.merged(sheet)
    if header:
        header, sample = _whole_header(header, sample, merged)
        check_header(book.name, header, sample, options, notes)
    elif options.header_row:
        raise RefusedError(
            f"{book.name} has nothing on row {options.header_row} of sheet "
            f'"{sheet.name}". --header-row is the row that names the columns.'
        )
    columns = Columns(book.name, header.cells if header else (), options.needs, notes)
    header_row = header.line if header else 0
    used = {key for need in options.needs for key in spellings(need, columns.keys)}

    def rows() -> Iterator[Row]:
        previous = header_row
        below = (record for record in _records(book, sheet, notes) if record.line > header_row)
        for record in _unmerged(below, merged, header, notes):
            for line in range(previous + 1, record.line):
                notes.at(line, BLANK)
            previous = record.line
            if record.problem:
                yield too_long(record.line, " ".join(map(str, record.cells)))
                continue
            fields = columns.fields(record.cells + [None] * (len(columns.keys) - len(record.cells)))
            stored = {columns.keys[index]: cell for index, cell in record.stored.items()}
            read = stored.keys() & used if used else stored
            texts = {key: text for key in read if (text := shown(stored[key], book.from_1904))}
            yield Row(record.line, fields, None, stored, shown=texts)

    return OpenedFile(
        rows,
        columns.headings,
        header_row=header_row,
        sheet=sheet.name,
        dates_from_1904=book.from_1904,
    )


def _whole_header(
    header: Record, sample: list[Record], merged: list[Merged]
) -> tuple[Record, list[Record]]:
    """Merged headings may span a few rows, and then a column's lowest one names it."""
    tall = [a for a in merged if a.top <= header.line <= a.bottom < a.top + _HEADER_ROWS]
    lines = {line for area in tall for line in range(area.top, area.bottom + 1)} | {header.line}
    tiers = [header if r.line == header.line else r for r in sample if r.line in lines]
    stacks = itertools.zip_longest(*(record.cells for record in reversed(tiers)))
    cells = [next(itertools.filterfalse(is_blank, stack), None) for stack in stacks]
    return Record(max(lines), cells), [record for record in sample if record.line not in lines]


def _unmerged(
    records: Iterator[Record], merged: list[Merged], header: Record | None, notes: Notes
) -> Iterator[Record]:
    """A merged cell's value goes to each row that it covers, in each column that has a heading."""
    named = [at for at, cell in enumerate(header.cells if header else ()) if not is_blank(cell)]
    waiting = deque(merged)
    # For each column from 0: the last row that is covered, the value, and its StoredCell.
    covering: dict[int, tuple[int, Any, StoredCell | None]] = {}
    for record in records:
        cells, stored = record.cells, record.stored
        while waiting and waiting[0].top <= record.line:
            area = waiting.popleft()
            if area.top == record.line and 0 <= (first := area.left - 1) < len(cells):
                for at in (first, *named[bisect(named, first) : bisect(named, area.right - 1)]):
                    covering[at] = area.bottom, cells[first], stored.get(first)
        for at, (bottom, value, cell) in list(covering.items()):
            if bottom < record.line:
                del covering[at]
                continue
            notes.at(record.line, _MERGED)
            cells += [None] * (at + 1 - len(cells))
            cells[at] = value
            if cell:
                stored[at] = cell
            else:
                stored.pop(at, None)
        yield record


def _choose_sheet(book: Workbook, options: ReadOptions, notes: Notes) -> Sheet:
    name, sheets, wanted = book.name, book.sheets, str(options.sheet)
    if not sheets:
        raise RefusedError(f"{name} has no sheet of cells.")
    if options.sheet is not None:
        by_name = {str(number): sheet for number, sheet in enumerate(sheets, 1)}
        by_name |= {sheet.name: sheet for sheet in sheets}
        found = [wanted] if wanted in by_name else spellings(wanted, by_name)
        if len(found) != 1:
            raise RefusedError(f'{name} has no sheet "{wanted}". It has: {_listed(sheets)}.')
        return by_name[found[0]]
    if len(sheets) == 1:
        return sheets[0]
    ranks = {}
    for sheet in sheets:
        sample, header = _sample(book, sheet, options)
        if sample:
            matches = header.matches(options.needs) if header else 0
            has_rows = header is None or sample[-1].line > header.line
            ranks[sheet] = (matches, has_rows, not sheet.hidden)
    if not ranks:
        return sheets[0]
    best = [sheet for sheet, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1:
        raise RefusedError(
            f"{name} has several sheets that could hold the rows: {_listed(best)}. "
            f'Say which, as with --sheet "{best[0].name}".'
        )
    if others := [sheet for sheet in ranks if sheet != best[0]]:
        notes.add(
            f'sheet "{best[0].name}" is read, and not {_listed(others)}. For another, use --sheet.'
        )
    return best[0]


def _sample(
    book: Workbook, sheet: Sheet, options: ReadOptions
) -> tuple[list[Record], Record | None]:
    """The first rows, and the header among them."""
    stated = options.header_row
    records = itertools.islice(_records(book, sheet, Notes("")), SAMPLE_ROWS + (stated or 0))
    sample = [record if record.line == stated else _abridged(record) for record in records]
    if stated is not None:
        return sample, next((record for record in sample if record.line == stated), None)
    header = likely_header(sample, options.needs)
    whole = (r for r in _records(book, sheet, Notes("")) if header and r.line == header.line)
    return sample, next(whole) if header else None


def _records(book: Workbook, sheet: Sheet, notes: Notes) -> Iterator[Record]:
    """The rows that are not blank. Record.stored has each StoredCell, by its column."""
    record, line, column, size, formulas = Record(0, [], None, {}), 0, 0, 0, set()
    with book.refusing_damage():
        for element in book.elements(sheet.part, "c", "row"):
            if element.tag == "c":
                letters = element.get("r", "").rstrip("0123456789")
                column = column_index_from_string(letters) if letters else column + 1
                value = book.cell(element)
                if (formula := element.findtext("f")) is not None:
                    computed = value is not None or element.get("t") == "str"
                    formulas.add(_COMPUTED if computed else _NEVER_COMPUTED)
                    value = value if computed else f"={formula}"
                size += len(value.text if isinstance(value, StoredCell) else value or "")
                if size > limits.ROW_CHARACTERS:
                    record.problem = limits.TOO_LONG
                elif value is not None:
                    if column > limits.COLUMNS:
                        raise ValueError(f"a row has more than {limits.COLUMNS:,} columns")
                    if isinstance(value, StoredCell):
                        record.stored[column - 1], value = value, value_of(value, book.from_1904)
                    record.cells += [None] * (column - len(record.cells))
                    record.cells[column - 1] = value
            else:
                record.line = line = int(element.get("r", line + 1))
                if line > 16 * limits.SHEET_ROWS:
                    raise ValueError(f"it has a row {line}")
                for note in sorted(formulas):
                    notes.at(line, note)
                if record.problem or record.span:
                    if element.get("hidden") in ("1", "true"):
                        notes.at(line, "hidden or filtered out, and read all the same.")
                    yield record
                record, column, size, formulas = Record(0, [], None, {}), 0, 0, set()


def _abridged(record: Record) -> Record:
    cells = [cell[:250] if isinstance(cell, str) else cell for cell in record.cells]
    return dataclasses.replace(record, cells=cells)


def _listed(sheets: list[Sheet]) -> str:
    return ", ".join(f'"{sheet.name}"' for sheet in sheets[:20])
