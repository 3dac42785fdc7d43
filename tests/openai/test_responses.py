import pydantic
import pytest
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from support.chatting import CONTEXT, RESPONSE

from rowmill.openai import ENDPOINTS, ApiError
from rowmill.text.prompts import PromptEncoder

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
PARAMETERS = {"type": "object", "properties": {"v": {"type": "integer"}}}
TOOLS = [{"type": "function", "name": "add", "parameters": PARAMETERS}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"v": 12}}\n</tool_call>'


def respond(model, says, **body):
    """The whole response, once its stream has passed the openai client's types and agreed."""
    body = {"input": "Hi"} | body
    whole = model.whole(RESPONSE, body, says)
    raw = model.streamed(RESPONSE, body, says)
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in (events := [EVENT.validate_python(event) for event in raw]):
        state.handle_event(event)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert raw[-1]["response"]["output"] == whole["output"]
    assert [e["item"] for e in raw if e["type"] == "response.output_item.done"] == whole["output"]
    for index, item in enumerate(whole["output"]):
        text = "".join(e.get("delta", "") for e in raw if e.get("output_index") == index)
        assert text == (item["content"][0]["text"] if "content" in item else item["arguments"])
    return Response.model_validate(whole), [
        event.type.removeprefix("response.") for event in events
    ]


def test_text_comes_as_one_message_with_its_events_in_order(speaker):
    model = speaker("plain")
    response, events = respond(model, "yes", instructions="Be brief.", metadata={"a": "b"})
    assert (response.output_text, response.status, response.metadata) == (
        "yes",
        "completed",
        {"a": "b"},
    )
    assert model.prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (len(model.prompt_ids), 2)
    assert " ".join(events) == (
        "created in_progress output_item.added content_part.added output_text.delta "
        "output_text.done content_part.done output_item.done completed"
    )
    assert respond(model, "")[0].output[0].content[0].text == ""


def test_thoughts_words_and_calls_are_items_that_can_be_sent_back(speaker):
    model = speaker("qwen")
    response, _ = respond(model, f"<think>Hm.</think>\n\nWait.{CALL}\n{CALL}", tools=TOOLS)
    thoughts, words, first, second = response.output
    assert (thoughts.content[0].text, words.content[0].text) == ("Hm.", "Wait.")
    assert (first.name, first.arguments) == ("add", '{"v": 12}') and first.call_id != second.call_id
    assert response.usage.output_tokens_details.reasoning_tokens == 5
    result = {"type": "function_call_output", "call_id": first.call_id, "output": "Twelve"}
    asked = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    respond(model, "", input=[asked, *(item.model_dump() for item in response.output), result])
    assert model.prompt.count("<|im_start|>assistant") == 2
    assert f'Hm.Wait.<tool_call>add {{"v": 12}}</tool_call> {first.call_id}' in model.prompt
    assert f"tool {first.call_id}\nTwelve" in model.prompt


def test_a_format_a_choice_of_tool_an_effort_and_logprobs_reach_the_model(speaker):
    model = speaker("qwen")
    form = {"type": "json_schema", "name": "x", "schema": {"type": "boolean"}, "strict": True}
    assert respond(model, "No.", text={"format": form})[0].output_text in ("true", "false")
    named = {"type": "function", "name": "add"}
    for choice in (
        named,
        "required",
        {"type": "allowed_tools", "mode": "required", "tools": [named]},
    ):
        assert respond(model, "No.", tools=TOOLS, tool_choice=choice)[0].output[0].name == "add"
    response, _ = respond(model, "yes", reasoning={"effort": "none"}, top_logprobs=2)
    assert model.prompt.endswith("</think>\n\n")
    (entry,) = response.output[0].content[0].logprobs
    assert (entry.token, len(entry.top_logprobs)) == ("yes", 2)


def test_the_token_limit_leaves_it_incomplete(speaker):
    response, events = respond(speaker("plain"), "One two three", max_output_tokens=2)
    assert (response.status, response.output[0].status, events[-1]) == ("incomplete",) * 3
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_stream_that_fails_ends_with_an_error_and_a_failed_response(speaker):
    endpoint, tokenizer = ENDPOINTS[RESPONSE], speaker("plain").tokenizer
    call = endpoint.parse({"input": "Hi"}, 0)
    reply = endpoint.reply(
        call, call.requests(PromptEncoder(tokenizer), CONTEXT), tokenizer, model="m"
    )
    *_, error, failed = map(EVENT.validate_python, reply.failure(ApiError("Lost.", status=503)))
    assert (error.message, failed.response.error.code) == ("Lost.", "server_error")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
        ),
        ({"input": [{"type": "reasoning", "summary": []}]}, "input"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_served_is_refused_by_its_own_name(speaker, body, param):
    with pytest.raises(ApiError) as refused:
        speaker("plain").whole(RESPONSE, {"input": "Hi"} | body)
    assert refused.value.param == param and param in str(refused.value)
