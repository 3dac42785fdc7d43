"""Finds the strings that maxLength ended. The grammar closes one there, even in mid-word."""

import json
import re
from functools import lru_cache
from typing import Any

from rowmill.text.schema.document import (
    CHOICES,
    SchemaTree,
    Subschema,
    ValuePath,
    children,
    mapping,
    spelled,
)

_TYPES: dict[type, set[str]] = {
    str: {"string"},
    dict: {"object"},
    list: {"array"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    type(None): {"null"},
}
_OPEN_ENDED = re.compile(r"[*+]|,\}|[^$]\Z")  # in a pattern that sets no length of its own


def cut_strings(value: object, schema: str) -> list[str]:
    """The paths, like `items[0].name`, of the strings that are as long as the schema allows.

    One that ended there by itself looks the same. Strings of a fixed length are left out.
    """
    if '"maxLength"' not in schema:
        return []
    document = _document(schema)
    return [spelled(place) for place in _Search(document).cuts(document.root, value, ()) or ()]


@lru_cache(maxsize=32)
def _document(schema: str) -> SchemaTree:
    return SchemaTree(json.loads(schema))


class _Search:
    def __init__(self, document: SchemaTree) -> None:
        self._document = document
        self._known: dict[tuple[int, ValuePath], list[ValuePath] | None] = {}

    def cuts(self, node: object, value: object, place: ValuePath) -> list[ValuePath] | None:
        """None if the value plainly does not fit the node, which is then another alternative."""
        if not isinstance(node, dict):
            return None if node is False else []
        key = (id(node), place)
        if key not in self._known:
            self._known[key] = None  # ends a circle of references
            self._known[key] = self._find(node, value, place) if _may_fit(node, value) else None
        return self._known[key]

    def _find(self, node: Subschema, value: object, place: ValuePath) -> list[ValuePath] | None:
        found = [self.cuts(sub, item, (*place, step)) for step, item, sub in _members(node, value)]
        for part in self._document.target(node) + children(node, "allOf"):
            found.append(self.cuts(part, value, place))
        for keyword in CHOICES:
            if keyword in node:
                branches = (self.cuts(branch, value, place) for branch in node[keyword])
                # The alternative that cuts least would have let the model go on.
                found.append(min((b for b in branches if b is not None), key=len, default=None))
        if isinstance(value, str) and len(value) == node.get("maxLength") and _is_free_text(node):
            found.append([place])
        if None in found:
            return None
        return list(dict.fromkeys(each for places in found for each in places or ()))


def _members(node: Subschema, value: object) -> list[tuple[str | int, object, Any]]:
    """Each member's key or index, its value, and its subschema."""
    if isinstance(value, dict):
        # Patterns are not run here: a key that they may cover is judged where there is one choice.
        others = [*mapping(node, "patternProperties").values()]
        if not others or node.get("additionalProperties", False) is not False:
            others.append(node.get("additionalProperties"))
        listed, rest = mapping(node, "properties"), others[0] if len(others) == 1 else None
        return [(key, item, listed.get(key, rest)) for key, item in value.items()]
    if isinstance(value, list):
        first, rest = node.get("prefixItems", []), node.get("items")
        if isinstance(rest, list):
            first, rest = rest, node.get("additionalItems")
        return [(i, item, first[i] if i < len(first) else rest) for i, item in enumerate(value)]
    return []


def _may_fit(node: Subschema, value: object) -> bool:
    if "type" in node:
        kinds = node["type"] if isinstance(node["type"], list) else [node["type"]]
        if _TYPES[type(value)].isdisjoint(kinds):
            return False
    if isinstance(value, dict) and not all(key in value for key in node.get("required", ())):
        return False
    if isinstance(value, str) and len(value) > node.get("maxLength", len(value)):
        return False
    return bool(node.get("const", value) == value and value in node.get("enum", [value]))


def _is_free_text(node: Subschema) -> bool:
    return (
        node["maxLength"] != node.get("minLength", 0)
        and not node.keys() & {"enum", "const"}
        and node.get("format") not in ("date", "uuid")
        and _OPEN_ENDED.search(node.get("pattern", ".*")) is not None
    )
