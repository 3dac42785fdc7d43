"""One sheet, with text stored in its cells, where it is never taken for a formula."""

import itertools
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any
from xml.sax.saxutils import quoteattr

from openpyxl.utils.cell import get_column_letter

from rowmill.errors import RowmillError
from rowmill.formats import limits
from rowmill.formats.notes import Notes
from rowmill.formats.protocol import Layout
from rowmill.formats.row import Row, unused_name
from rowmill.formats.table import Table
from rowmill.formats.values import cell_text
from rowmill.formats.xlsx.cells import Cell, Style, cell_of, escape

CELL_UNITS = 32_767  # of UTF-16
_CONTINUED = (
    f"a cell holds {CELL_UNITS:,} characters, so longer text goes on in the next columns, "
    'headed "(continued)".'
)
_SCHEMAS = "http://schemas.openxmlformats.org"
_MAIN = f'xmlns="{_SCHEMAS}/spreadsheetml/2006/main"'
_LINKS = f"{_SCHEMAS}/officeDocument/2006/relationships"
_DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_SHEET = "worksheets/sheet1.xml"


class WorkbookEncoder:
    def __init__(self, file: IO[bytes], table: Table, layout: Layout, notes: Notes) -> None:
        self._file, self._table, self._layout, self._notes = file, table, layout, notes
        self._styles: dict[Style, int] = {0: 0}

    def write(self, row: Row, added: Mapping[str, Any]) -> None:
        self._table.add(row, added)

    def finish(self) -> None:
        headings = [*self._table.inputs().values(), *self._table.outputs()]
        widths, most_bytes = self._measure(headings)
        if self._table.count >= limits.SHEET_ROWS or sum(widths) > limits.COLUMNS:
            raise RowmillError(
                f"A sheet holds {limits.SHEET_ROWS:,} rows of {limits.COLUMNS:,} columns, and the "
                "output is larger. Write .csv, .jsonl or .parquet instead."
            )
        with zipfile.ZipFile(self._file, "w") as archive:
            for name, xml in _fixed_parts(self._layout).items():
                archive.writestr(_member(name), _DECLARATION + xml)
            # Only where it may be needed: some programs cannot read Zip64.
            large = most_bytes > zipfile.ZIP64_LIMIT
            with archive.open(_member(f"xl/{_SHEET}"), "w", force_zip64=large) as sheet:
                for xml in self._sheet(headings, widths):
                    sheet.write(xml.encode("utf-8"))
            archive.writestr(_member("xl/styles.xml"), _DECLARATION + _styles(list(self._styles)))

    def _cells(self) -> Iterator[list[Cell | str | None]]:
        keys = list(self._table.inputs())
        for row, outputs in self._table.rows():
            stored = row.stored if isinstance(row.stored, dict) else {}
            inputs = [stored.get(key) or _cell(row.fields.get(key)) for key in keys]
            yield inputs + [_cell(value) for value in outputs]

    def _measure(self, headings: list[str]) -> tuple[list[int], int]:
        """How many columns each field takes, and a bound on the size of the sheet's XML."""
        widths, characters = [1] * len(headings), 0
        header: list[Cell | str | None] = list(headings)
        for number, cells in enumerate(itertools.chain([header], self._cells()), 1):
            for index, cell in enumerate(cells):
                characters += 15 + (len(cell) if isinstance(cell, str) else 0)
                if isinstance(cell, str) and (count := len(_pieces(cell))) > 1:
                    widths[index] = max(widths[index], count)
                    self._notes.at(number, _CONTINUED)
        return widths, 7 * characters

    def _sheet(self, headings: list[str], widths: list[int]) -> Iterator[str]:
        letters = [get_column_letter(number + 1) for number in range(max(sum(widths), 1))]
        starts = list(itertools.accumulate(widths, initial=0))
        yield (
            f'{_DECLARATION}<worksheet {_MAIN}><dimension ref="A1:{letters[-1]}'
            f'{self._table.count + 1}"/><sheetViews><sheetView workbookViewId="0">'
            '<pane ySplit="1" topLeftCell="A2" activePane="bottomLeft" state="frozen"/>'
            '</sheetView></sheetViews><sheetFormatPr defaultColWidth="20" defaultRowHeight="15"/>'
            '<sheetData><row r="1">'
        )
        for letter, heading in zip(letters, _continued(headings, widths), strict=False):
            yield _text_xml(f"{letter}1", heading)
        yield "</row>"
        for number, cells in enumerate(self._cells(), 2):
            parts = [f'<row r="{number}">']
            for start, cell in zip(starts, cells, strict=False):
                if isinstance(cell, str):
                    for index, piece in enumerate(_pieces(cell), start):
                        parts.append(_text_xml(f"{letters[index]}{number}", piece))
                elif cell is not None:
                    style = self._styles.setdefault(cell.style, len(self._styles))
                    parts.append(
                        f'<c r="{letters[start]}{number}" s="{style}" t="{cell.kind}">'
                        f"<v>{escape(cell.text)}</v></c>"
                    )
            yield "".join(parts) + "</row>"
        yield "</sheetData></worksheet>"


