"""Confines each object that lists its keys to those keys.

JSON Schema allows other keys unless told otherwise, and a model then invents some. Closing an
object only narrows the schema, so the output still fits the original.
"""

from collections import defaultdict

from rowmill.text.schema.document import (
    CHOICES,
    CONDITIONS,
    MEMBERS,
    MEMBERS_OF_LISTS,
    SchemaTree,
    Subschema,
    children,
    mapping,
    strings,
)


def close_objects(document: SchemaTree) -> None:
    """Changes the document in place."""
    shared = _shared(document)
    waiting = [document.root]
    for node in document.nodes:
        waiting += children(node, *MEMBERS, *MEMBERS_OF_LISTS)
    seen = set(shared)
    closing = []
    while waiting:
        if id(node := waiting.pop()) in seen:
            continue
        seen.add(id(node))
        sources = _sources(document, node)
        if len(sources) == 1 and not _keys([node]) and not shared & set(map(id, sources[0])):
            waiting += sources[0]  # each alternative is closed to its own keys
        elif _can_close(node, parts := document.parts([node])):
            closing.append((node, _keys(parts)))
    for node, keys in closing:
        node["properties"] = dict.fromkeys(keys, True) | mapping(node, "properties")
        node["additionalProperties"] = False


def _shared(document: SchemaTree) -> set[int]:
    """The subschemas that give only some of an object's keys, as those of an allOf do.

    Closing one would forbid the others' keys, so the node that joins them is closed in its place.
    """
    shared: list[Subschema] = []
    for node in document.nodes:
        if len(_sources(document, node)) + bool(_keys([node])) > 1:
            parts = document.parts([node])
            shared += parts[1:]
            described = defaultdict(list)
            for part in parts:
                for key, member in mapping(part, "properties").items():
                    if isinstance(member, dict) and _lists_keys(document, [member]):
                        described[key].append(member)
            for members in described.values():
                if len(members) > 1:
                    shared += document.below(members)
    for node in document.nodes:
        if len(lists := _item_schemas(document, node)) > 1:
            shared += document.below(lists)
    return set(map(id, shared))


def _item_schemas(document: SchemaTree, node: Subschema) -> list[Subschema]:
    """The subschemas with keys that all apply to each item of a list."""
    joined = [node, *document.target(node), *children(node, "allOf")]
    items = [part["items"] for part in joined if isinstance(part.get("items"), dict)]
    return [item for item in items if len(items) > 1 and _lists_keys(document, [item])]


def _sources(document: SchemaTree, node: Subschema) -> list[list[Subschema]]:
    """The groups of alternatives that give keys to the node's value. Every group applies."""
    groups = [[part] for part in document.target(node) + children(node, "allOf", *CONDITIONS)]
    groups += [children(node, keyword) for keyword in CHOICES if keyword in node]
    return [group for group in groups if _keys(document.parts(group))]


def _lists_keys(document: SchemaTree, nodes: list[Subschema]) -> bool:
    return bool(_keys(document.below(nodes)))


def _keys(parts: list[Subschema]) -> list[str]:
    keys = [key for part in parts for key in mapping(part, "properties")]
    for part in parts:
        keys += strings(part.get("required"))
        for keyword in ("dependentRequired", "dependencies"):
            keys += [key for needs in mapping(part, keyword).values() for key in strings(needs)]
    return list(dict.fromkeys(keys))


def _can_close(node: Subschema, parts: list[Subschema]) -> bool:
    count = len(_keys(parts))

    def asks_for_more(part: Subschema) -> bool:
        least = part.get("minProperties")
        return (
            part.get("additionalProperties", False) is not False
            or part.get("unevaluatedProperties", False) is not False
            or (part is not node and "patternProperties" in part)
            or (isinstance(least, int) and least > count)
            or bool(part.keys() & {"const", "enum"})
        )

    listed = any(mapping(part, "properties") for part in parts)
    return listed and "additionalProperties" not in node and not any(map(asks_for_more, parts))
