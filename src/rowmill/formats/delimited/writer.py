"""UTF-8 with CRLF, as RFC 4180 has it."""

import codecs
import csv
import re
from collections.abc import Mapping
from typing import IO, Any

from rowmill.formats.notes import Notes
from rowmill.formats.protocol import Layout
from rowmill.formats.row import Row
from rowmill.formats.table import ESCAPED, Table
from rowmill.formats.values import cell_text, utf8

_FORMULA = re.compile(r"[\t\r]|[\s\x00]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_GUARDED = "the model's text begins like a formula, so it has a ' in front."


class DelimitedEncoder:
    def __init__(
        self, file: IO[bytes], table: Table, kind: str, layout: Layout, notes: Notes
    ) -> None:
        self._table, self._notes, self._file = table, notes, _Utf8(file, notes)
        # Where Excel saves with semicolons, it opens a file with commas as one column.
        self._delimiter = "\t" if kind == "tsv" else ";" if layout.delimiter == ";" else ","
        if layout.wants_mark:
            file.write(codecs.BOM_UTF8)

    def write(self, row: Row, added: Mapping[str, Any]) -> None:
        self._table.add(row, added)

    def finish(self) -> None:
        writer = csv.writer(self._file, delimiter=self._delimiter)
        inputs = self._table.inputs()
        writer.writerow([*inputs.values(), *self._table.outputs()])
        for number, (row, outputs) in enumerate(self._table.rows(), 2):
            self._file.number = number
            cells = [cell_text(row.fields.get(key)) for key in inputs]
            writer.writerow(cells + [self._inert(number, value) for value in outputs])

    def _inert(self, number: int, value: object) -> str:
        text = cell_text(value)
        if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
            self._notes.at(number, _GUARDED)
            return "'" + text
        return text


class _Utf8:
    def __init__(self, file: IO[bytes], notes: Notes) -> None:
        self._file, self._notes, self.number = file, notes, 1

    def write(self, line: str) -> None:
        try:
            self._file.write(line.encode("utf-8"))
        except UnicodeEncodeError:
            self._notes.at(self.number, ESCAPED)
            self._file.write(utf8(line))
