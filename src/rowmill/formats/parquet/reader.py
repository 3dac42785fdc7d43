"""Parquet, a few rows at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.errors import RefusedError
from rowmill.formats import limits
from rowmill.formats.content import Content
from rowmill.formats.header import Columns
from rowmill.formats.notes import Notes
from rowmill.formats.protocol import Layout, ReadOptions
from rowmill.formats.row import Row

_BATCH_ROWS = 512
_BATCH_BYTES = 4 << 20
_TOO_LONG = f"It is longer than the limit of {limits.ROW_CHARACTERS:,} characters a row."
_UNCONVERTED = (pa.ArrowException, ValueError, OverflowError, LookupError)


class ParquetReader:
    def __init__(self, content: Content, options: ReadOptions, notes: Notes) -> None:
        self._content = content
        with self._file() as file:
            self.schema = file.schema_arrow
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        widest = max((g.total_byte_size // max(g.num_rows, 1) for g in groups), default=0)
        self._batch_rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // (widest + 1)))
        for field in self.schema:
            if _depth(field.type) >= limits.NESTING:
                raise RefusedError(f'{content.name}, column "{field.name}": {limits.TOO_DEEP}')
        columns = Columns(content.name, self.schema.names, options.needs, notes)
        self._keys = columns.keys
        self.layout = Layout({key: key for key in columns.keys})

    def batches(self) -> Iterator[Any]:
        with self._file() as file:
            # A group at a time: given them all, pyarrow keeps what it has read of each.
            for group in range(file.num_row_groups):
                yield from file.iter_batches(self._batch_rows, [group], use_threads=False)

    def rows(self) -> Iterator[Row]:
        number = 0
        for batch in self.batches():
            large = batch.nbytes > limits.ROW_CHARACTERS
            for values in zip(*map(_values, batch.columns), strict=True):
                number += 1
                size = sum(len(value) for value in values if isinstance(value, str)) if large else 0
                problem = _TOO_LONG if size > limits.ROW_CHARACTERS else None
                yield Row(number, dict(zip(self._keys, values, strict=True)), problem)

    def close(self) -> None:
        pass

    @contextlib.contextmanager
    def _file(self) -> Iterator[Any]:
        try:
            with self._content.open() as stream:
                yield pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise RefusedError(
                f"{self._content.name} cannot be read as Parquet, and may be damaged or "
                f"incomplete: {str(error).strip()}"
            ) from error


def _depth(kind: Any) -> int:
    children = (kind.field(index).type for index in range(kind.num_fields))
    return max((1 + _depth(child) for child in children), default=0)


def _values(column: Any) -> list[Any]:
    """The same whether or not pandas, which pyarrow uses for nanoseconds, is installed."""
    with contextlib.suppress(*_UNCONVERTED):
        if pa.types.is_float32(column.type):
            # 0.1, and not 0.10000000149011612.
            column = column.cast(pa.string()).cast(pa.float64())
        return list(_cast(column, as_text=False).to_pylist())
    return [_value(column.slice(index, 1)) for index in range(len(column))]


def _value(cell: Any) -> Any:
    """Python has no nanoseconds and no year past 9999, and a string may not be UTF-8."""
    for as_text in (False, True):
        with contextlib.suppress(*_UNCONVERTED):
            return _cast(cell, as_text)[0].as_py()
    with contextlib.suppress(*_UNCONVERTED):
        return cell.cast(pa.large_binary())[0].as_py().decode("utf-8", "surrogateescape")
    return cell.to_string(skip_new_lines=True)


def _cast(column: Any, as_text: bool) -> Any:
    kind = _convertible(column.type, as_text)
    return column if kind == column.type else column.cast(kind)


def _convertible(kind: Any, as_text: bool) -> Any:
    types = pa.types
    if types.is_struct(kind):
        return pa.struct([field.with_type(_convertible(field.type, as_text)) for field in kind])
    if types.is_map(kind):
        return pa.map_(
            kind.key_field, kind.item_field.with_type(_convertible(kind.item_type, as_text))
        )
    if types.is_list(kind) or types.is_large_list(kind):
        inner = kind.value_field.with_type(_convertible(kind.value_type, as_text))
        return pa.list_(inner) if types.is_list(kind) else pa.large_list(inner)
    if as_text and types.is_temporal(kind):
        return pa.string()
    if getattr(kind, "unit", None) != "ns":
        return kind
    if types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if types.is_duration(kind) else pa.time64("us")
