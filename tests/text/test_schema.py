import decimal
import json
import pathlib
import random
import subprocess
import sys
from typing import Literal

import jsonschema
import pydantic
import pytest

from rowmill.errors import PromptError, RefusedError
from rowmill.text.schema import (
    Grammars,
    checking,
    cut_strings,
    fully_enforced,
    parse_output,
    schema_text,
)


class Item(pydantic.BaseModel):
    colour: str


class Order(pydantic.BaseModel):
    items: list[Item]
    note: str | None = None


def allows(tokenizer, schema, text):
    matcher = Grammars(tokenizer, 416, [0, 2]).matcher(schema_text(schema))
    for token in tokenizer.encode("\n" + text)[len(tokenizer.encode("\n")) :]:
        if not matcher.mask()[token // 32] >> token % 32 & 1:
            return False
        matcher.accept(token)
    return matcher.finished


def test_a_pydantic_model_is_enforced(tokenizer):
    assert allows(tokenizer, Order, '{"items": [{"colour":"é\\n"}], "note": null}')
    assert not allows(tokenizer, Order, '{"items": [{"colour": 3}]}')


def test_a_schema_cannot_lift_the_bound_on_whitespace(families):
    schema = {"type": "object", "x-guidance": {"whitespace_pattern": " *"}}
    assert allows(families["chatml"], schema, '{"a": 1}')
    assert not allows(families["chatml"], schema, '{"a":  1}')


def test_json_text_with_a_byte_order_mark_reads_like_a_dict():
    assert schema_text('\ufeff{"type": "null"}\r\n') == schema_text({"type": "null"})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{'type': 1}", "not valid JSON"),
        ("[]", "JSON object"),
        (7, "not int"),
        ({"type": "colour"}, "cannot be enforced"),
        ({"$ref": "#"}, "allows nothing"),
        ({"type": "string", "pattern": "(a"}, "not a regular expression"),
        ({"type": "string", "pattern": "(?=a)((a{999}){999}){999}"}, "counts in the schema"),
        ({"type": "array", "uniqueItems": "yes"}, "not valid at uniqueItems"),
        ({"not": {"$ref": "#/$defs/gone"}}, "does not hold"),
        ({"$dynamicRef": "other.json"}, "Nothing is fetched"),
        ({"patternProperties": {"a": {}}, "unevaluatedProperties": False}, "Use additionalProp"),
        ({"name": "order", "schema": {"properties": {}}}, 'the part under "schema"'),
        ({"properties": {f"f{n}": {} for n in range(2001)}}, "2,001 optional.*limit is 2,000"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be enforced"),
        ({"$ref": "other.json"}, "Nothing is fetched"),
        ('{"items":' * 100 + "{}" + "}" * 100, "nested"),
        ("[" * 100_000, "nested"),
        (json.dumps({"title": "a" * 300_000}), "limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, message):
    with pytest.raises(RefusedError, match=message):
        schema_text(schema)


@pytest.mark.parametrize(
    ("text", "reason", "message"),
    [
        ('{"a": "b', "length", "token limit"),
        ("12", "length", "token limit"),
        ("", "length", "token limit"),
        ('{"a', "stop", "stop string"),
        ("1e999", "stop", "too large"),
        ('{"a": NaN}', "stop", "NaN, which is not a JSON value"),
        ("[-Infinity]", "stop", "-Infinity, which is not a JSON value"),
    ],
)
def test_output_with_no_whole_value_says_why(text, reason, message):
    with pytest.raises(PromptError, match=message):
        parse_output(text, reason)


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.fixture
def writes(families):
    return lambda schema, value: allows(families["chatml"], schema, json.dumps(value))


def parsed(schema, value, **options):
    return parse_output(json.dumps(value), "stop", schema_text(schema), **options)


def test_the_text_that_journals_hold_is_the_schema_as_given():
    schema = {"type": "object", "properties": {"é": {"oneOf": [TEXT, WHOLE]}}, "x-guidance": {}}
    assert schema_text(schema) == (
        '{"type":"object","properties":{"\\u00e9":'
        '{"oneOf":[{"type":"string"},{"type":"integer"}]}}}'
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"name": "string", "people": "integer"},
        {"name": "Ada", "people": 3},
        {"name": TEXT},
        {"title": "string", "description": "string"},
        {"items": "list[str]", "total": "float"},
        {"type": "string", "tags": ["string"]},
        {"type": "object", "name": TEXT},
        record(name="string"),
        record(address={"street": "string"}),
    ],
    ids=str,
)
def test_names_and_types_are_refused_as_no_schema(schema):
    with pytest.raises(RefusedError, match=r"not a JSON Schema.*`fields` in a --task file"):
        schema_text(schema)


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"title": "Anything", "description": "Any value", "x-order": 1},
        {"type": "object"},
        {"type": "object", "name": "reply", "properties": {}},
        {"type": "object", "required": ["a"]},
        record(a={"type": "integer", "goType": "int"}) | {"additionalProperties": True},
        record(a=WHOLE) | {"additionalProperties": WHOLE},
        record(a=WHOLE) | {"patternProperties": {"^[ab]$": WHOLE}},
        record(a=WHOLE) | {"required": ["a", "b"]},
        record(a=WHOLE) | {"minProperties": 2},
    ],
    ids=str,
)
def test_a_schema_that_lists_no_keys_or_asks_for_more_allows_others(writes, schema):
    assert writes(schema, {"a": 1, "b": 2})


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