def _cell(value: object) -> Cell | str | None:
    if value is None or isinstance(value, str):
        return value
    return cell_of(value) or cell_text(value)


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


def _text_xml(place: str, text: str) -> str:
    return f'<c r="{place}" t="inlineStr"><is><t xml:space="preserve">{escape(text)}</t></is></c>'


def _member(name: str) -> zipfile.ZipInfo:
    """The same bytes at any time and on any system."""
    member = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
    member.compress_type, member.create_system = zipfile.ZIP_DEFLATED, 0
    return member


def _relationships(**targets: str) -> str:
    links = "".join(
        f'<Relationship Id="rId{number}" Type="{_LINKS}/{kind}" Target="{target}"/>'
        for number, (kind, target) in enumerate(targets.items(), 1)
    )
    return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{links}</Relationships>'


def _fixed_parts(layout: Layout) -> dict[str, str]:
    kinds = {"workbook.xml": "sheet.main", _SHEET: "worksheet", "styles.xml": "styles"}
    prefix = "application/vnd.openxmlformats"
    overrides = "".join(
        f'<Override PartName="/xl/{part}" '
        f'ContentType="{prefix}-officedocument.spreadsheetml.{kind}+xml"/>'
        for part, kind in kinds.items()
    )
    title = layout.sheet if layout.sheet and layout.sheet.isprintable() else "Results"
    return {
        "[Content_Types].xml": (
            f'<Types xmlns="{_SCHEMAS}/package/2006/content-types">'
            f'<Default Extension="rels" ContentType="{prefix}-package.relationships+xml"/>'
            f'<Default Extension="xml" ContentType="application/xml"/>{overrides}</Types>'
        ),
        "_rels/.rels": _relationships(officeDocument="xl/workbook.xml"),
        "xl/workbook.xml": (
            f'<workbook {_MAIN} xmlns:r="{_LINKS}">'
            f'<workbookPr date1904="{int(layout.dates_from_1904)}"/>'
            "<bookViews><workbookView/></bookViews>"
            f'<sheets><sheet name={quoteattr(title)} sheetId="1" r:id="rId1"/></sheets></workbook>'
        ),
        "xl/_rels/workbook.xml.rels": _relationships(worksheet=_SHEET, styles="styles.xml"),
    }


def _styles(styles: list[Style]) -> str:
    """A workbook's own number formats are numbered from 164."""
    own = [style for style in styles if isinstance(style, str)]
    numbers: dict[Style, int] = {code: number for number, code in enumerate(own, 164)}
    codes = "".join(f'<numFmt numFmtId="{numbers[c]}" formatCode={quoteattr(c)}/>' for c in own)
    plain = 'fontId="0" fillId="0" borderId="0"'
    formats = "".join(
        f'<xf numFmtId="{numbers.get(style, style)}" {plain} xfId="0" applyNumberFormat="1"/>'
        for style in styles
    )
    return (
        f"<styleSheet {_MAIN}>"
        + (f'<numFmts count="{len(own)}">{codes}</numFmts>' if own else "")
        + '<fonts count="1"><font><sz val="11"/><name val="Calibri"/></font></fonts>'
        '<fills count="2"><fill><patternFill patternType="none"/></fill>'
        '<fill><patternFill patternType="gray125"/></fill></fills>'
        '<borders count="1"><border><left/><right/><top/><bottom/><diagonal/></border></borders>'
        f'<cellStyleXfs count="1"><xf numFmtId="0" {plain}/></cellStyleXfs>'
        f'<cellXfs count="{len(styles)}">{formats}</cellXfs>'
        '<cellStyles count="1"><cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles>'
        "</styleSheet>"
    )
