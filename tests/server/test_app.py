"""Refusals, access, and the routes beside the model's."""

import http.client
import json
import re
from contextlib import closing

import jsonschema
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.serving import HOST, read_all, running_server

from rowmill.openai.bodies import ChatBody, CompletionBody
from rowmill.openai.response_bodies import ResponseBody
from rowmill.server.options import MAX_BODY_BYTES

CHAT, TEXT, LABEL = "/v1/chat/completions", "/v1/completions", "/v1/classify"
RESPONSE = "/v1/responses"
GOOD = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    TEXT: {"prompt": "Hi", "max_tokens": 2},
    RESPONSE: {"input": "Hi", "max_output_tokens": 2},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
    LABEL: {"input": "Hi", "labels": ["yes", "no"]},
}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}


@pytest.mark.parametrize(
    ("path", "change", "param"),
    [
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"reasoning_effort": "great"}, "reasoning_effort"),
        (CHAT, {"temprature": 0}, "temprature"),
        (CHAT, {"messages": IMAGE}, "messages[0].content[0].type"),
        (CHAT, {"messages": [{"role": "function", "content": ""}]}, "messages[0].role"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"max_completion_tokens": 3}, "max_tokens"),
        (CHAT, {"min_tokens": 3}, "min_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"response_format": BAD_SCHEMA}, "response_format"),
        (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"min_p": 1.1}, "min_p"),
        (TEXT, {"n": 129}, "n"),
        (TEXT, {"n": 128, "prompt": ["a"] * 9}, "n"),
        (TEXT, {"n": True}, "n"),
        (TEXT, {"temperature": float("nan")}, "temperature"),
        (TEXT, {"max_tokens": 0}, "max_tokens"),
        (TEXT, {"prompt": [9] * 1000, "echo": True, "logprobs": 20, "n": 128}, "echo"),
        (TEXT, {"prompt": ["Rain", "", "Snow"]}, "prompt"),
        (TEXT, {"prompt": [1, 384], "stream": True}, "prompt"),
        (TEXT, {"prompt": ["a"] * 1025}, "prompt"),
        (TEXT, {"logit_bias": {"384": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": {"3": 101}}, "logit_bias.3"),
        (TEXT, {"stop": ["a", ""]}, "stop[1]"),
        (TEXT, {"stop": ""}, "stop"),
        (RESPONSE, {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("/tokenize", {"prompt": None}, "prompt"),
        ("/tokenize", {"prompt": "moss " * 40_000}, "prompt"),
        ("/detokenize", {"tokens": [384]}, "tokens"),
        (LABEL, {"labels": []}, "labels"),
        (LABEL, {"labels": ["yes", "yes"]}, "labels"),
        (LABEL, {"input": None}, "input"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_or_unsupported_parameter_is_refused_by_name(server, path, change, param):
    status, body = server.post(path, GOOD[path] | change)
    assert (status, body["error"]["param"]) == (400, param)
    assert body["error"]["type"] == "invalid_request_error"
    assert re.match(r"\w+", param)[0].rstrip("s") in body["error"]["message"]


def test_parameters_that_change_nothing_are_accepted(server):
    idle = {"user": "u", "tools": [], "tool_choice": "none", "stop": None, "store": False}
    assert server.post(CHAT, GOOD[CHAT] | idle)[0] == 200


@pytest.mark.parametrize("words", [3000, 400_000])
def test_a_long_prompt_is_refused_with_the_limit(server, words):
    status, body = server.post(TEXT, {"prompt": "moss " * words})
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    assert "2,048" in body["error"]["message"]


@pytest.mark.parametrize(
    "data",
    [b"", b"{", b"[]", b'{"prompt":"\xff"}', b"[" * 100_000, b'{"n":' + b"9" * 9000 + b"}"],
    ids=lambda data: str(data[:12]),
)
def test_a_body_that_is_no_json_object_is_refused(server, data):
    status, body = server.post(TEXT, data)
    assert status == 400 and "body" in body["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_on_windows_reads_like_a_clean_one(server, encoding):
    body = {"prompt": "Café", "temperature": 0}
    data = json.dumps(body, ensure_ascii=False).encode(encoding)
    assert server.post(TEXT, data)[1]["choices"] == server.post(TEXT, body)[1]["choices"]


def test_half_of_a_surrogate_pair_does_no_harm(server):
    for change in ({"prompt": "a\ud83e"}, {"stop": "\ud83e"}, {"model": "\ud83e"}, {"\ud83e": 1}):
        assert server.post(TEXT, GOOD[TEXT] | {"echo": True} | change)[0] in (200, 400, 404)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
KEYS = st.sampled_from(["type", "role", "content", "text", "json_schema", "schema", "5"])
VALUES = st.recursive(SCALARS, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v))
FIELDS = {
    *ResponseBody.model_fields,
    *ChatBody.model_fields,
    *CompletionBody.model_fields,
    "labels",
    "input",
    "raw",
    "system",
}


@settings(max_examples=200)
@given(
    st.sampled_from(list(GOOD)),
    st.sampled_from(sorted(FIELDS - {"max_tokens", "max_output_tokens"})),
    VALUES,
)
def test_any_value_in_any_field_gets_an_answer_or_a_refusal(server, path, field, value):
    status, body = server.post(path, GOOD[path] | {field: value})
    assert status == 200 or (status in (400, 404) and body["error"]["message"])


def test_a_large_body_is_refused_however_it_is_sent(server):
    assert server.post(TEXT, b" " * (MAX_BODY_BYTES + 1))[0] == 413
    status, body = server.call("POST", TEXT, iter([b" " * 2**20] * 5))
    assert (status, body["error"]["code"]) == (413, "request_too_large")
    head = f"POST {TEXT} HTTP/1.1\r\nHost: a\r\nContent-Length: {10**12}\r\n\r\n"
    with server.connect(head.encode()) as unsent:
        assert unsent.recv(12) == b"HTTP/1.1 413"


def test_wrong_routes_and_broken_http_get_errors_in_the_same_shape(server):
    for path, expected in (("/v1/moderations", 404), (CHAT, 405), ("/v1/models/other", 404)):
        status, body = server.get(path)
        assert (status, set(body["error"])) == (expected, {"message", "type", "param", "code"})
    head, _, body = read_all(server.connect(b"Once upon a time\r\n\r\n")).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400") and "HTTP" in json.loads(body)["error"]["message"]


def test_another_sites_page_cannot_use_a_server_without_a_key(server):
    assert server.post(TEXT, GOOD[TEXT], {"Origin": "https://shop.example"})[0] == 403
    assert server.post(TEXT, GOOD[TEXT], {"Origin": "http://localhost:3000"})[0] == 200


def test_a_named_sites_page_may_call_and_the_model_may_have_other_names(tiny_model, server):
    def preflight(server, origin):
        asked = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "api-key",
        }
        with closing(http.client.HTTPConnection(HOST, server.port)) as connection:
            connection.request("OPTIONS", TEXT, headers={"Origin": origin} | asked)
            return connection.getresponse().getheader("access-control-allow-origin")

    shop, other = "https://shop.example", "https://shop.example.net"
    assert preflight(server, shop) is None
    flags = (
        "--allow-origin",
        "https://Shop.example:443/",
        "--served-model-name",
        "small",
        "gpt-4o",
    )
    with running_server(tiny_model, *flags) as named:
        assert (preflight(named, shop), preflight(named, other)) == (shop, None)
        assert [named.post(TEXT, GOOD[TEXT], {"Origin": o})[0] for o in (shop, other)] == [200, 403]
        names = ["small", "gpt-4o", named.model]
        assert [card["id"] for card in named.get("/v1/models")[1]["data"]] == names
        replies = [named.post(TEXT, GOOD[TEXT] | {"model": name})[1] for name in (None, *names)]
        assert [reply["model"] for reply in replies] == ["small", *names]


def test_an_azure_deployment_names_the_model_unless_the_body_does(server):
    path = "/openai/deployments/a/completions?api-version=1"
    replies = [server.post(path, GOOD[TEXT] | {"model": name})[1] for name in (None, "b")]
    assert [reply["model"] for reply in replies] == ["a", "b"]


def test_tokenize_gives_what_the_model_reads_and_detokenize_spells_it(server):
    chat = {
        "messages": GOOD[CHAT]["messages"],
        "tools": [{"type": "function", "function": {"name": "f"}}],
    }
    _, found = server.post("/tokenize", chat | {"return_token_strs": True})
    assert found["count"] == server.post(CHAT, GOOD[CHAT] | chat)[1]["usage"]["prompt_tokens"]
    assert (found["max_model_len"], found["token_strs"][0]) == (2048, "<|im_start|>")
    text = server.post("/detokenize", {"tokens": found["tokens"]})[1]["prompt"]
    assert text.endswith("Hi<|im_end|>\n<|im_start|>assistant\n")
    assert server.post("/tokenize", {"prompt": text})[1]["tokens"] == found["tokens"]


def test_the_key_guards_http_alone(tiny_model):
    flags = ("--api-key", "sesame", "--tcp-port", 0, "--max-new-tokens", 2)
    with running_server(tiny_model, *flags) as server:
        for headers in ({}, {"Authorization": "Bearer sesam\xe9"}, {"Authorization": "sesame"}):
            assert {server.post(path, body, headers)[0] for path, body in GOOD.items()} == {401}
            assert {server.get(path, headers)[0] for path in ("/v1/models", "/metrics")} == {401}
        assert server.get("/health") == (200, {"status": "ok"})
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame") as client:
            assert client.chat.completions.create(model=server.model, **GOOD[CHAT]).choices
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()
        azure = {"azure_endpoint": server.url, "api_key": "sesame", "api_version": "2025-04-01"}
        with openai.AzureOpenAI(**azure) as client:
            assert client.chat.completions.create(model=server.model, **GOOD[CHAT]).choices
            assert client.responses.create(model=server.model, **GOOD[RESPONSE]).output
        assert server.post(TEXT, GOOD[TEXT], {"api-key": "sesame"})[0] == 200
        assert server.post(TEXT, GOOD[TEXT], {"api-key": "wrong"})[0] == 401
        assert server.tcp("Hi").startswith("Hi")
    assert "sesame" not in server.log


def test_metrics_count_what_was_served(server):
    names = ("output_tokens_total", "cache_hit_tokens_total", "time_to_first_token_seconds_count")

    def figures():
        server.settle()
        return [server.metric(f"rowmill_{name}") for name in names]

    body = {"prompt": [77] * 40, "max_tokens": 5, "ignore_eos": True}
    server.post(TEXT, body)
    before = figures()
    server.post(TEXT, body)
    server.post(TEXT, body | {"stream": True})
    assert [now - then for now, then in zip(figures(), before, strict=True)] == [10, 78, 2]
    assert server.metric("rowmill_output_tokens_per_second") > 0
    assert 0 < server.metric("rowmill_cache_hit_ratio") < 1
    assert server.metric("rowmill_requests_total", route=TEXT, status="200") >= 3


def test_the_openapi_document_describes_real_bodies_and_its_page_fetches_nothing(server):
    _, document = server.get("/openapi.json")
    for path, body in GOOD.items():
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        validator = jsonschema.Draft202012Validator(document | schema["schema"])
        assert validator.is_valid(body) and not validator.is_valid(body | {"n": 129})
    _, page = server.get("/docs")
    assert all(path in page for path in document["paths"])
    assert "min_tokens" in page and "http" not in page
    assert page.count("/v1/models/{name}") == 1
