"""The one Parquet type that holds all the values of a column unchanged, or else text."""

import datetime
import functools
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import pyarrow as pa

from rowmill.formats.decoding import SURROGATE
from rowmill.formats.values import cell_text, fits_double

_DEEPEST = 12  # Readers refuse a deep schema, and a list takes three of its levels.
_SIMPLE: dict[object, Any] = {
    bool: pa.bool_(),
    bytes: pa.binary(),
    datetime.date: pa.date32(),
    datetime.datetime: pa.timestamp("us"),
    datetime.time: pa.time64("us"),
    datetime.timedelta: pa.duration("us"),
}


class Shape:
    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[object] = set()
        self._item: Shape | None = None
        self._fields: dict[str, Shape] = {}

    def see(self, value: Any) -> None:
        if value is not None and str not in self._kinds:
            self._kinds.add(self._kind(value))

    @functools.cached_property
    def type(self) -> Any:
        """Once every value has been seen."""
        exact = self._exact_type()
        return pa.string() if exact is None else exact

    def fit(self, value: Any, mend: Callable[[str], str]) -> Any:
        """`value` as pyarrow takes it for this type. `mend` makes text valid Unicode."""
        if value is None:
            return None
        if pa.types.is_string(self.type):
            return mend(cell_text(value))
        if self._item is not None:
            return [self._item.fit(item, mend) for item in value]
        if self._fields:
            return {key: self._fields[key].fit(item, mend) for key, item in value.items()}
        return float(value) if "fraction" in self._kinds else value

    def _exact_type(self) -> Any:
        kinds = self._kinds
        if kinds <= {"text"}:
            return pa.string()
        if kinds <= {"small integer", "large integer"}:
            return pa.int64()
        if kinds <= {"small integer", "fraction"}:
            return pa.float64()
        if kinds == {list} and self._item is not None:
            item = self._item._exact_type()
            return None if item is None else pa.list_(item)
        if kinds == {dict}:
            fields = {key: shape._exact_type() for key, shape in self._fields.items()}
            return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
        return _SIMPLE.get(next(iter(kinds))) if len(kinds) == 1 else None

    @property
    def is_exact(self) -> bool:
        """Whether every value keeps its type."""
        return self._exact_type() is not None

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
            self._item = self._item or Shape(self._depth + 1)
            for item in value:
                self._item.see(item)
            return list
        if self._depth < _DEEPEST and isinstance(value, dict) and value:
            if not self._fields and not any(SURROGATE.search(key) for key in value):
                self._fields = {key: Shape(self._depth + 1) for key in value}
            # A struct would give each row the keys of all the others.
            if value.keys() == self._fields.keys():
                for key, item in value.items():
                    self._fields[key].see(item)
                return dict
        return str
