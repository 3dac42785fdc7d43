"""JSON Lines and plain text. A JSON row is written back as it was read, plus the added fields."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rowmill.formats import limits
from rowmill.formats.decoding import DecodedText
from rowmill.formats.notes import BLANK, Notes
from rowmill.formats.row import Row, too_long, unreadable
from rowmill.formats.values import Number, added_json, json_text, read_float, read_int

# Files joined end to end have a byte-order mark at each seam.
PADDING = " \t\r\n\ufeff\x1a\x1e"
_KINDS = {list: "a list", str: "a string", bool: "a boolean", type(None): "null"}


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The last of a repeated key keeps the name, as in every parser. The others are kept too."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        last = {key: index for index, (key, _) in enumerate(pairs)}
        number = 1
        for index, (key, value) in enumerate(pairs):
            if index != last[key]:
                while f"{key}_{number}" in fields:
                    number += 1
                fields[f"{key}_{number}"] = value
    return fields


decode_value = json.JSONDecoder(
    parse_float=read_float, parse_int=read_int, parse_constant=Number, object_pairs_hook=_object
).raw_decode


# This one lacks the two slowest hooks, so it suits only rows with no -0 and no repeated key.
_decode_quickly = json.JSONDecoder(parse_float=read_float, parse_constant=Number).raw_decode
_KEY_END = re.compile(r'"\s*:')


def parse_row(line: int, text: str) -> Row:
    """`text` has no padding."""
    if len(text) > limits.ROW_CHARACTERS:
        return too_long(line, text)
    if text.rfind("{") == 0 and "[" not in text and "-0" not in text:  # flat, as most rows are
        try:
            value, end = _decode_quickly(text)
        except ValueError:
            pass
        else:
            keys = len(value)
            if end == len(text) and (
                keys == text.count(":") or keys == len(_KEY_END.findall(text))
            ):
                return Row(line, value, None, text)
    try:
        value, end = decode_value(text)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return unreadable(
            line, text, f"It is not valid JSON: {cause} at character {error.pos + 1}."
        )
    except RecursionError:
        return unreadable(line, text, limits.TOO_DEEP)
    # A line copied out of an array ends in a comma.
    if end < len(text) and text[end:].strip() != ",":
        return unreadable(line, text, f"It is not valid JSON: more follows character {end}.")
    return as_row(line, value, text[:end])


def as_row(line: int, value: object, text: str) -> Row:
    if not isinstance(value, dict):
        kind = _KINDS.get(type(value), "a number")
        return unreadable(line, text, f"It is {kind}, not a JSON object.")
    if text.count("{") + text.count("[") > limits.NESTING and _too_deep(value):
        return unreadable(line, text, limits.TOO_DEEP)
    return Row(line, value, None, text)


def _too_deep(value: object, depth: int = 1) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return depth > limits.NESTING or any(_too_deep(item, depth + 1) for item in inner)


def read_lines(text: DecodedText, notes: Notes, field: str | None = None) -> Iterator[Row]:
    """A row a line: JSON or, given the name of its one `field`, plain text."""
    most, padding = limits.ROW_CHARACTERS, PADDING if field is None else "\r\n"
    for number, line in enumerate(text.lines(), 1):
        if len(line) > most and len(line.rstrip("\r\n")) > most:
            yield too_long(number, line)
        elif (bare := line.strip(padding)) and not bare.isspace():
            yield parse_row(number, bare) if field is None else Row(number, {field: bare})
        else:
            notes.at(number, BLANK)


def row_json(row: Row, added: Mapping[str, Any]) -> str:
    return joined_json(row, added_json(added)) if added else _own_json(row)


def joined_json(row: Row, added: str) -> str:
    """`added` is a JSON object with at least one field."""
    return f"{_own_json(row)[:-1].rstrip()}, {added[1:]}" if row.fields else added


def _own_json(row: Row) -> str:
    return row.stored if isinstance(row.stored, str) else json_text(row.fields)
