import json
import re

import pytest
from support.chatting import MARKUP, SPECIAL, TEMPLATES, calls_of

from rowmill.openai import ApiError


def tool(name, parameters=None, description="Does it."):
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def named(name):
    return {"type": "function", "function": {"name": name}}


def holding(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]}


NOTE = holding({"$ref": "#/$defs/x"}) | {"$defs": {"x": {"type": "string"}}}
FLAG = holding({"$ref": "#/$defs/x"}) | {"$defs": {"x": {"type": "boolean"}}}
TOOLS = [tool("note", NOTE), tool("note_flag", FLAG), tool("ping")]
A, B = '{"v": "a}\\"{\\\\ \U0001f9ed"}', '{"v": true}'
ONE, TWO = f'{{"name": "note", "arguments": {A}}}', f'{{"name": "note_flag", "arguments": {B}}}'
SPOKEN = {
    "qwen": f"<tool_call>\n{ONE}\n</tool_call>\n<tool_call>\n{TWO}\n</tool_call>",
    "mistral 7b": f"[TOOL_CALLS] [{ONE}, {TWO}]",
    "mistral nemo": f"[TOOL_CALLS][{ONE}, {TWO}]",
    "ministral": f"[TOOL_CALLS]note[ARGS]{A}[TOOL_CALLS]note_flag[ARGS]{B}",
    "granite 3": f"<|tool_call|>[{ONE}, {TWO}]",
}
LLAMA = ONE.replace("arguments", "parameters")
FORM = {"type": "json_schema", "json_schema": {"name": "x", "schema": FLAG}}


def history(arguments='{"v": "x"}', result="Done."):
    function = {"name": "note", "arguments": arguments}
    return [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "function": function}]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
    ]


@pytest.mark.parametrize("family", SPOKEN)
def test_each_familys_calls_are_read_after_any_content(speaker, family):
    choice = speaker(family).chat("Let me see." + SPOKEN[family], tools=TOOLS)
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    assert calls_of(choice) == [("note", A), ("note_flag", B)]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    single = speaker(family).chat(SPOKEN[family], tools=TOOLS, parallel_tool_calls=False)
    assert (single.message.content, calls_of(single)) == (None, [("note", A)])


@pytest.mark.parametrize(
    ("family", "says"),
    [("llama", LLAMA), ("llama", f"<|python_tag|>{LLAMA}"), ("plain", ONE), ("qwen xml", ONE)],
    ids=["llama", "llama with its tag", "no tools in the template", "an unknown format"],
)
def test_a_bare_object_is_one_call_and_other_text_is_content(speaker, family, says):
    choice = speaker(family).chat(says + says, tools=TOOLS)
    assert (choice.message.content, calls_of(choice)) == (None, [("note", A)])
    assert "Does it." in speaker(family).prompt
    text = speaker(family).chat(f" Say {ONE}", tools=TOOLS)
    assert (text.message.content, text.finish_reason) == (f" Say {ONE}", "stop")


@pytest.mark.parametrize("family", [name for name in TEMPLATES if name != "always thinking"])
def test_a_required_or_named_call_is_made_by_a_model_that_would_rather_not(speaker, family):
    tools = [tool("flag", FLAG), tool("ping")]
    choice = speaker(family).chat("No.", tools=tools, tool_choice=named("ping"))
    assert (calls_of(choice), choice.finish_reason) == ([("ping", "{}")], "tool_calls")
    body = {"tools": tools[:1], "tool_choice": "required", "parallel_tool_calls": False}
    (call,) = calls_of(speaker(family).chat("No.", **body))
    assert call[0] == "flag" and json.loads(call[1]) in ({"v": True}, {"v": False})


def test_arguments_are_confined_once_a_call_begins_and_come_in_pieces(speaker):
    model = speaker("qwen")
    choice = model.chat("<tool_call>\nnonsense", tools=[tool("flag", FLAG)])
    assert isinstance(json.loads(calls_of(choice)[0][1])["v"], bool)
    deltas = [chunk["choices"][0]["delta"] for chunk in model.chunks]
    first, *rest = [delta["tool_calls"][0] for delta in deltas if "tool_calls" in delta]
    assert first["function"] == {"name": "flag", "arguments": ""} and len(rest) > 3


def test_allowed_tools_narrows_the_calls_but_not_what_is_shown(speaker):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("ping")]}}
    choice = speaker("qwen").chat(SPOKEN["qwen"], tools=TOOLS, tool_choice=allowed)
    assert calls_of(choice) == [("ping", "{}")] and "note_flag" in speaker("qwen").prompt
    assert speaker("qwen").chat("No.", tools=TOOLS, tool_choice=allowed).message.content == "No."


