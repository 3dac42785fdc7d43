import json
import re
import sys

import pytest
from support.serving import running_server

KEY = {"Authorization": "Bearer sesame"}
MESSAGES = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
PARAMETERS = {
    "max_tokens": 3,
    "min_tokens": 1,
    "ignore_eos": True,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 40,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.1,
    "logit_bias": {"70": 1},
    "seed": 1,
    "n": 2,
    "stop": ["never"],
    "user": "ignored",
    "tools": [],
}
METRICS = """queue_sequences running_sequences batch_size cache_held_pages cache_idle_pages
    cache_capacity_pages cache_usage_ratio prompt_tokens_total cache_hit_tokens_total
    computed_prompt_tokens_total cache_hit_ratio output_tokens_total output_tokens_per_second
    steps_total preemptions_total worker_up worker_restarts_total"""


@pytest.fixture(scope="module")
def server(release_files, frozen_model):
    flags = ["--adapter", f"tuned={release_files / 'adapter'}", "--api-key", "sesame"]
    with running_server(frozen_model, *flags, "--tcp-port", 0, "--max-new-tokens", 3) as server:
        server.headers = KEY
        yield server
        server.process.terminate()
        assert server.wait() == 0 or sys.platform == "win32"


def test_chat_takes_every_parameter(server):
    body = {"model": "tuned", "messages": MESSAGES, "logprobs": True, "top_logprobs": 2}
    status, reply = server.post("/v1/chat/completions", body | PARAMETERS)
    assert (status, reply["object"], reply["model"]) == (200, "chat.completion", "tuned")
    assert [(c["index"], c["finish_reason"]) for c in reply["choices"]] == [
        (0, "length"),
        (1, "length"),
    ]
    assert reply["choices"][0]["message"]["role"] == "assistant"
    assert len(reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 2
    assert reply["usage"]["completion_tokens"] == 6
    assert "cached_tokens" in reply["usage"]["prompt_tokens_details"]


def test_a_completion_takes_every_parameter_and_has_16_tokens_by_default(server):
    body = {"prompt": ["Hi", "Ho"], "best_of": 3, "echo": True}
    status, reply = server.post("/v1/completions", body | PARAMETERS)
    assert (status, reply["object"]) == (200, "text_completion")
    assert [choice["text"][:2] for choice in reply["choices"]] == ["Hi", "Hi", "Ho", "Ho"]
    _, reply = server.post("/v1/completions", {"prompt": [70, 71], "ignore_eos": True})
    assert reply["usage"]["completion_tokens"] == 16


def test_a_stream_under_a_schema_ends_with_its_usage(server):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "boolean"}}}
    body = {"messages": MESSAGES, "max_completion_tokens": 9, "response_format": form}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *events, done = re.findall("^data: (.*)$", server.post("/v1/chat/completions", body)[1], re.M)
    *chunks, last = map(json.loads, events)
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    assert text in ("true", "false") and last["usage"]["completion_tokens"] and done == "[DONE]"


@pytest.mark.parametrize(
    "body",
    [
        {"input": ["Hi"], "system": "Be brief."},
        {"prompt": "Hi", "raw": True},
        {"messages": MESSAGES},
    ],
)
def test_classify_gives_each_label_a_probability(body, server):
    status, reply = server.post("/v1/classify", body | {"labels": ["yes", "no"], "model": "tuned"})
    [item] = reply["data"]
    assert (status, item["index"], list(item["label_probs"])) == (200, 0, ["yes", "no"])
    assert item["predicted_label"] in ("yes", "no") and reply["usage"]["prompt_tokens"] > 0


def test_models_lists_the_model_and_its_adapters(server):
    cards = server.get("/v1/models")[1]["data"]
    assert [(c["id"], c["max_model_len"]) for c in cards] == [(server.model, 2048), ("tuned", 2048)]
    assert server.get("/v1/models/tuned") == (200, cards[1])


def test_health_shows_the_workers_only_with_the_key(server):
    assert server.get("/health", {}) == (200, {"status": "ok"})
    [worker] = server.get("/health")[1]["workers"]
    assert {"device", "state", "backend", "pid", "restarts", "last_loss"} <= worker.keys()
    assert (worker["device"], worker["state"], worker["restarts"]) == ("cpu", "ready", 0)


def test_tcp_continues_its_text_and_the_metrics_keep_their_names(server):
    assert re.fullmatch("Hello.+", server.tcp(" Hello\n"), re.S)
    server.get("/v1/models")
    text = server.get("/metrics")[1]
    for name in METRICS.split():
        assert f'\nrowmill_{name}{{worker="0"}} ' in text
    for name in ("time_to_first_token_seconds", "request_seconds"):
        assert f"# TYPE rowmill_{name} histogram" in text
    for name in ("in_flight_sequences", "connections"):
        assert f"# TYPE rowmill_{name} gauge" in text
    for route in ("tcp", "/v1/models"):
        assert server.metric("rowmill_requests_total", route=route, status="200") >= 1


def test_the_description_needs_no_key_and_no_other_host(server):
    status, document = server.get("/openapi.json", {})
    assert status == 200 and document["openapi"].startswith("3.1")
    routes = {(method, path) for path, item in document["paths"].items() for method in item}
    assert {("post", f"/v1/{p}") for p in ("chat/completions", "completions", "classify")} <= routes
    assert {
        ("get", p) for p in ("/v1/models", "/v1/models/{name}", "/health", "/metrics")
    } <= routes
    status, page = server.get("/docs", {})
    assert status == 200 and "/v1/classify" in page and "repetition_penalty" in page
    assert not re.search(r"""(src|href)=["']?(https?:)?//""", page)


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "wanted"),
    [
        ("POST", "/v1/completions", {"prompt": "Hi", "typical_p": 0.5}, KEY, 400),
        ("POST", "/v1/completions", {"prompt": "Hi"}, {}, 401),
        ("POST", "/v1/completions", {"prompt": "Hi", "model": "other"}, KEY, 404),
        ("GET", "/v1/nothing", None, KEY, 404),
        ("GET", "/v1/completions", None, KEY, 405),
    ],
)
def test_an_error_keeps_its_status_and_shape(method, path, body, headers, wanted, server):
    status, reply = server.call(method, path, body and json.dumps(body), headers)
    assert (status, set(reply["error"])) == (wanted, {"message", "type", "param", "code"})
