"""An object put together again from the columns over which a table has spread it."""

import json
import math
from collections.abc import Mapping
from typing import Any

from rowmill.text.schema.document import SchemaTree, Subschema, mapping, strings

_MAX_DEPTH = 64  # a schema that refers to itself would follow every dot of a heading


def from_cells(schema: str, cells: Mapping[str, Any]) -> dict[str, Any] | None:
    """`cells` have names such as size.width. Gives None if all are empty.

    CSV holds every value as text, so only the schema can tell the number 7 from the string "7".
    """
    root = json.loads(schema)
    tree = SchemaTree(root if isinstance(root, dict) else {})
    return _object(tree, tree.parts([tree.root]), cells, _MAX_DEPTH)


def _object(
    tree: SchemaTree, nodes: list[Subschema], cells: Mapping[str, Any], depth: int
) -> dict[str, Any] | None:
    listed: dict[str, list[Subschema]] = {}
    for node in nodes:
        for name, child in mapping(node, "properties").items():
            listed.setdefault(name, []).extend(tree.parts([child] * isinstance(child, dict)))
    members: dict[str, dict[str, Any]] = {}  # each one's cells, where "" is its own
    for column, cell in cells.items():
        name, _, rest = column.partition(".")
        if column in listed or name not in listed or not depth:
            name, rest = column, ""
        members.setdefault(name, {})[rest] = cell
    required = {name for node in nodes for name in strings(node.get("required"))}
    found, filled = {}, False
    for name, inner in members.items():
        own, cell = listed.get(name, []), inner.pop("", None)
        kinds = _kinds(own)
        value = (inner and _object(tree, own, inner, depth - 1)) or _value(cell, kinds)
        filled |= value is not None
        if value is not None or name in required:
            found[name] = "" if value is None and kinds == {"string"} else value
    return found if filled else None


def _kinds(nodes: list[Subschema]) -> set[str]:
    """The types that the nodes name, with "string" and "null" if they list such a value."""
    kinds: set[str] = set()
    for node in nodes:
        kinds.update(strings([node.get("type")]), strings(node.get("type")))
        values = node.get("enum", [node["const"]] if "const" in node else [])
        kinds.update("string" for value in values if isinstance(value, str))
        kinds.update("null" for value in values if value is None)
    return kinds


def _value(cell: object, kinds: set[str]) -> Any:
    if isinstance(cell, float) and math.isnan(cell):
        return None
    if isinstance(cell, float) and cell.is_integer() and "integer" in kinds:
        return int(cell)  # pandas makes floats of a column of integers that has gaps
    if not isinstance(cell, str):
        return str(cell) if type(cell) is int and kinds - {"null"} == {"string"} else cell
    if not (text := cell.strip()) or "string" in kinds:
        return text or None
    try:
        return json.loads(text.lower() if text in ("TRUE", "FALSE", "True", "False") else text)
    except (ValueError, RecursionError):
        return text
