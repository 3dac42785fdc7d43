"""`rowmill serve --role`, as real servers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from support.checkpoints import write_adapter
from support.scripted import results_of
from support.serving import HOST, eventually, http_bytes, running_server
from support.split import Relay, cut_pages_short, dead_port

from rowmill.cli.main import main
from rowmill.cluster.decoder import decoder_loader
from rowmill.engine.request import Pooling, Request, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import load_native

SECRET = ("--link-secret", "shared by all")
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TEXT = "The kettle is great and it works well, but the lid was late. "


@pytest.fixture(scope="module")
def flags(tiny_model, tmp_path_factory):
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), tiny_model)
    return "--adapter", f"mine={adapter}", "--cache-memory", "4MB"


@pytest.fixture(scope="module")
def single(tiny_model, flags):
    with running_server(tiny_model, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def prompt(tiny_model, flags):
    with running_server(tiny_model, *flags, *SECRET, "--role", "prompt") as server:
        yield server


def decoding(model, ports, *flags):
    links = [word for port in ports for word in ("--link", f"{HOST}:{port}")]
    return running_server(model, *SECRET, "--role", "decoder", *links, *flags)


def complete(server, text, **more):
    body = {"model": server.model, "prompt": text, "max_tokens": 12, "seed": 3, "logprobs": 2}
    status, reply = server.post("/v1/completions", body | more)
    return status, reply.get("choices", reply)


def everything(server):
    bodies = [{}, {"temperature": 0}, {"n": 3}, {"max_tokens": 1}, {"model": "mine"}]
    bodies += [{"stop": ["e"], "presence_penalty": 1}, {"max_tokens": 100}]
    with ThreadPoolExecutor(8) as threads:
        calls = [
            threads.submit(complete, server, f"{index} {TEXT * (1 + 5 * index)}", **body)
            for index, body in enumerate(bodies)
        ]
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    chat = {"model": server.model, "messages": [{"role": "user", "content": TEXT}], "seed": 1}
    status, reply = server.post(
        "/v1/chat/completions", chat | {"response_format": form, "max_tokens": 20}
    )
    labelled = server.post("/v1/classify", {"input": [TEXT], "labels": ["yes", "no", "no way"]})
    return [*(call.result() for call in calls), (status, reply.get("choices")), labelled]


def computed(server):
    """Prompt tokens, once every request has ended."""
    server.settle()
    return server.metric("rowmill_computed_prompt_tokens_total")


def is_empty(prompt):
    health = prompt.get("/health")[1]
    return not health["held_prompts"] and not any(w["held_pages"] for w in health["workers"])


def test_states_and_scores_come_whole_from_a_prompt_engine(tiny_model, flags, prompt):
    adapters = dict([flags[1].split("=", 1)])
    settings = EngineSettings(str(tiny_model), threads=1, adapters=adapters)
    labelled = {"labels": ((7,), (8, 9)), "label_bias": (0.0, 4.0), "exact_labels": True}
    requests = [
        Request(0, (3, 4, 5), pooling=Pooling((1,), 1)),
        Request(1, (6, 4, 5), pooling=Pooling((1, 2)), **labelled),
        Request(2, (7, 4, 5), Sampling(0), prompt_logprobs=2),
        Request(3, (8, 4, 5), Sampling(1), prompt_logprobs=0),
    ]
    load_split = decoder_loader([f"{HOST}:{prompt.port}"], SECRET[1])
    with closing(load_native(settings)) as whole, closing(load_split(settings)) as split:
        found, expected = (results_of(engine, requests) for engine in (split, whole))
        assert found[:3] == expected[:3]
        assert replace(found[3], computed_prompt_tokens=4) == expected[3]
        assert split.stats().steps == 0


def test_a_split_server_answers_as_a_single_one_and_outlives_its_prompt_engines(
    tiny_model, flags, single, prompt
):
    expected = everything(single)
    assert {status for status, _ in expected} == {200}
    second_flags = (*flags, *SECRET, "--role", "prompt", "--devices", "cpu", "cpu")
    with ExitStack() as stack:
        second = stack.enter_context(running_server(tiny_model, *second_flags))
        relay = stack.enter_context(Relay(prompt.port))
        decoder = stack.enter_context(decoding(tiny_model, [relay.port, second.port], *flags))
        assert everything(decoder) == expected
        assert complete(decoder, TEXT * 400) == complete(single, TEXT * 400)
        assert computed(decoder) == 0
        for engine in (prompt, second):
            assert engine.get("/health")[1]["sent_bytes"] > 0
            eventually(lambda engine=engine: is_empty(engine))

        second.process.kill()
        second.wait()
        assert everything(decoder) == expected
        assert computed(decoder) == 0
        eventually(lambda: f"{second.port} cannot be reached" in decoder.log)

        relay.spoil = cut_pages_short
        assert complete(decoder, "New. " + TEXT) == complete(single, "New. " + TEXT)
        eventually(lambda: "cut short" in decoder.log and "a prompt itself" in decoder.log)
        alone = computed(decoder)
        assert alone > 0

        relay.spoil = lambda reply: reply
        eventually(lambda: decoder.log.count(f"engine at {HOST}:{relay.port}.") == 2)
        assert complete(decoder, "Newer. " + TEXT) == complete(single, "Newer. " + TEXT)
        assert computed(decoder) == alone
        eventually(lambda: is_empty(prompt))


def test_a_decoder_with_a_small_cache_queues_prompts_and_computes_none(
    tiny_model, flags, single, prompt
):
    texts = [f"{index} {TEXT * 12}" for index in range(8)]
    with (
        dead_port() as dead,
        decoding(tiny_model, [dead, prompt.port], *flags, "--cache-memory", "256KiB") as decoder,
        ThreadPoolExecutor(8) as threads,
    ):
        assert "Going on without it" in decoder.log
        answers = list(threads.map(lambda text: complete(decoder, text, max_tokens=4), texts))
        assert computed(decoder) == 0
    assert answers == [complete(single, text, max_tokens=4) for text in texts]


def test_a_client_that_leaves_frees_its_pages_on_both_sides(tiny_model, flags, prompt):
    passable = threading.Event()
    with Relay(prompt.port) as relay, decoding(tiny_model, [relay.port], *flags) as decoder:
        relay.spoil = lambda reply: reply if len(reply) < 4000 or passable.wait(60) else b""
        body = {"model": decoder.model, "prompt": TEXT * 5, "stream": True}
        with decoder.connect(http_bytes("/v1/completions", body)):
            eventually(lambda: not is_empty(prompt))
        decoder.settle()
        passable.set()
        eventually(lambda: is_empty(prompt))
        assert prompt.get("/health")[1]["expired_prompts"] == 0
        assert decoder.metric("rowmill_prompt_tokens_total") == 0


def test_a_wrong_secret_stops_a_decoder_from_starting(tiny_model, flags, prompt, capsys):
    words = ["serve", "--model", str(tiny_model), "--port", "0", "--devices", "cpu", *flags]
    words += ["--role", "decoder", "--link", f"{HOST}:{prompt.port}", "--link-secret", "wrong"]
    assert main(words) == 2
    assert "has another secret" in capsys.readouterr().err


def test_a_client_of_a_prompt_engine_is_sent_to_a_decoder(prompt):
    status, text = prompt.post("/v1/completions", {"prompt": "Hello"})
    assert status == 404 and "--role decoder" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--role decoder", "needs --link"),
        ("--link 127.0.0.1:0", "needs --role decoder"),
        ("--role decoder --link nowhere", "HOST:PORT"),
        ("--link-secret x", "needs --role"),
        ("--role prompt --tcp-port 0", "takes no --tcp-port"),
        ("--role prompt --host 0.0.0.0", "needs a shared secret"),
    ],
)
def test_flags_that_do_not_fit_are_refused(tiny_model, capsys, words, message):
    usual = ["serve", "--model", str(tiny_model), "--port", "0", "--devices", "cpu"]
    assert main([*usual, *words.split()]) == 2
    assert message in capsys.readouterr().err
