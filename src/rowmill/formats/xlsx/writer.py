"""One sheet, through XlsxWriter. Text is stored as text, so it is never taken for a formula."""

import datetime
import functools
import itertools
import math
import re
import tempfile
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any
from unicodedata import east_asian_width

import xlsxwriter
from openpyxl.utils.datetime import to_excel

from rowmill.errors import RowmillError
from rowmill.formats import limits
from rowmill.formats.row import unused_name
from rowmill.formats.table import SpooledTable
from rowmill.formats.values import cell_text, fits_double
from rowmill.formats.xlsx.workbook import StoredCell, shown, value_of

CELL_UNITS = 32_767  # of UTF-16
_WIDEST = 60  # characters
_MEASURED_ROWS = 1000
_CONTINUED = (
    f"a cell holds {CELL_UNITS:,} characters, so longer text goes on in the next columns, "
    'headed "(continued)".'
)
_DATE_FORMATS = {
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
}
_SHEET_NAME = re.compile(r"(?!')[^][:*?/\\]{1,31}(?<!')")
_UNSAFE = re.compile("_(?=x[0-9A-Fa-f]{4})|[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class _Carrier(float):
    """Takes a StoredCell through write_number."""

    cell: StoredCell


class _ExactSheet(xlsxwriter.worksheet.Worksheet):  # type: ignore[misc]
    """XlsxWriter rounds to 16 digits, has no error cell but a formula, and misspells some text."""

    def _xml_number_element(self, number: _Carrier, attributes: list[Any]) -> None:
        self._xml_start_tag("c", [*attributes, ("t", number.cell.kind)])
        self._xml_data_element("v", number.cell.text)
        self._xml_end_tag("c")

    def _escape_control_characters(self, text: str) -> str:
        return _UNSAFE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)

    def _escape_data(self, text: str) -> str:
        return str(super()._escape_data(text)).replace("\r", "&#13;")


def write_workbook(file: IO[bytes], table: SpooledTable) -> None:
    headings: list[Any] = [*table.inputs().values(), *table.outputs()]
    from_1904 = table.origin.dates_from_1904
    widths = [1] * len(headings)  # How many columns each field takes.
    sizes = [_size(heading, False) + 2 for heading in headings]  # with room for a filter's button
    for number, cells in enumerate(itertools.chain([headings], _cells(table)), 1):
        if number <= _MEASURED_ROWS:
            sizes = [max(s, _size(c, from_1904)) for s, c in zip(sizes, cells, strict=True)]
        for index, cell in enumerate(cells):
            if isinstance(cell, str) and (count := len(_pieces(cell))) > 1:
                widths[index] = max(widths[index], count)
                table.notes.at(number, _CONTINUED)
    if table.count >= limits.SHEET_ROWS or sum(widths) > limits.COLUMNS:
        raise RowmillError(
            f"A sheet holds {limits.SHEET_ROWS:,} rows of {limits.COLUMNS:,} columns, and the "
            "output is larger. Write .csv, .jsonl or .parquet instead."
        )
    starts, partial = list(itertools.accumulate(widths, initial=0)), Path(file.name)
    # The folder is named after the partial file, so the next run removes it if this one is killed.
    with tempfile.TemporaryDirectory(
        prefix=partial.name, dir=partial.parent, ignore_cleanup_errors=True
    ) as folder:
        options = {"constant_memory": True, "use_zip64": True, "tmpdir": folder}
        book = xlsxwriter.Workbook(file, options | {"date_1904": from_1904})
        book.set_properties({"created": datetime.datetime(1980, 1, 1)})  # for the same bytes
        style = functools.cache(lambda code: book.add_format({"num_format": code}))
        name = table.origin.sheet or ""
        valid = name.isprintable() and _SHEET_NAME.fullmatch(name)
        sheet = book.add_worksheet(name if valid else "Results", _ExactSheet)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, table.count, max(starts[-1] - 1, 0))
        for start, width, size in zip(starts, widths, sizes, strict=False):
            sheet.set_column(start, start + width - 1, min(size + 2, _WIDEST))
        bold = book.add_format({"bold": True, "bottom": 1})
        for column, heading in enumerate(_continued(headings, widths)):
            sheet.write_string(0, column, heading, bold)
        for row, cells in enumerate(_cells(table), 1):
            for start, cell in zip(starts, cells, strict=False):
                if isinstance(cell, str):
                    for column, piece in enumerate(_pieces(cell), start):
                        sheet.write_string(row, column, piece)
                elif cell is not None:
                    carrier = _Carrier()
                    carrier.cell = cell
                    sheet.write_number(row, start, carrier, style(cell.style or "General"))
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None  # the OSError, such as a full disk


def _cells(table: SpooledTable) -> Iterator[list[StoredCell | str | None]]:
    keys = list(table.inputs())
    styles = [0] * len(keys) + ["0.0%" if "_probs." in name else 0 for name in table.outputs()]
    for row, outputs in table.rows():
        stored = row.stored if isinstance(row.stored, dict) else {}
        values = [stored.get(key) or row.fields.get(key) for key in keys] + outputs
        yield list(map(_cell, values, styles))


def _size(cell: StoredCell | str | None, from_1904: bool) -> int:
    """About how many digits wide it is. A number with too little room shows as ####."""
    if isinstance(cell, StoredCell):
        cell = shown(cell, from_1904) or cell_text(value_of(cell, from_1904))
    return sum(1 + (east_asian_width(c) in "WF") for c in (cell or "")[:_WIDEST])


def _cell(value: object, style: Any) -> StoredCell | str | None:
    """What Excel would round or cannot hold becomes text."""
    if value is None or isinstance(value, str | StoredCell):
        return value
    if isinstance(value, bool):
        return StoredCell("b", str(int(value)))
    # Excel keeps 15 digits, and with no format shows more than 11 as 1.2E+11.
    if isinstance(value, int) and abs(value) < 10**15:
        return StoredCell("n", str(value), int(abs(value) >= 10**11))
    if isinstance(value, float | Decimal) and fits_double(value) and math.isfinite(value):
        return StoredCell("n", repr(float(value)), style)
    code = _DATE_FORMATS.get(type(value))
    # Excel has no zones, nothing finer than a millisecond, and takes 1900 for a leap year.
    inexact = getattr(value, "tzinfo", None) or getattr(value, "microsecond", 0) % 1000
    if code and not inexact and getattr(value, "year", math.inf) > 1900:
        return StoredCell("n", repr(to_excel(value)), code)
    return cell_text(value)


def _pieces(text: str) -> list[str]:
    """Each fits a cell, and no character is cut in two."""
    if 2 * len(text) <= CELL_UNITS:
        return [text]
    pieces, start = [], 0
    while start < len(text):
        piece = text[start : start + CELL_UNITS]
        while (over := len(piece.encode("utf-16-le", "surrogatepass")) // 2 - CELL_UNITS) > 0:
            piece = piece[: -((over + 1) // 2)]
        pieces.append(piece)
        start += len(piece)
    return pieces


def _continued(headings: list[str], widths: list[int]) -> Iterator[str]:
    taken = set(headings)
    for heading, width in zip(headings, widths, strict=True):
        pieces = _pieces(heading)
        yield from pieces
        for _ in range(width - len(pieces)):
            name = unused_name(f"{heading[:200]} (continued)", taken)
            taken.add(name)
            yield name