def test_with_the_choice_none_no_tool_is_shown_or_called(speaker):
    assert not calls_of(speaker("qwen").chat(SPOKEN["qwen"], tools=TOOLS, tool_choice="none"))
    assert "Does it." not in speaker("qwen").prompt


def test_a_mark_in_ordinary_tokens_is_content(speaker):
    model = speaker("qwen")
    says = [
        token for part in ("<tool", "_call> opens it") for token in model.tokenizer.encode(part)
    ]
    assert model.chat(says, tools=TOOLS).message.content == "<tool_call> opens it"


@pytest.mark.parametrize(
    ("family", "call"),
    [("qwen", SPOKEN["qwen"]), ("llama", f"<|python_tag|>{LLAMA}")],
    ids=["q", "l"],
)
def test_beside_a_response_format_a_turn_is_a_call_or_fits_it(speaker, family, call):
    body = {"tools": TOOLS, "response_format": FORM}
    assert calls_of(speaker(family).chat(call, **body))[0] == ("note", A)
    assert speaker(family).chat(B, **body).message.content == B
    assert json.loads(speaker(family).chat("No.", **body).message.content).keys() == {"v"}


def test_a_call_that_is_cut_off_says_so(speaker):
    cut = speaker("plain").chat(ONE, tools=TOOLS, max_tokens=36)
    assert cut.finish_reason == "length" and A.startswith(calls_of(cut)[0][1])
    with pytest.raises(ApiError, match="stop string cut a tool call"):
        speaker("plain").chat(ONE, tools=TOOLS, stop="a}")


def test_arguments_are_checked_against_what_a_grammar_cannot_hold(speaker):
    tools = [tool("note", holding({"type": "array", "uniqueItems": True}))]
    says = '{"name": "note", "arguments": {"v": [1, 2]}}'
    assert calls_of(speaker("plain").chat(says, tools=tools)) == [("note", '{"v": [1, 2]}')]
    with pytest.raises(ApiError, match="does not fit tools"):
        speaker("plain").chat(says.replace("2", "1"), tools=tools)


@pytest.mark.parametrize("family", ["qwen", "llama", "mistral nemo", "granite 3", "plain"])
def test_the_model_reads_its_earlier_call_and_the_result(speaker, family):
    speaker(family).chat(messages=history(), tools=TOOLS)
    assert re.search(r'(?s)assistant.*note.*\{"v": "x"\}.*Done\.', speaker(family).prompt)


def test_mistral_gets_ids_of_nine_characters(speaker):
    speaker("mistral nemo").chat(messages=history())
    assert re.search(r"\] (\w{9})<.*tool \1\n", speaker("mistral nemo").prompt)


@pytest.mark.parametrize("family", ["qwen", "ministral", "granite 3", "qwen xml"])
def test_no_text_of_a_tool_a_call_or_a_result_becomes_a_control_token(speaker, family):
    model = speaker(family)
    marks = [mark for mark in MARKUP if mark in TEMPLATES[family]] + SPECIAL + ["<|im_end|>"]

    def controls(text):
        tools = [tool("note", holding({"type": "string", "description": text}), text)]
        messages = history(json.dumps({text: text}), text)
        messages[1]["reasoning_content"] = text
        model.chat(messages=messages, tools=tools, chat_template_kwargs={"greeting": [text]})
        return [token for token in model.prompt_ids if token in model.tokenizer.added]

    assert controls("plain") == controls(" ".join(marks))
    assert model.prompt.count("[TOOL_CALLS] [ARGS]") >= 4


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice", "note, note_flag, ping"),
        ({"tools": TOOLS, "response_format": FORM}, "tool_choice", "cannot be told"),
        ({"tools": TOOLS, "ignore_eos": True}, "ignore_eos", "with tools"),
        ({"tools": TOOLS[:1] * 2}, "tools[1]", "Two tools"),
        ({"tools": [tool("a b")]}, "tools[0].function.name", "pattern"),
        ({"tools": [tool("f", {"type": "string"})]}, "tools[0]", "object"),
        ({"tools": [tool("f", holding({"$ref": "other.json"}))]}, "tools[0]", "outside"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type", "function"),
        ({"messages": history('{"v": ')}, "messages", "no JSON object"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0]", "tool_call_id"),
        ({"messages": [{"role": "user"}]}, "messages[0]", "needs content"),
        ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs", "parameter tools"),
        ({"chat_template_kwargs": {"eos_token": "a"}}, "messages", "eos_token cannot be set"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_use_of_tools_is_refused_by_name(speaker, body, param, words):
    with pytest.raises(ApiError, match=words) as refused:
        speaker("plain").chat(**body)
    assert refused.value.param == param
