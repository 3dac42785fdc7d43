"""Constraints other than a JSON Schema, in llguidance's dialect of Lark.

`Sampling.schema` carries one as a JSON list: an expression, then the rules that it names. A user's
schema must be a JSON object (`schema_text`), so none can pass for one.
"""

import json
from collections.abc import Sequence

from rowmill.errors import RefusedError
from rowmill.text.schema.grammar import MAX_CHOICES, grammar_for, grammar_problem
from rowmill.text.schema.reading import MAX_SCHEMA_CHARACTERS, schema_text

MAX_REGEX_CHARACTERS = 10_000
TEXT = "/(?s:.+)/"  # it never matches a control token


def constraint(expression: str, *rules: str) -> str:
    return json.dumps([expression, *rules])


def source_of(schema: str) -> str:
    """What llguidance compiles for a Sampling's `schema`."""
    if schema.startswith("["):
        return "start: " + "\n".join(json.loads(schema))
    return grammar_for(schema_text(schema)).source


def parts_of(schema: str) -> list[str]:
    """A JSON Schema or a constraint, as an expression and its rules."""
    return list(json.loads(schema)) if schema.startswith("[") else [json_value(schema)]


def json_value(schema: str) -> str:
    """The expression for a value that fits a JSON Schema."""
    (grammar,) = json.loads(grammar_for(schema).source)["grammars"]
    return f"%json {json.dumps(grammar['json_schema'])}"


def preceded(opening: str, schema: str) -> str:
    expression, *rules = parts_of(schema)
    return constraint(f"{opening} ({expression})", *rules)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def token(token_id: int) -> str:
    return f"<[{token_id}]>"


def one_of(choices: Sequence[str]) -> str:
    """The output is exactly one of these texts."""
    if len(choices) > MAX_CHOICES or sum(map(len, choices)) > MAX_SCHEMA_CHARACTERS:
        raise RefusedError(
            f"The limit is {MAX_CHOICES:,} choices, of {MAX_SCHEMA_CHARACTERS:,} characters in all."
        )
    return _checked(constraint("CHOICE", "CHOICE: " + " | ".join(map(literal, choices))))


def matching(pattern: str) -> str:
    """The whole output matches a regular expression, in the syntax of Rust's regex crate."""
    import llguidance

    if len(pattern) > MAX_REGEX_CHARACTERS:
        raise RefusedError(
            f"It has {len(pattern):,} characters. The limit is {MAX_REGEX_CHARACTERS:,}."
        )
    _check_unicode(pattern)
    (grammar,) = json.loads(llguidance.LLMatcher.grammar_from_regex(pattern))["grammars"]
    return _checked(constraint(grammar["lark_grammar"].removeprefix("start: ")))


def _checked(schema: str) -> str:
    _check_unicode(source := source_of(schema))
    if problem := grammar_problem(source):
        raise RefusedError(f"It cannot be enforced: {problem}")
    return schema


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RefusedError("It holds half of a surrogate pair.") from None
