import json

import pydantic
import pytest

from rowmill.errors import PromptError, RefusedError
from rowmill.text.schema import Grammars, parse_output, schema_text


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
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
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
    ],
)
def test_output_with_no_whole_value_says_why(text, reason, message):
    with pytest.raises(PromptError, match=message):
        parse_output(text, reason)
