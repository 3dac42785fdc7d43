"""Values as JSON and as the text of a cell, with nothing rounded or respelled."""

import base64
import datetime
import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Self

_plain = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode


class Number(float):
    """A number that Python would spell otherwise or round, such as 1.50, 1E400 or -0."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Float32s:
    """A vector of finite floats. As text it is a JSON array, with the digits that give it back."""

    data: bytes  # little-endian

    @property
    def size(self) -> int:
        return len(self.data) // 4

    def __str__(self) -> str:
        return f"[{'%.9g,' * (self.size - 1)}%.9g]" % struct.unpack(f"<{self.size}f", self.data)


def read_float(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else Number(text)


def read_int(text: str) -> int | float:
    # Python refuses to convert an integer of some thousands of digits.
    return Number(text) if len(text) > 600 or text == "-0" else int(text)


def fits_double(number: int | float | Decimal) -> bool:
    """Whether it reads the same, as a quantity, after a trip through 64-bit floating point."""
    if type(number) is float:
        return True
    if isinstance(number, int):
        return abs(number) <= 2**53
    try:
        exact = Decimal(str(number))
    except InvalidOperation:
        return False
    return exact.is_nan() or exact == Decimal(repr(float(number)))


def json_text(value: object) -> str:
    """Always valid JSON: what JSON has no type for becomes a string."""
    if isinstance(value, str) or value is None:
        return _plain(value)
    if isinstance(value, Mapping):
        pairs = (f"{_plain(cell_text(key))}: {json_text(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(json_text, value)) + "]"
    text = cell_text(value)
    if isinstance(value, int | Float32s) or (
        isinstance(value, float | Decimal) and text[-1].isdigit()
    ):
        return text
    return _plain(text)


def added_json(added: Mapping[str, object]) -> str:
    """As json_text, and faster, for what a job adds: that holds no Number."""
    try:
        return _plain(added)
    except (TypeError, ValueError):
        return json_text(added)


def cell_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if type(value) is float and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode("ascii")
    if isinstance(value, Mapping | list | tuple):
        return json_text(value)
    return str(value)


def utf8(text: str) -> bytes:
    """A lone surrogate becomes \\udXXX: JSON's own escape, and readable anywhere else."""
    return text.encode("utf-8", "backslashreplace")
