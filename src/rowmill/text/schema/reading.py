"""A schema as the user gives it, checked before any model loads."""

import json
from collections.abc import Mapping
from functools import lru_cache

from rowmill.errors import RefusedError
from rowmill.text.schema.document import REFERENCES, SchemaTree
from rowmill.text.schema.grammar import KEPT_SCHEMAS, grammar_for
from rowmill.text.schema.lookalikes import refuse_lookalike

MAX_SCHEMA_CHARACTERS = 200_000
MAX_SCHEMA_DEPTH = 64  # of objects and lists in the schema's own JSON

_DATA_KEYWORDS = frozenset({"const", "enum", "default", "examples"})
_NAME_KEYWORDS = frozenset({"properties", "patternProperties", "$defs", "definitions"})


def schema_text(schema: object) -> str:
    """Check a schema (a dict, a Pydantic model or JSON text), and give it as JSON text.

    Journals hold this text as part of a job's identity, so its spelling must never change.
    """
    if callable(export := getattr(schema, "model_json_schema", None)):
        schema = export()
    if isinstance(schema, Mapping):
        try:
            schema = json.dumps(dict(schema), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise RefusedError(f"The schema cannot be written as JSON: {error}.") from error
    if not isinstance(schema, str):
        raise RefusedError(
            f"A schema must be a dict, a Pydantic model or JSON text, not {type(schema).__name__}."
        )
    return _checked(schema)


@lru_cache(maxsize=KEPT_SCHEMAS)
def _checked(text: str) -> str:
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise RefusedError(
            f"The schema has {len(text):,} characters. The limit is {MAX_SCHEMA_CHARACTERS:,}."
        )
    try:
        schema = json.loads(text.removeprefix("\ufeff"))
    except RecursionError:
        raise RefusedError(f"The schema is nested more than {MAX_SCHEMA_DEPTH} deep.") from None
    except ValueError as error:
        raise RefusedError(f"The schema is not valid JSON: {error}.") from error
    if not isinstance(schema, dict):
        raise RefusedError('A schema must be a JSON object, such as {"type": "object"}.')
    _check_part(schema, 1, "schema")
    schema.pop("x-guidance", None)  # llguidance's own options could lift the bound on whitespace
    text = json.dumps(schema, separators=(",", ":"))
    refuse_lookalike(SchemaTree(schema))
    if not grammar_for(text).exact:
        from rowmill.text.schema.checking import checker_for

        checker_for(text)
    return text


def _check_part(part: object, depth: int, kind: str) -> None:
    """`kind` says what the keys of `part` are: a schema's keywords, field names, or data."""
    if not isinstance(part, dict | list):
        return
    if depth > MAX_SCHEMA_DEPTH:
        raise RefusedError(f"The schema is nested more than {MAX_SCHEMA_DEPTH} deep.")
    for key, value in part.items() if isinstance(part, dict) else enumerate(part):
        inner = "data" if kind == "data" else "schema"
        if kind == "schema":
            if key in REFERENCES and not str(value).startswith("#"):
                raise RefusedError(
                    f"The schema refers to {value!r:.200}, outside itself. Nothing is fetched: "
                    'copy that part into "$defs", and refer to "#/$defs/NAME".'
                )
            inner = "data" if key in _DATA_KEYWORDS else "names" if key in _NAME_KEYWORDS else inner
        _check_part(value, depth + 1, inner)