JOINED = {
    "$defs": {"base": record(a=WHOLE)},
    **record(
        one={"$ref": "#/$defs/base"}, two={"allOf": [{"$ref": "#/$defs/base"}, record(b=WHOLE)]}
    ),
}
A, AB = {"a": 1}, {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("schema", "listed", "more"),
    [
        (Item, {"colour": "red"}, {"colour": "red", "size": 1}),
        (Order, {"items": [{"colour": "red"}]}, {"items": [{"colour": "red", "size": 1}]}),
        (Home, {"pet": {"kind": "cat", "lives": 1}}, {"pet": {"kind": "dog", "lives": 1}}),
        (Dog, {"kind": "dog"}, {"kind": "dog", "friend": {"kind": "dog", "x": 1}}),
        (JOINED, {"one": A, "two": AB}, {"one": AB, "two": AB}),
        (JOINED, {"one": A, "two": AB}, {"one": A, "two": AB | {"c": 3}}),
        (record(a=WHOLE) | {"anyOf": [record(b=WHOLE), record(c=WHOLE)]}, AB, AB | {"d": 3}),
        (
            {"allOf": [record(x=record(a=WHOLE)), record(x=record(b=WHOLE))]},
            {"x": AB},
            {"x": AB, "y": 1},
        ),
    ],
)
def test_an_object_gets_only_its_listed_keys(writes, schema, listed, more):
    assert writes(schema, listed)
    assert not writes(schema, more)


def test_a_format_that_is_unknown_is_an_annotation(writes):
    class File(pydantic.BaseModel):
        id: pydantic.UUID4
        path: pathlib.Path

    assert writes(File, {"id": "x", "path": "a/b"})
    assert fully_enforced(schema_text(File))
    assert not writes({"type": "string", "format": "date"}, "x")


DECIMAL = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "message"),
    [
        (pydantic.TypeAdapter(set[int]).json_schema(), [1, 2], [1, 1], "uniqueItems at x"),
        ({"oneOf": [WHOLE, {"type": "number"}]}, 1.5, 1, "oneOf"),
        ({"oneOf": [record(a=WHOLE), record(a=WHOLE, b=WHOLE)]}, A, AB, "oneOf"),
        ({"type": "string", "not": {"const": "a"}}, "b", "a", "not"),
        ({"type": "array", "contains": TEXT}, [1, "a"], [1], "contains"),
        (DECIMAL, "-1.5", "-", "pattern"),
        ({"type": "string", "pattern": r"^(.)\1$"}, "aa", "ab", "pattern"),
        ({"type": "number", "multipleOf": 0.01, "not": {"const": 0}}, 0.07, 0, "not"),
        ({"type": "number", "multipleOf": 0.123456789123}, 0.246913578246, 1, "multipleOf"),
        ({"patternProperties": {"^a": WHOLE, "b$": TEXT}}, A, {"b": 1}, r"type at x\.b"),
        ({"properties": {"a": {}, "b": {}}, "dependencies": {"a": ["b"]}}, AB, A, "dependencies"),
        ({"properties": {k: {} for k in "abc"}, "minProperties": 2}, AB, A, "minProperties"),
        (record(a=WHOLE) | {"if": record(a={"const": 1}), "then": record(b=WHOLE)}, AB, A, "requ"),
    ],
)
def test_what_the_grammar_cannot_enforce_is_checked_afterwards(writes, schema, good, bad, message):
    schema = record(x=schema)
    assert writes(schema, {"x": good})
    assert parsed(schema, {"x": good}) == {"x": good}
    with pytest.raises(PromptError, match=f"breaks the schema's {message}"):
        parsed(schema, {"x": bad})


