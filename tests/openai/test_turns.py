"""Thoughts, and the log-probabilities of a chat."""

import json

import pytest
from support.chatting import calls_of

from rowmill.text.thoughts import split_thoughts

FORM = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "boolean"}}}
THOUGHT = {
    "qwen": "<think>\nOne.\n\nTwo.\n</think>\n\n",
    "always thinking": "One.\n\nTwo.\n</think>\n\n",
    "ministral": "[THINK]One.\n\nTwo.[/THINK]",
}


@pytest.mark.parametrize("family", THOUGHT)
def test_thoughts_come_apart_from_the_content(speaker, family):
    model, says = speaker(family), THOUGHT[family] + "Yes.\n"
    message = model.chat(says).message
    assert (message.reasoning_content, message.content) == ("One.\n\nTwo.", "Yes.\n")
    spent = model.reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert spent == len(model.tokenizer.encode(THOUGHT[family].rstrip()))
    ids = model.tokenizer.encode(says)
    split = split_thoughts(model.tokenizer, model.prompt_ids, model.tokenizer.decode(ids), ids)
    assert split == ("One.\n\nTwo.", "Yes.\n")


@pytest.mark.parametrize("family", THOUGHT)
def test_a_schema_and_a_required_call_apply_after_the_thoughts(speaker, family):
    message = speaker(family).chat(THOUGHT[family] + "Yes.", response_format=FORM).message
    assert message.reasoning_content == "One.\n\nTwo."
    assert message.content in ("true", "false")
    tools = [{"type": "function", "function": {"name": "ping"}}]
    choice = speaker(family).chat(THOUGHT[family] + "Yes.", tools=tools, tool_choice="required")
    assert (choice.message.reasoning_content, calls_of(choice)) == (
        "One.\n\nTwo.",
        [("ping", "{}")],
    )


def test_a_model_that_could_think_and_does_not_is_still_confined(speaker):
    choice = speaker("qwen").chat("Yes.", response_format=FORM)
    assert isinstance(json.loads(choice.message.content), bool)
    assert "completion_tokens_details" not in speaker("qwen").reply["usage"]


def test_thoughts_that_are_cut_off_leave_no_content(speaker):
    choice = speaker("qwen").chat(THOUGHT["qwen"], max_tokens=4)
    assert (choice.message.content, choice.finish_reason) == ("", "length")
    assert "One.".startswith(choice.message.reasoning_content)


@pytest.mark.parametrize(
    ("body", "off"),
    [
        ({"reasoning_effort": "none"}, True),
        ({"reasoning_effort": "high"}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}}, True),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, False),
    ],
)
def test_a_request_sets_the_templates_switch(speaker, body, off):
    content = speaker("qwen").chat("<think>a</think>b", **body).message.content
    assert speaker("qwen").prompt.endswith("</think>\n\n") == off
    assert content == ("<think>a</think>b" if off else "b")


@pytest.mark.parametrize(
    ("family", "says", "stop"),
    [
        ("plain", "a \U0001f9ed [d", []),
        ("plain", "a \U0001f9ed [d", ["[done]"]),
        ("plain", "a \U0001f9ed [d[done] more", ["[done]"]),
        ("qwen", "<think>b</think>\n\na \U0001f9ed [d", []),
    ],
)
def test_logprobs_list_the_tokens_of_the_content_and_no_other(speaker, family, says, stop):
    choice = speaker(family).chat(says, logprobs=True, stop=stop)
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode() == choice.message.content == "a \U0001f9ed [d"
