import json

import pytest
from openai.types.responses import Response
from support.jobs import read_rows, write_rows

import rowmill

ASKED = [{"role": "user", "content": "Is it late?"}]
FLAG = {"type": "object", "properties": {"late": {"type": "boolean"}}, "required": ["late"]}
TOOLS = [{"type": "function", "function": {"name": "flag", "parameters": FLAG}}]


def line(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": body}


@pytest.fixture
def answers(tmp_path):
    def run(lines, **settings):
        source = write_rows(tmp_path / "in.jsonl", lines)
        run.report = rowmill.run(source, tmp_path / "out.jsonl", **settings)
        return read_rows(tmp_path / "out.jsonl")

    return run


def test_a_line_takes_every_body_that_the_server_does(answers, tiny_model):
    twice = {
        "type": "array",
        "items": {"const": 1},
        "minItems": 2,
        "maxItems": 2,
        "uniqueItems": True,
    }
    lines = [
        line("a", "responses", instructions="Be brief.", input="Name a lake.", max_output_tokens=3),
        line("b", "chat/completions", messages=ASKED, tools=TOOLS, tool_choice="required"),
        line("c", "chat/completions", messages=ASKED, guided_choice=["early", "late"], min_p=0.1),
        line("d", "completions", prompt=[5, 6, 7], echo=True, logprobs=1, max_tokens=0),
        line("e", "chat/completions", messages=ASKED, guided_json=twice),
    ]
    rows = answers(lines, model=tiny_model, devices=["cpu"], threads=1)
    response, called, chosen, scored, unfit = (row["response"]["body"] for row in rows)
    assert Response.model_validate(response).usage.output_tokens == 3
    (call,) = called["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]).keys() == {"late"}
    assert chosen["choices"][0]["message"]["content"] in ("early", "late")
    assert len(scored["choices"][0]["logprobs"]["token_logprobs"]) == 3
    assert unfit["error"]["code"] == "output_does_not_fit"
    assert (rows[4]["response"]["status_code"], rows[4]["error"]) == (400, None)
    assert answers.report.failed_rows == 1


def test_the_mock_makes_a_required_call_and_refuses_what_it_cannot_follow(answers):
    lines = [
        line("a", "chat/completions", messages=ASKED, tools=TOOLS, tool_choice="required"),
        line("b", "responses", input="Great", tools=[{"type": "function", "name": "f"}]),
        line("c", "chat/completions", messages=ASKED, guided_regex="a+"),
        line("d", "completions", prompt="Hi", echo=True, logprobs=1, max_tokens=0),
    ]
    called, text, *refused = (row["response"]["body"] for row in answers(lines, mock=True))
    (call,) = called["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "flag", "arguments": '{"late": false}'}
    assert Response.model_validate(text).output_text == "positive"
    assert all("--mock cannot" in body["error"]["message"] for body in refused)


def test_a_repeated_custom_id_is_answered_with_a_warning(answers, caplog):
    rows = answers([line(name, "completions", prompt="Hi") for name in "aba"], mock=True)
    assert [row["response"]["status_code"] for row in rows] == [200] * 3
    assert caplog.text.count("repeats") == 1 and "Line 3 repeats the custom_id 'a'" in caplog.text
