"""The mock's answer under a schema: a placeholder with its keys and types."""

from collections.abc import Mapping
from typing import Any

_DEPTH = 8  # a recursive schema ends in null here
_MOST_ITEMS = 4


def example(schema: Any, root: Any = None, depth: int = _DEPTH) -> Any:
    """Follows types, choices, references and lower bounds. Patterns and formats are ignored."""
    if not isinstance(schema, Mapping) or not depth:
        return None
    root = root or schema
    if "const" in schema:
        return schema["const"]
    if schema.get("enum"):
        return schema["enum"][0]
    if "$ref" in schema:
        target = root
        for name in schema["$ref"].split("/")[1:]:
            target = target.get(name) if isinstance(target, Mapping) else None
        return example(target, root, depth - 1)
    for keyword in ("anyOf", "oneOf", "allOf"):
        if schema.get(keyword):
            return example(schema[keyword][0], root, depth - 1)
    kind = schema.get("type", "object")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            parts = schema.get("properties", {})
            return {name: example(part, root, depth - 1) for name, part in parts.items()}
        case "array":
            count = min(schema.get("minItems", 0), _MOST_ITEMS)
            return [example(schema.get("items"), root, depth - 1) for _ in range(count)]
        case "string":
            return "mock"[: schema.get("maxLength")].ljust(min(schema.get("minLength", 0), 1000))
        case "integer" | "number":
            return schema.get("minimum", min(0, schema.get("maximum", 0)))
        case "boolean":
            return False
    return None
