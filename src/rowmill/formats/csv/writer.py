"""Writes CSV or TSV in which no text of the model's can be taken for a formula."""

import codecs
import csv
import re
from typing import IO

from rowmill.formats.decoding import SURROGATE
from rowmill.formats.notes import ESCAPED
from rowmill.formats.table import SpooledTable
from rowmill.formats.values import cell_text

_FORMULA = re.compile(r"[\t\r]|[\s\x00]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_GUARDED = "the model's text begins like a formula, so it has a ' in front."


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
