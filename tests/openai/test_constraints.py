import re

import pytest
from support.chatting import CHAT, RESPONSE, TEXT

from rowmill.errors import RefusedError
from rowmill.openai import ApiError
from rowmill.text.schema import rules, schema_text

CHOICES = ["no", 'not/\n"yet"\x7f\U0001f9ed', "<|im_end|>"]
UNIQUE = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize("nested", [False, True])
def test_the_output_is_a_choice_or_matches_a_pattern_or_a_schema(speaker, nested):
    def content(kind, value, says):
        body = {"structured_outputs": {kind: value}} if nested else {f"guided_{kind}": value}
        return speaker("plain").chat(says, **body).message.content

    assert [content("choice", CHOICES, says) for says in CHOICES[:2]] == CHOICES[:2]
    assert content("choice", CHOICES, "Maybe") in CHOICES
    assert content("regex", r"^\d{2}/[a-c]$", "12/b") == "12/b"
    assert re.fullmatch("[0-9]{2}/[a-c]", content("regex", "[0-9]{2}/[a-c]", "1x/d and on"))
    assert content("json", {"type": "boolean"}, "Maybe") in ("true", "false")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_regex": "(?=a)b"}, "guided_regex"),
        ({"guided_regex": "a" * 10_001}, "guided_regex"),
        ({"guided_regex": "\ud83e"}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_choice": ["a"] * 2001}, "guided_choice"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "guided_regex"),
        ({"guided_json": rules.one_of(["a"])}, "guided_json"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "structured_outputs.grammar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_by_name(speaker, body, param):
    with pytest.raises(ApiError, match=param) as refused:
        speaker("plain").chat(**body)
    assert refused.value.param == param


def test_no_schema_can_pass_for_a_grammar():
    with pytest.raises(RefusedError, match="must be a JSON object"):
        schema_text(rules.matching("a+"))


@pytest.mark.parametrize(
    ("url", "body"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "Hi"}], "guided_json": UNIQUE}),
        (TEXT, {"prompt": "Hi", "guided_json": UNIQUE}),
        (RESPONSE, {"input": "Hi", "text": {"format": {"type": "json_schema", "schema": UNIQUE}}}),
    ],
    ids=["chat", "completion", "response"],
)
def test_what_a_grammar_cannot_hold_is_checked_afterwards(speaker, url, body):
    for answer in (speaker("plain").whole, speaker("plain").streamed):
        assert answer(url, body, "[1, 2]")
        assert answer(
            url, body | {"max_output_tokens" if url == RESPONSE else "max_tokens": 5}, "[1, 1]"
        )
        with pytest.raises(ApiError, match="does not fit"):
            answer(url, body, "[1, 1]")
