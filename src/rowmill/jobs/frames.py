"""A table in memory as a job's input, and the same kind of table with its answers."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import narwhals.stable.v2 as nw
import xxhash

from rowmill.errors import RefusedError
from rowmill.formats.limits import COLUMNS_A_FIELD
from rowmill.formats.notes import Notes
from rowmill.formats.protocol import OpenedFile, Source
from rowmill.formats.row import Row, spellings, unused_name
from rowmill.formats.shapes import MIXED, fitted, valid, widened
from rowmill.formats.table import KeyPath, branches
from rowmill.tasks.task import Fields

log = logging.getLogger(__name__)

_PAGE_ROWS = 4096
_PLAIN = frozenset({str, int, float, bool, type(None)})
_DTYPES = {str: nw.String, int: nw.Int64, float: nw.Float64, bool: nw.Boolean}
_NULLABLE = {(int,): "Int64", (int, float): "Int64", (bool,): "boolean", (float,): "float64"}


def source_of(data: Any) -> "ListSource":
    if isinstance(data, list | tuple):
        return ListSource(data)
    try:
        frame = nw.from_native(data, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise RefusedError(f"Give each column a name of its own. {error}") from error
    if isinstance(frame, nw.DataFrame):
        return FrameSource(frame)
    way_out = ".to_frame() on a Series, or .collect() on a lazy frame"
    raise RefusedError(
        f"apply takes a pandas, Polars or Arrow table or a list of dicts, not "
        f"{type(data).__name__}. Call {way_out}. For a file, use rowmill.run."
    )


class ListSource(Source):
    """Rows count from 0, as they do in Python."""

    name, format = "The list", "dicts"

    def __init__(self, data: Sequence[Any]) -> None:
        for number, row in enumerate(data):
            if not isinstance(row, Mapping):
                raise RefusedError(
                    f"Row {number} of the list is a {type(row).__name__}, not a dict. "
                    'For a list of texts, pass [{"text": text} for text in texts].'
                )
        self._data: Any = data
        self._keep(dict.fromkeys(key for row in data for key in row))

    def __len__(self) -> int:
        return len(self._data)

    def _keep(self, keys: Iterable[Any]) -> None:
        self.names = {key: str(key) for key in keys}
        self.opened = OpenedFile(self._rows)

    def narrow(self, needs: Sequence[str], others: Sequence[str]) -> None:
        """Only these fields are read from now on. If one is missing, the refusal lists them all."""
        names = self.names.values()
        if all(need in names or spellings(need, names) for need in needs):
            wanted = {name for each in (*needs, *others) for name in spellings(each, names)}
            self._keep([key for key, name in self.names.items() if name in wanted or name in needs])

    def identity(self) -> dict[str, Any]:
        digest, rows = xxhash.xxh3_128(), iter(self)
        while page := [row.fields for row in islice(rows, _PAGE_ROWS)]:
            digest.update(ascii(page).encode())
        return {"input": digest.hexdigest()}

    def _rows(self) -> Iterator[Row]:
        names = self.names.items()
        for number, row in enumerate(self._data):
            yield Row(number, {name: _plain(row[key]) for key, name in names if key in row})

    def with_answers(self, answers: list[Fields], added: Sequence[str]) -> Any:
        return [{**row, **fields} for row, fields in zip(self._data, answers, strict=False)]


class FrameSource(ListSource):
    name, format = "The table", "frame"

    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        self._data = self._frame = frame
        self._keep(frame.columns)

    def _rows(self) -> Iterator[Row]:
        keys, names = list(self.names), list(self.names.values())
        for start in range(0, len(self), _PAGE_ROWS):
            stop = min(len(self), start + _PAGE_ROWS)
            columns = [_values(self._frame.get_column(key)[start:stop]) for key in keys]
            for number, *values in zip(range(start, stop), *columns, strict=True):
                yield Row(number, dict(zip(names, values, strict=True)))

    def with_answers(self, answers: list[Fields], added: Sequence[str]) -> Any:
        """Objects become columns, as in any table that a job writes."""
        frame, notes = self._frame.head(len(answers)), Notes(self.name)
        columns: dict[str, tuple[Any, list[Any]]] = {}
        for field in added:
            values = [fields[field] for fields in answers]
            spread = list(islice(_spread((field,), values), COLUMNS_A_FIELD + 1))
            if len(spread) > COLUMNS_A_FIELD:
                notes.add(f"{field} has over {COLUMNS_A_FIELD:,} parts, so it is one column.")
                spread = [(field, values)]
            for name, cells in spread:
                columns[unused_name(name, columns)] = _typed(name, cells, notes)
        for note in notes.sentences():
            log.warning("%s", note)
        if not frame.implementation.is_pandas():
            backend = frame.implementation
            return frame.with_columns(
                nw.new_series(name, values, _dtype(shape), backend=backend)
                for name, (shape, values) in columns.items()
            ).to_native()
        # NumPy's integers and booleans have no null, so narwhals would turn None into False.
        result, pandas = frame.to_native().copy(), nw.get_native_namespace(frame)
        with warnings.catch_warnings(action="ignore", category=pandas.errors.PerformanceWarning):
            for name, (shape, values) in columns.items():
                gaps = isinstance(shape, tuple) and None in values
                dtype = _NULLABLE.get(shape) if gaps else None
                result[name] = pandas.Series(values, index=result.index, dtype=dtype)
        return result


def _values(column: nw.Series[Any]) -> list[Any]:
    if column.dtype == nw.Float32:  # 0.1, and not 0.10000000149011612
        return [None if v is None else _shortest(v) for v in map(_plain, column.to_list())]
    values = column.to_list()
    return values if _PLAIN.issuperset(map(type, values)) else list(map(_plain, values))


def _shortest(number: float) -> float:
    import numpy

    return float(str(numpy.float32(number)))


def _plain(value: Any) -> Any:
    """NumPy prints only the ends of a long array, and pandas' nulls would read as words."""
    if type(value) in _PLAIN:
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return list(map(_plain, value)) if isinstance(value, list) else value


def _spread(path: KeyPath, values: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    """A column at a time, which is several times as fast as a row at a time."""
    nested = not _PLAIN.issuperset(map(type, values))
    parts = [branches(path, value) for value in values] if nested else []
    if keys := dict.fromkeys(chain.from_iterable(parts)):
        values = [None if part else value for value, part in zip(values, parts, strict=True)]
    if not keys or any(value is not None for value in values):
        yield ".".join(path), values
    for key in keys:
        yield from _spread((*path, str(key)), [part.get(key) for part in parts])


def _typed(name: str, values: list[Any], notes: Notes) -> tuple[Any, list[Any]]:
    kinds = tuple(set(map(type, values)) - {type(None)})
    if kinds in ((float,), (bool,), (), (str,)):
        return kinds, [v and valid(v, notes) for v in values] if str in kinds else values
    shape = None
    for value in values:
        shape = widened(shape, value)
    if shape == MIXED:
        notes.add(f'no one type holds all of "{name}", so that column is text.')
    return shape, [fitted(shape, value, notes) for value in values]


def _dtype(shape: Any) -> Any:
    if isinstance(shape, list):
        return nw.List(_dtype(shape[0]))
    if isinstance(shape, dict):
        return nw.Struct({key: _dtype(inner) for key, inner in shape.items()})
    return _DTYPES[shape[0] if shape else str]
