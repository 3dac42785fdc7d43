"""JSON that is given as a schema and is none.

JSON Schema ignores the keys that it does not know, so a list of fields would allow any output.
"""

import json
import re

from rowmill.errors import RefusedError
from rowmill.text.schema.document import HOLDERS, REFERENCES, SchemaTree, Subschema, mapping

_RULES = frozenset(
    {*HOLDERS, *REFERENCES, "type", "enum", "const", "required", "dependentRequired", "pattern"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "format"}
    | {"minLength", "maxLength", "minItems", "maxItems", "minContains", "maxContains"}
    | {"minProperties", "maxProperties", "uniqueItems"}
)
_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "id"}
    | {"contentEncoding", "contentMediaType", "contentSchema", "example", "nullable"}
)
_TYPE_NAME = re.compile(
    r"(str|string|text|int|integer|float|number|bool|boolean|list|array|dict|object)(\[.*\])?"
)


def refuse_lookalike(document: SchemaTree) -> None:
    root = document.root
    for wrapper in ("json_schema", "schema", "parameters", "input_schema"):
        inner = mapping(root, wrapper).keys()
        if inner & {"properties", "schema"} and not root.keys() & _RULES - {"type"}:
            raise RefusedError(
                f'The schema is wrapped in a request. Give only the part under "{wrapper}".'
            )
    for node in document.nodes:
        if (key := _field_name(node, node is root)) is not None:
            raise RefusedError(
                f"The schema is not a JSON Schema: {json.dumps(key, ensure_ascii=False):.80} "
                "stands in it like the name of a field. To list names and types, use an extract "
                "question's `fields` in a --task file. Or write it as "
                '{"type": "object", "properties": {"NAME": {"type": "string"}}}.'
            )


def _field_name(node: Subschema, is_root: bool) -> str | None:
    """A key that was meant as the name of a field."""
    for name, value in mapping(node, "properties").items():
        if not isinstance(value, dict | bool) and _is_type(value):
            return name
    keys = [key for key in node if not key.startswith(("$", "x-"))]
    unknown = [key for key in keys if key not in _RULES and key not in _ANNOTATIONS]
    # A field may share its name with a keyword, as in {"items": "list", "format": "string"}.
    rules = {
        key
        for key in node.keys() & _RULES
        if key == "type" or not isinstance(node[key], str) or not _is_type(node[key])
    }
    if is_root and not rules:
        if unknown:
            return unknown[0]
        return keys[0] if keys and all(_is_type(node[key]) for key in keys) else None
    if not rules or (is_root and rules == {"type"}):
        return next((key for key in unknown if _is_type(node[key])), None)
    return None


def _is_type(value: object) -> bool:
    if isinstance(value, list):
        return len(value) == 1 and _is_type(value[0])
    if isinstance(value, dict):
        return _is_type(value.get("type"))
    return isinstance(value, str) and _TYPE_NAME.fullmatch(value) is not None
