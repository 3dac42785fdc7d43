"""Checks a finished value against its schema. Nothing is fetched, and the time is bounded."""

import json
import math
import re
import time
from collections.abc import Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import lru_cache
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema
import regex
from jsonschema import ValidationError

from rowmill.errors import PromptError, RefusedError
from rowmill.text.schema.document import REFERENCES, SchemaTree, Subschema, mapping, spelled

MAX_SECONDS = 1.0  # of processor time, for one value
MAX_REPEATS = 100_000  # of a schema's patterns together: `regex` compiles x{n} as n copies

_DRAFTS = (jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator)
_COUNT = re.compile(r"(\)?)\{0*(\d{1,12})")
_VERBOSE = re.compile(r"\(\?\w*x")
_deadline: ContextVar[float] = ContextVar("deadline")

Errors = Iterator[ValidationError]


class Checker:
    def __init__(self, schema: str) -> None:
        document = SchemaTree(json.loads(schema))
        draft = _draft(document.root)
        _check_references(document)
        self._patterns = _compiled_patterns(document)
        self._follow = draft.VALIDATORS["$ref"]
        for node in document.nodes:
            node.pop("$schema", None)  # jsonschema would switch to a class without our keywords
        keywords = {
            "$ref": self._reference,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "multipleOf": _multiple_of,
            "dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"],
        }
        extended = jsonschema.validators.extend(draft, keywords)
        self._validator = extended(document.root, registry=referencing.Registry())

    def check(self, value: object) -> None:
        _deadline.set(time.thread_time() + MAX_SECONDS)
        try:
            error = jsonschema.exceptions.best_match(self._validator.iter_errors(value))
        except (TimeoutError, RecursionError, referencing.exceptions.Unresolvable) as failure:
            raise PromptError(
                f"The output could not be checked against the schema within {MAX_SECONDS:g} s. "
                "Simplify the schema's patterns and references."
            ) from failure
        if error is not None:
            where = f" at {spelled(error.absolute_path)}" if error.absolute_path else ""
            raise PromptError(
                f"The output breaks the schema's {error.validator or 'rule'}{where}: "
                f"{error.message:.300}. The model cannot be held to that rule while it writes, "
                "so state it in the prompt."
            )

    def _matches(self, pattern: str, text: str) -> bool:
        return self._patterns[pattern].search(text, timeout=_seconds_left()) is not None

    def _reference(self, validator: Any, reference: str, value: object, node: Subschema) -> Errors:
        _seconds_left()
        yield from self._follow(validator, reference, value, node)

    def _pattern(self, _: Any, pattern: str, value: object, node: Subschema) -> Errors:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError(f"{value!r:.100} does not match {pattern}")

    def _pattern_properties(
        self, validator: Any, patterns: dict[str, Any], value: object, node: Subschema
    ) -> Errors:
        for key, member in value.items() if isinstance(value, dict) else ():
            for pattern, subschema in patterns.items():
                if self._matches(pattern, key):
                    yield from validator.descend(member, subschema, path=key)

    def _additional_properties(
        self, validator: Any, subschema: object, value: object, node: Subschema
    ) -> Errors:
        listed, patterns = mapping(node, "properties"), mapping(node, "patternProperties")
        for key, member in value.items() if isinstance(value, dict) else ():
            if key in listed or any(self._matches(pattern, key) for pattern in patterns):
                continue
            if subschema is False:
                yield ValidationError(f"the key {key!r:.100} is not allowed")
            else:
                yield from validator.descend(member, subschema, path=key)


checker_for = lru_cache(maxsize=32)(Checker)


def _seconds_left() -> float:
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left


def _multiple_of(validator: Any, step: float, value: object, node: Subschema) -> Errors:
    """In decimal, as the grammar counts: in binary, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _draft(root: Subschema) -> Any:
    """The draft that the schema names, or else the newest in which it is valid."""
    named = jsonschema.validators.validator_for({"$schema": str(root.get("$schema"))}, default=None)
    errors = []
    for draft in (named,) if named else _DRAFTS:
        try:
            draft.check_schema(root, format_checker=None)
        except jsonschema.SchemaError as error:
            errors.append(error)
        else:
            return draft
    where = spelled(errors[0].absolute_path)
    raise RefusedError(f"The schema is not valid at {where}: {errors[0].message:.300}.")


def _check_references(document: SchemaTree) -> None:
    resource = referencing.jsonschema.DRAFT202012.create_resource(document.root)
    resolver = referencing.Registry().with_resource("", resource).resolver()
    for reference in {str(node[k]) for node in document.nodes for k in REFERENCES if k in node}:
        try:
            resolver.lookup(reference)
        except (referencing.exceptions.Unresolvable, ValueError, TypeError) as error:
            raise RefusedError(
                f"The schema refers to {reference!r:.200}, which it does not hold."
            ) from error


def _compiled_patterns(document: SchemaTree) -> dict[str, Any]:
    of_keys = {key for node in document.nodes for key in mapping(node, "patternProperties")}
    # jsonschema matches keys for unevaluatedProperties with `re`, which has no time limit.
    if of_keys and any("unevaluatedProperties" in node for node in document.nodes):
        raise RefusedError(
            "The schema has both unevaluatedProperties and patternProperties, which cannot be "
            "checked together. Use additionalProperties."
        )
    patterns = of_keys | {str(node["pattern"]) for node in document.nodes if "pattern" in node}
    if sum(map(_repeats, patterns)) > MAX_REPEATS:
        raise RefusedError(
            f"The counts in the schema's patterns, such as {{50}}, come to over {MAX_REPEATS:,} "
            "characters. Use minLength and maxLength."
        )
    return {pattern: _compiled(pattern) for pattern in patterns}


def _repeats(pattern: str) -> int:
    """An upper bound on the copies, which takes every repeated group to hold all the rest."""
    counts = [(group, max(1, int(count))) for group, count in _COUNT.findall(pattern)]
    verbose = _VERBOSE.search(pattern)  # a space may then part a group from its count
    factor = math.prod(count for group, count in counts if group or verbose)
    return factor * max(1, sum(count for group, count in counts if not group))


def _compiled(pattern: str) -> Any:
    # In JSON Schema, \d and \w are ASCII. That flag would also confine \p{L} to ASCII.
    flags = regex.UNICODE if r"\p" in pattern.lower() else regex.ASCII
    try:
        return regex.compile(pattern, flags)
    except (regex.error, ValueError, RecursionError) as error:
        raise RefusedError(
            f"The schema's pattern {pattern!r:.200} is not a regular expression: {error}."
        ) from error
