"""Finds the subschemas of a schema. A keyword with a value of the wrong type holds none."""

from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import unquote

from rowmill.errors import RefusedError

Subschema = dict[str, Any]
ValuePath = tuple[str | int, ...]  # the keys and indices that lead to a part of a value

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
CHOICES = ("anyOf", "oneOf")
CONDITIONS = ("if", "then", "else", "dependentSchemas", "dependencies")
# These describe the members of a value.
MEMBERS = ("properties", "patternProperties", "additionalProperties")
MEMBERS_OF_LISTS = ("items", "prefixItems", "additionalItems")
HOLDERS = (
    *("allOf", *CHOICES, *CONDITIONS, *MEMBERS, *MEMBERS_OF_LISTS, "not", "$defs", "definitions"),
    *("contains", "propertyNames", "unevaluatedProperties", "unevaluatedItems"),
)
_BY_NAME = frozenset(
    {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}
)
_MAX_VISITS = 500_000  # references let a short schema stand for a huge one


def children(node: Subschema, *keywords: str) -> list[Subschema]:
    found: list[object] = []
    for keyword in keywords:
        if keyword in node:
            value = node[keyword]
            if keyword in _BY_NAME:
                found += mapping(node, keyword).values()
            else:
                found += value if isinstance(value, list) else [value]
    return [child for child in found if isinstance(child, dict)]


def mapping(node: Subschema, keyword: str) -> dict[str, Any]:
    value = node.get(keyword)
    return value if isinstance(value, dict) else {}


def strings(value: object) -> list[str]:
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def spelled(place: Iterable[str | int]) -> str:
    """Like `items[0].name`. The value as a whole is `$`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)
    return "".join(steps).removeprefix(".") or "$"


class SchemaTree:
    def __init__(self, root: Subschema) -> None:
        self.root = root
        self._visits = 0
        written = self._reach([root], lambda node: children(node, *HOLDERS))
        self._anchors = {f"#{node['$anchor']}": node for node in written if "$anchor" in node}
        self.nodes = self.below([root])

    def target(self, node: Subschema) -> list[Subschema]:
        """What the node's $ref points to: one subschema, or none."""
        reference = node.get("$ref")
        if not isinstance(reference, str):
            return []
        if reference != "#" and not reference.startswith("#/"):
            return [self._anchors[reference]] if reference in self._anchors else []
        found: Any = self.root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                found = found[int(key) if isinstance(found, list) else key]
            except (LookupError, TypeError, ValueError):
                return []
        return [found] if isinstance(found, dict) else []

    def below(self, nodes: list[Subschema]) -> list[Subschema]:
        """The nodes, and all that they hold or refer to."""
        return self._reach(nodes, lambda node: children(node, *HOLDERS) + self.target(node))

    def parts(self, nodes: list[Subschema]) -> list[Subschema]:
        """The nodes, and the subschemas that describe the same value as they do."""
        return self._reach(
            nodes, lambda node: self.target(node) + children(node, "allOf", *CHOICES, *CONDITIONS)
        )

    def _reach(
        self, nodes: list[Subschema], following: Callable[[Subschema], list[Subschema]]
    ) -> list[Subschema]:
        found: dict[int, Subschema] = {}
        waiting = nodes[::-1]
        while waiting:
            self._visits += 1
            if id(node := waiting.pop()) not in found:
                found[id(node)] = node
                waiting += following(node)[::-1]
        if self._visits > _MAX_VISITS:
            raise RefusedError(
                "The schema's references combine in too many ways to follow. Simplify it."
            )
        return list(found.values())
