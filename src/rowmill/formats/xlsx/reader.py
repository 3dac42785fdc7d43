"""Chooses a sheet, finds its header and reads its rows."""

import contextlib
import dataclasses
import itertools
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
    check_rows_above,
    is_blank,
    likely_header,
)
from rowmill.formats.jsonl import BLANK
from rowmill.formats.notes import Notes
from rowmill.formats.protocol import Layout, ReadOptions
from rowmill.formats.row import Row, spellings, too_long
from rowmill.formats.xlsx.cells import Cell, unescape, value_of
from rowmill.formats.xlsx.package import Package, Sheet

_COMPUTED = "a formula is read as its last computed value."
_NEVER_COMPUTED = (
    "a formula has never been computed, so it is read as its text. "
    "To get its value, open the workbook and save it."
)


class WorkbookReader:
    def __init__(self, content: Content, options: ReadOptions, notes: Notes) -> None:
        self._options, self._notes = options, notes
        self._package = Package(content)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._sheet = self._choose_sheet()
            sample, header = self._sample(self._sheet)
            if options.header_row and header is None:
                raise RefusedError(
                    f"{content.name} has nothing on row {options.header_row} of sheet "
                    f'"{self._sheet.name}". --header-row is the row that names the columns.'
                )
            self._header_row = header.line if header else 0
            if header:
                guessed = options.header_row is None
                check_rows_above(content.name, header, sample, notes, guessed=guessed)
            self._columns = Columns(
                content.name, header.cells if header else (), options.needs, notes
            )
            on_failure.pop_all()
        self.layout = Layout(
            self._columns.headings,
            header_row=self._header_row,
            sheet=self._sheet.name,
            wants_mark=True,
            dates_from_1904=self._package.from_1904,
        )

    def rows(self) -> Iterator[Row]:
        columns, previous = self._columns, self._header_row
        for record in self._records(self._sheet, self._notes):
            if record.line <= self._header_row:
                continue
            for line in range(previous + 1, record.line):
                self._notes.at(line, BLANK)
            previous = record.line
            if record.problem:
                yield too_long(record.line, " ".join(map(str, record.cells)))
                continue
            fields = columns.fields(record.cells + [None] * (len(columns.keys) - len(record.cells)))
            stored = {columns.keys[index]: cell for index, cell in record.stored.items()}
            yield Row(record.line, fields, None, stored)

    def close(self) -> None:
        self._package.close()

    def _choose_sheet(self) -> Sheet:
        name, sheets, wanted = self._package.name, self._package.sheets, self._options.sheet
        if not sheets:
            raise RefusedError(f"{name} has no sheet of cells.")
        if wanted is not None:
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
            sample, header = self._sample(sheet)
            if sample:
                matches = header.matches(self._options.needs) if header else 0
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
            self._notes.add(
                f'sheet "{best[0].name}" is read, and not {_listed(others)}. '
                "For another, use --sheet."
            )
        return best[0]

    def _sample(self, sheet: Sheet) -> tuple[list[Record], Record | None]:
        """The first rows, and the header among them."""
        stated = self._options.header_row
        records = itertools.islice(self._records(sheet, Notes("")), SAMPLE_ROWS + (stated or 0))
        sample = [record if record.line == stated else _abridged(record) for record in records]
        if stated is not None:
            return sample, next((record for record in sample if record.line == stated), None)
        header = likely_header(sample, self._options.needs)
        whole = (r for r in self._records(sheet, Notes("")) if header and r.line == header.line)
        return sample, next(whole) if header else None

    def _records(self, sheet: Sheet, notes: Notes) -> Iterator[Record]:
        """The rows that are not blank. Record.stored has each Cell, by its column."""
        record, line, column, size = Record(0, [], None, {}), 0, 0, 0
        texts: list[str] = []
        formula: str | None = None
        formulas: set[str] = set()
        with self._package.refusing_damage():
            for element in self._package.elements(sheet.part):
                tag, attributes = element.tag, element.attributes
                if tag == "v" or (tag == "t" and element.parent != "rPh"):
                    size += len(element.text)
                    if size <= limits.ROW_CHARACTERS:
                        texts.append(element.text)
                elif tag == "f" and element.parent == "c":
                    formula = element.text
                elif tag == "c":
                    letters = attributes.get("r", "").rstrip("0123456789")
                    column = column_index_from_string(letters) if letters else column + 1
                    value = self._content(attributes, "".join(texts))
                    if formula is not None:
                        computed = value is not None or attributes.get("t") == "str"
                        formulas.add(_COMPUTED if computed else _NEVER_COMPUTED)
                        value = value if computed else f"={formula}"
                    if attributes.get("t") == "s" and isinstance(value, str):
                        size += len(value)
                    if value is not None and size <= limits.ROW_CHARACTERS:
                        self._place(record, column, value)
                    texts, formula = [], None
                elif tag == "row" and element.parent == "sheetData":
                    record.line = line = int(attributes.get("r", line + 1))
                    if line > 16 * limits.SHEET_ROWS:
                        raise ValueError(f"it has a row {line}")
                    for note in sorted(formulas):
                        notes.at(line, note)
                    if size > limits.ROW_CHARACTERS:
                        record.problem = limits.TOO_LONG
                    if record.problem or not all(map(is_blank, record.cells)):
                        yield record
                    record, column, size, formulas = Record(0, [], None, {}), 0, 0, set()

    def _content(self, attributes: dict[str, str], text: str) -> str | Cell | None:
        kind = attributes.get("t", "n")
        if not text:
            return "" if kind == "inlineStr" else None
        if kind == "s":
            return self._package.string(int(text))
        if kind in ("inlineStr", "str"):
            return unescape(text)
        if kind not in ("n", "b", "e", "d"):
            raise ValueError(f"a cell has the unknown type {kind[:20]}")
        styles, index = self._package.styles, int(attributes.get("s", 0))
        return Cell(kind, text, styles[index] if index < len(styles) else 0)

    def _place(self, record: Record, column: int, value: Any) -> None:
        if column > limits.COLUMNS:
            raise ValueError(f"a row has more than {limits.COLUMNS:,} columns")
        if isinstance(value, Cell):
            record.stored[column - 1] = value
            value = value_of(value, self._package.from_1904)
        record.cells += [None] * (column - len(record.cells))
        record.cells[column - 1] = value


def _abridged(record: Record) -> Record:
    cells = [cell[:250] if isinstance(cell, str) else cell for cell in record.cells]
    return dataclasses.replace(record, cells=cells)


def _listed(sheets: list[Sheet]) -> str:
    return ", ".join(f'"{sheet.name}"' for sheet in sheets[:20])