def test_a_pattern_is_enforced_apart_from_its_lookahead(writes):
    assert not writes(DECIMAL, "ten")
    assert writes(record(x=pydantic.TypeAdapter(decimal.Decimal).json_schema()), {"x": "1.5"})


def test_output_that_our_grammar_did_not_guide_is_checked_in_full():
    with pytest.raises(PromptError, match="type at colour"):
        parsed(Item, {"colour": 1}, confined=False)


SLOW = "^(a|aa)+$"
DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": SLOW}, "a" * 80 + "b"),
        ({"items": {"pattern": SLOW} | DRAFT_7}, ["a" * 80 + "b"]),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {"a" * 80 + "b": 1}),
        ({"not": {"$ref": "#/$defs/d0"}, "$defs": DOUBLING | {"d40": {}}}, 1),
    ],
)
def test_a_check_that_would_never_end_costs_only_its_row(monkeypatch, schema, value):
    monkeypatch.setattr(checking, "MAX_SECONDS", 0.02)
    with pytest.raises(PromptError, match="could not be checked"):
        parsed(schema, value, confined=False)


def test_jsonschema_is_not_imported_for_a_schema_that_the_grammar_enforces():
    program = f"""
import sys
from rowmill.text.schema import parse_output, schema_text
parse_output('{{"a": 1}}', "stop", schema_text({record(a=WHOLE)}))
sys.exit("jsonschema" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


@pytest.mark.parametrize(
    "schema",
    [
        record(n=DIGIT) | {"additionalProperties": False, "patternProperties": {"^n$": WHOLE}},
        record(n=DIGIT, m=DIGIT) | {"patternProperties": {"^(n|m)$": WHOLE}},
        record(m=DIGIT) | {"allOf": [record(n=DIGIT)], "patternProperties": {"^n$": WHOLE}},
        {"type": "object", "properties": {f"f{n}": DIGIT for n in range(501)}},
        {"anyOf": [record(**{f"f{n}": DIGIT}) for n in range(700)]},
    ],
    ids=["one key", "two keys", "a joined key", "optional fields", "alternatives"],
)
def test_any_allowed_token_leads_on_to_a_valid_value(families, schema):
    tokenizer, text, choose = families["chatml"], schema_text(schema), random.Random(0).choice
    grammars = Grammars(tokenizer, 416, [0, 2])
    for _ in range(6):
        matcher, tokens = grammars.matcher(text), []
        while not matcher.finished:
            mask = matcher.mask()
            tokens.append(choose([t for t in range(416) if mask[t // 32] >> t % 32 & 1]))
            matcher.accept(tokens[-1])
        value = parse_output(tokenizer.backend.decode(tokens), "stop", text)
        assert jsonschema.Draft202012Validator(schema).is_valid(value)


SHORT = {"type": "string", "maxLength": 3}


@pytest.mark.parametrize(
    ("schema", "value", "paths"),
    [
        (SHORT, "é😀b", ["$"]),
        (record(a=SHORT, b=SHORT), {"a": "abc", "b": "ab"}, ["a"]),
        (record(a={"items": record(b=SHORT)}), {"a": [{"b": ""}, {"b": "abc"}]}, ["a[1].b"]),
        ({"prefixItems": [TEXT], "items": SHORT}, ["abc", "abc"], ["[1]"]),
        (
            {"additionalProperties": {"$ref": "#/$defs/s"}, "$defs": {"s": SHORT}},
            {"k": "abc"},
            ["k"],
        ),
        ({"patternProperties": {"^k": SHORT}}, {"k": "abc"}, ["k"]),
        ({"anyOf": [SHORT, {"type": "null"}]}, "abc", ["$"]),
        ({"anyOf": [SHORT, TEXT]}, "abc", []),
        (
            {"oneOf": [record(k={"const": 1}, a=TEXT), record(k={"const": 2}, a=SHORT)]},
            {"k": 2, "a": "abc"},
            ["a"],
        ),
        (SHORT | {"minLength": 3}, "abc", []),
        (SHORT | {"enum": ["abc"]}, "abc", []),
        (SHORT | {"pattern": "^[a-z]{3}$"}, "abc", []),
        (SHORT | {"pattern": "^[a-z]*$"}, "abc", ["$"]),
    ],
)
def test_strings_that_ended_at_their_limit_are_named(schema, value, paths):
    assert cut_strings(value, schema_text(schema)) == paths
