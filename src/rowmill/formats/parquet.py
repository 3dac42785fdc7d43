"""Parquet, a few rows at a time, through pyarrow, which is an extra."""

import contextlib
import datetime
import functools
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.errors import RefusedError
from rowmill.formats import limits
from rowmill.formats.content import Content
from rowmill.formats.decoding import SURROGATE
from rowmill.formats.header import Columns
from rowmill.formats.notes import ESCAPED, Notes
from rowmill.formats.protocol import OpenedFile, ReadOptions
from rowmill.formats.row import Row
from rowmill.formats.table import SpooledTable
from rowmill.formats.values import cell_text, fits_double, utf8

_GROUP_BYTES = 4 << 20
_BATCH_ROWS = 512
_BATCH_BYTES = 4 << 20
_TOO_LONG = f"It is longer than the limit of {limits.ROW_CHARACTERS:,} characters a row."
_UNCONVERTED = (pa.ArrowException, ValueError, OverflowError, LookupError)
_DEEPEST = 12  # Readers refuse a deep schema, and a list takes three of its levels.
_SIMPLE: dict[object, Any] = {
    bool: pa.bool_(),
    bytes: pa.binary(),
    datetime.date: pa.date32(),
    datetime.datetime: pa.timestamp("us"),
    datetime.time: pa.time64("us"),
    datetime.timedelta: pa.duration("us"),
}


def open_parquet(content: Content, options: ReadOptions, notes: Notes) -> OpenedFile:
    with _opened(content) as file:
        schema = file.schema_arrow
    for field in schema:
        if _depth(field.type) >= limits.NESTING:
            raise RefusedError(f'{content.name}, column "{field.name}": {limits.TOO_DEEP}')
    keys = Columns(content.name, schema.names, options.needs, notes).keys

    def rows() -> Iterator[Row]:
        number = 0
        for batch in _batches(content):
            large = batch.nbytes > limits.ROW_CHARACTERS
            for values in zip(*map(_values, batch.columns), strict=True):
                number += 1
                size = sum(len(value) for value in values if isinstance(value, str)) if large else 0
                problem = _TOO_LONG if size > limits.ROW_CHARACTERS else None
                yield Row(number, dict(zip(keys, values, strict=True)), problem)

    return OpenedFile(rows, {key: key for key in keys})


@contextlib.contextmanager
def _opened(content: Content) -> Iterator[Any]:
    try:
        with content.open() as stream:
            yield pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise RefusedError(
            f"{content.name} cannot be read as Parquet, and may be damaged or "
            f"incomplete: {str(error).strip()}"
        ) from error


def _batches(content: Content) -> Iterator[Any]:
    with _opened(content) as file:
        # Given all the groups at once, pyarrow keeps what it has read of each.
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            size = min(_BATCH_ROWS, _BATCH_BYTES * group.num_rows // (group.total_byte_size + 1))
            yield from file.iter_batches(max(size, 1), [index], use_threads=False)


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
            value = _cast(cell, as_text)[0].as_py()
            if as_text and pa.types.is_timestamp(cell.type):  # pyarrow's text is not ISO 8601
                return re.sub(r"([+-]\d\d)(\d\d)$", r"\1:\2", value.replace(" ", "T"))
            return value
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


def write_parquet(
    file: IO[bytes], table: SpooledTable, original: Content | None, notes: Notes
) -> None:
    """The columns of `original`, a Parquet input, are copied with their types and metadata."""
    schema, keys = pa.schema([]), list(table.inputs())
    if original is not None and table.in_order:
        with _opened(original) as opened:
            schema, keys = opened.schema_arrow, []
        batches = _batches(original)
    copied, fields = pa.Table.from_batches([], schema), list(schema)
    names = [*keys, *table.outputs()]
    types = [_ColumnType() for _ in names]
    for group in _groups(table, keys):
        for values in group:
            for column, value in zip(types, values, strict=True):
                column.see(value)
    for name, column in zip(names, types, strict=True):
        fields.append(pa.field(_valid(name, notes), column.type))
        if column.exact_type() is None:
            notes.add(f'no one type holds all of "{name}", so that column is text.')
    schema = pa.schema(fields, schema.metadata)
    with pq.ParquetWriter(file, schema) as writer:
        for group in _groups(table, keys):
            while copied.num_columns and len(copied) < len(group):
                copied = pa.Table.from_batches([*copied.to_batches(), next(batches)])
            arrays, copied = copied.slice(0, len(group)).columns, copied.slice(len(group))
            for column, cells in zip(types, zip(*group, strict=True), strict=True):
                arrays.append(pa.array([column.fit(cell, notes) for cell in cells], column.type))
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))


