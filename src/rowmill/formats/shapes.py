"""The one type that holds all of a column's values, for Parquet and for DataFrames."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from rowmill.formats.decoding import SURROGATE
from rowmill.formats.notes import ESCAPED, Notes
from rowmill.formats.values import Float32s, Number, cell_text, fits_double, utf8

_DEEPEST = 12  # Readers refuse a deep schema, and a list takes three of its levels.
MIXED = ()  # No one type holds the column, so it is text.
_KINDS = (str, int, float, bool, bytes, date, datetime, time, timedelta)


def valid(text: str, notes: Notes) -> str:
    """With its lone surrogates as escapes, since Arrow holds only valid UTF-8."""
    if text.isascii() or not SURROGATE.search(text):
        return text
    notes.add(ESCAPED)
    return utf8(text).decode("utf-8")


def widened(shape: Any, value: Any, depth: int = 0) -> Any:
    """A column's shape once it holds `value` too.

    A shape is None before any value, then a tuple of the types that hold every value unchanged,
    or a list of the items' shape, or a dict of each key's, or the size of a vector.
    """
    if value is None or shape == MIXED:
        return shape
    if isinstance(value, str | float) and shape == (type(value),):
        return shape
    if isinstance(value, Float32s):
        return value.size if shape in (None, value.size) else MIXED
    if isinstance(value, list) and depth < _DEEPEST and isinstance(shape, list | None):
        inner = shape[0] if shape else None
        for item in value:
            inner = widened(inner, item, depth + 1)
        return MIXED if inner == MIXED else [inner]
    if isinstance(value, dict) and value and depth < _DEEPEST:
        if shape is None and not any(map(SURROGATE.search, value)):
            shape = dict.fromkeys(value)
        # A struct would give each row the keys of all the others.
        if isinstance(shape, dict) and shape.keys() == value.keys():
            shape = {key: widened(inner, value[key], depth + 1) for key, inner in shape.items()}
            return MIXED if MIXED in shape.values() else shape
    kinds = _KINDS if shape is None else shape if isinstance(shape, tuple) else MIXED
    return tuple(kind for kind in kinds if _holds(kind, value))


def _holds(kind: type, value: Any) -> bool:
    if kind is float:
        return type(value) in (int, float, Number, Decimal) and fits_double(value)
    if kind is int:
        return type(value) is int and -(2**63) <= value < 2**63
    return type(value) is kind and not getattr(value, "tzinfo", None)


def fitted(shape: Any, value: Any, notes: Notes) -> Any:
    """`value` as pyarrow takes it for the shape's type."""
    if value is None:
        return None
    if isinstance(shape, list):
        return [fitted(shape[0], item, notes) for item in value]
    if isinstance(shape, dict):
        return {key: fitted(shape[key], item, notes) for key, item in value.items()}
    if shape in (MIXED, (str,)):
        return valid(cell_text(value), notes)
    return float(value) if shape == (float,) else value
