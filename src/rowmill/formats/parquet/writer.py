"""Parquet. The columns of a Parquet input are copied as they are, with their types and metadata."""

from collections.abc import Iterator, Mapping
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.formats.decoding import SURROGATE
from rowmill.formats.notes import Notes
from rowmill.formats.parquet.reader import ParquetReader
from rowmill.formats.parquet.shapes import Shape
from rowmill.formats.protocol import Reader
from rowmill.formats.row import Row
from rowmill.formats.table import ESCAPED, Table
from rowmill.formats.values import utf8

_GROUP_BYTES = 4 << 20


class ParquetEncoder:
    def __init__(self, file: IO[bytes], table: Table, reader: Reader | None, notes: Notes) -> None:
        self._file, self._table, self._notes = file, table, notes
        self._original = reader if isinstance(reader, ParquetReader) else None

    def write(self, row: Row, added: Mapping[str, Any]) -> None:
        if row.line != self._table.count + 1:
            self._original = None  # These are not the input's own rows, in order.
        self._table.add(row, added)

    def finish(self) -> None:
        keys = [] if self._original else list(self._table.inputs())
        names = [*keys, *self._table.outputs()]
        shapes = [Shape() for _ in names]
        for values in self._values(keys):
            for shape, value in zip(shapes, values, strict=True):
                shape.see(value)
        schema = self._original.schema if self._original else pa.schema([])
        for name, shape in zip(names, shapes, strict=True):
            schema = schema.append(pa.field(self._mend(name), shape.type))
            if not shape.is_exact:
                self._notes.add(f'no one type holds all of "{name}", so that column is text.')
        copied = _Copier(self._original) if self._original else None
        with pq.ParquetWriter(self._file, schema) as writer:
            for group in self._groups(keys):
                columns = copied.take(len(group)) if copied else []
                for shape, cells in zip(shapes, zip(*group, strict=True), strict=True):
                    columns.append(pa.array([shape.fit(v, self._mend) for v in cells], shape.type))
                writer.write_table(pa.Table.from_arrays(columns, schema=schema))

    def _values(self, keys: list[str]) -> Iterator[list[Any]]:
        for row, outputs in self._table.rows():
            yield [row.fields.get(key) for key in keys] + outputs

    def _groups(self, keys: list[str]) -> Iterator[list[list[Any]]]:
        group, start = [], 0
        for values in self._values(keys):
            group.append(values)
            if self._table.position - start > _GROUP_BYTES:
                yield group
                group, start = [], self._table.position
        if group:
            yield group

    def _mend(self, text: str) -> str:
        if text.isascii() or not SURROGATE.search(text):
            return text
        self._notes.add(ESCAPED)
        return utf8(text).decode("utf-8")


class _Copier:
    def __init__(self, reader: ParquetReader) -> None:
        self._batches = reader.batches()
        self._left: list[Any] = []

    def take(self, count: int) -> list[Any]:
        """The columns of the next `count` rows."""
        batches, held = self._left, sum(map(len, self._left))
        while held < count:
            batches.append(next(self._batches))
            held += len(batches[-1])
        table = pa.Table.from_batches(batches)
        self._left = table.slice(count).to_batches()
        return list(table.slice(0, count).columns)