def _groups(table: SpooledTable, keys: list[str]) -> Iterator[list[list[Any]]]:
    group, start = [], 0
    for row, outputs in table.rows():
        group.append([row.fields.get(key) for key in keys] + outputs)
        if table.spool.tell() - start > _GROUP_BYTES:
            yield group
            group, start = [], table.spool.tell()
    if group:
        yield group


def _valid(text: str, notes: Notes) -> str:
    if text.isascii() or not SURROGATE.search(text):
        return text
    notes.add(ESCAPED)
    return utf8(text).decode("utf-8")


class _ColumnType:
    """Finds the one Parquet type that holds all the values of a column, or else text."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[object] = set()
        self._item: _ColumnType | None = None
        self._fields: dict[str, _ColumnType] = {}

    def see(self, value: Any) -> None:
        if value is not None and str not in self._kinds:
            self._kinds.add(self._kind(value))

    @functools.cached_property
    def type(self) -> Any:
        """Once every value has been seen."""
        exact = self.exact_type()
        return pa.string() if exact is None else exact

    def fit(self, value: Any, notes: Notes) -> Any:
        """`value` as pyarrow takes it for this type."""
        if value is None:
            return None
        if pa.types.is_string(self.type):
            return _valid(cell_text(value), notes)
        if self._item is not None:
            return [self._item.fit(item, notes) for item in value]
        if self._fields:
            return {key: self._fields[key].fit(item, notes) for key, item in value.items()}
        return float(value) if "fraction" in self._kinds else value

    def exact_type(self) -> Any:
        """None if no type holds every value unchanged."""
        kinds = self._kinds
        if kinds <= {"text"}:
            return pa.string()
        if kinds <= {"small integer", "large integer"}:
            return pa.int64()
        if kinds <= {"small integer", "fraction"}:
            return pa.float64()
        if kinds == {list} and self._item is not None:
            item = self._item.exact_type()
            return None if item is None else pa.list_(item)
        if kinds == {dict}:
            fields = {key: shape.exact_type() for key, shape in self._fields.items()}
            return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
        return _SIMPLE.get(next(iter(kinds))) if len(kinds) == 1 else None

    def _kind(self, value: Any) -> object:
        """`str` for a value that has to become text."""
        if isinstance(value, str):
            return "text"
        if type(value) in _SIMPLE:
            return str if getattr(value, "tzinfo", None) else type(value)
        if isinstance(value, int):
            large = "large integer" if -(2**63) <= value < 2**63 else str
            return "small integer" if fits_double(value) else large
        if isinstance(value, float | Decimal):
            return "fraction" if fits_double(value) else str
        if self._depth < _DEEPEST and isinstance(value, list):
            self._item = self._item or _ColumnType(self._depth + 1)
            for item in value:
                self._item.see(item)
            return list
        if self._depth < _DEEPEST and isinstance(value, dict) and value:
            if not self._fields and not any(SURROGATE.search(key) for key in value):
                self._fields = {key: _ColumnType(self._depth + 1) for key in value}
            # A struct would give each row the keys of all the others.
            if value.keys() == self._fields.keys():
                for key, item in value.items():
                    self._fields[key].see(item)
                return dict
        return str
