"""Parquet, a few rows at a time, through pyarrow, which is an extra."""

import contextlib
import datetime
import math
import re
import struct
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.errors import RefusedError
from rowmill.formats import limits
from rowmill.formats.content import Content
from rowmill.formats.header import Columns
from rowmill.formats.notes import Notes
from rowmill.formats.protocol import OpenedFile, ReadOptions
from rowmill.formats.row import Row
from rowmill.formats.shapes import MIXED, fitted, valid, widened
from rowmill.formats.table import SpooledTable

_GROUP_BYTES = 4 << 20
# Each column of each group costs time, and memory until the file ends, so wide groups are larger.
_GROUP_BYTES_A_COLUMN = 2 << 10
_BATCH_ROWS = 512
_BATCH_BYTES = 4 << 20
_TOO_LONG = f"It is longer than the limit of {limits.ROW_CHARACTERS:,} characters a row."
_MOMENT = re.compile(r"(-?\d+-\d\d-\d\d) ([\d:.]+(?:Z|[+-]\d\d)?)(\d\d)?")
_UNCONVERTED = (pa.ArrowException, ValueError, OverflowError, LookupError)
_SIMPLE: dict[type, Any] = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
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
            return _as_iso(value) if as_text else value
    with contextlib.suppress(*_UNCONVERTED):
        return cell.cast(pa.large_binary())[0].as_py().decode("utf-8", "surrogateescape")
    return cell.to_string(skip_new_lines=True)


def _as_iso(value: Any) -> Any:
    """pyarrow's text of a moment has a space, and no colon in its offset."""
    if isinstance(value, dict):
        return {key: _as_iso(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_as_iso, value))
    found = _MOMENT.fullmatch(value) if isinstance(value, str) else None
    return f"{found[1]}T{':'.join(filter(None, found.groups()[1:]))}" if found else value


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


def write_parquet(file: IO[bytes], table: SpooledTable, original: Content | None) -> None:
    """The columns of `original`, a Parquet input, are copied with their types and metadata."""
    schema, keys, notes = pa.schema([]), list(table.inputs()), table.notes
    if original is not None and table.in_order:
        with _opened(original) as opened:
            schema, keys = opened.schema_arrow, []
        batches = _batches(original)
    copied, fields = pa.Table.from_batches([], schema), list(schema)
    names = [*keys, *table.outputs()]
    shapes: list[Any] = [None] * len(names)
    for group in _groups(table, keys):
        for values in group:
            shapes = list(map(widened, shapes, values))
    for name, shape in zip(names, shapes, strict=True):
        fields.append(pa.field(valid(name, notes), _type(shape)))
        if shape == MIXED:
            notes.add(f'no one type holds all of "{name}", so that column is text.')
    schema = pa.schema(fields, schema.metadata)
    with pq.ParquetWriter(file, schema) as writer:
        for group in _groups(table, keys):
            while copied.num_columns and len(copied) < len(group):
                copied = pa.Table.from_batches([*copied.to_batches(), next(batches)])
            arrays, copied = copied.slice(0, len(group)).columns, copied.slice(len(group))
            for shape, cells in zip(shapes, zip(*group, strict=True), strict=True):
                arrays.append(_array(shape, cells, notes))
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))


def _array(shape: Any, cells: tuple[Any, ...], notes: Notes) -> Any:
    if not isinstance(shape, int):
        return pa.array([fitted(shape, cell, notes) for cell in cells], _type(shape))
    # Most releases of pyarrow cannot read a file in which a list of fixed size is null.
    if None in cells:
        notes.add("where a row has no vector, each of its values is NaN.")
    missing = struct.pack("<f", math.nan) * shape
    data = b"".join(missing if cell is None else cell.data for cell in cells)
    values = pa.Array.from_buffers(pa.float32(), len(data) // 4, [None, pa.py_buffer(data)])
    return pa.FixedSizeListArray.from_arrays(values, shape)


def _groups(table: SpooledTable, keys: list[str]) -> Iterator[list[list[Any]]]:
    group, start = [], 0
    most = max(_GROUP_BYTES, _GROUP_BYTES_A_COLUMN * len(table.inputs()))
    for row, outputs in table.rows():
        group.append([row.fields.get(key) for key in keys] + outputs)
        if table.spool.tell() - start > most:
            yield group
            group, start = [], table.spool.tell()
    if group:
        yield group


def _type(shape: Any) -> Any:
    if isinstance(shape, int):
        return pa.list_(pa.float32(), shape)
    if isinstance(shape, list):
        return pa.list_(_type(shape[0]))
    if isinstance(shape, dict):
        return pa.struct({key: _type(inner) for key, inner in shape.items()})
    return _SIMPLE[shape[0] if shape else str]
