"""Workers that die, and servers that are told to stop."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from support.checkpoints import write_model
from support.serving import eventually, http_bytes, read_all, running_server
from support.stand_ins import FATAL, paced, program

TEXT = "/v1/completions"
GREEDY = {"prompt": "Rain", "max_tokens": 100, "temperature": 0, "ignore_eos": True}
posix_only = pytest.mark.skipif(os.name != "posix", reason="it sends POSIX signals")


def workers(server):
    return server.get("/health")[1]["workers"]


def running(server, count):
    eventually(lambda: server.metric("rowmill_running_sequences") == count, f"{count} running")


def refuses_connections(server):
    try:
        server.connect().close()
    except ConnectionError:
        return True
    return False


@pytest.fixture(scope="module")
def pair(tiny_model):
    with running_server(tiny_model, "--devices", "cpu", "cpu", program=program(paced)) as server:
        yield server


def test_a_prompt_goes_to_the_worker_that_has_its_prefix(pair):
    def cached(start, last):
        body = {"prompt": [*range(start, start + 96), last], "max_tokens": 1}
        return pair.post(TEXT, body)[1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    turns = [(10, 3), (10, 4), (110, 3), (10, 5), (110, 4), (110, 5)]
    assert [cached(*turn) for turn in turns] == [0, 96, 0, 96, 96, 96]
    assert [pair.metric("rowmill_prompt_tokens_total", worker=w) for w in "01"] == [291, 291]


def test_a_dead_workers_requests_are_done_by_another_and_it_is_restarted(pair):
    with ThreadPoolExecutor(4) as threads:
        replies = [threads.submit(pair.post, TEXT, GREEDY) for _ in range(4)]
        running(pair, 4)
        assert pair.metric("rowmill_running_sequences", worker="0") == 2
        psutil.Process(workers(pair)[0]["pid"]).kill()
        eventually(lambda: pair.get("/health")[1]["status"] == "degraded")
        assert [reply.result()[0] for reply in replies] == [200] * 4
    assert len({reply.result()[1]["choices"][0]["text"] for reply in replies}) == 1
    eventually(lambda: pair.get("/health")[1]["status"] == "ok")
    assert [(w["restarts"], bool(w["last_loss"])) for w in workers(pair)] == [(1, True), (0, False)]
    assert pair.metric("rowmill_worker_restarts_total") == 1


def test_a_request_that_kills_its_workers_is_retried_only_once(pair):
    before = pair.metric("rowmill_worker_restarts_total")
    assert pair.post(TEXT, {"prompt": FATAL})[0] == 503
    eventually(lambda: pair.get("/health")[1]["status"] == "ok")
    assert pair.metric("rowmill_worker_restarts_total") == before + 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_with_no_other_worker_every_route_fails_at_once_and_then_recovers(tiny_model):
    flags = ("--tcp-port", 0, "--min-new-tokens", 2000)
    with (
        running_server(tiny_model, *flags, program=program(paced)) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
        server.connect(http_bytes(TEXT, GREEDY | {"max_tokens": 2000})) as whole,
    ):
        plain = server.connect(b"Rain", tcp=True)
        assert plain.recv(4) == b"Rain"
        stream = client.completions.create(
            model=server.model,
            prompt="Rain",
            max_tokens=2000,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        next(stream)
        psutil.Process(workers(server)[0]["pid"]).kill()
        assert whole.recv(12) == b"HTTP/1.1 503"
        status, health = server.get("/health")
        assert (status, health["status"]) == (503, "unavailable")
        with pytest.raises(openai.APIError, match="was lost"):
            list(stream)
        with pytest.raises(ConnectionResetError):  # or half a reply would pass for a whole one
            read_all(plain)
        eventually(lambda: server.post(TEXT, {"prompt": "Snow", "max_tokens": 1})[0] == 200)


def test_the_server_exits_if_its_last_worker_cannot_load_again(tmp_path):
    with running_server(write_model(tmp_path)) as server:
        (tmp_path / "config.json").unlink()
        psutil.Process(workers(server)[0]["pid"]).kill()
        assert server.wait() == 1
    assert "No worker is left" in server.log and "Traceback" not in server.log


@posix_only
def test_sigterm_finishes_the_requests_in_flight_and_takes_no_more(tiny_model):
    flags = ("--tcp-port", 0, "--min-new-tokens", 120, "--max-new-tokens", 120)
    with running_server(tiny_model, *flags, program=program(paced)) as server:
        worker = psutil.Process(workers(server)[0]["pid"])
        idle = [server.connect(), server.connect(tcp=True)]
        whole = server.connect(http_bytes(TEXT, GREEDY))
        streamed = server.connect(http_bytes(TEXT, GREEDY | {"stream": True}))
        plain = server.connect(b"Rain", tcp=True)
        running(server, 3)
        server.process.terminate()
        worker.terminate()  # as systemd does
        eventually(lambda: refuses_connections(server))
        answer = json.loads(read_all(whole).partition(b"\r\n\r\n")[2])
        assert answer["usage"]["completion_tokens"] == 100
        assert b'"finish_reason":"length"' in read_all(streamed)
        assert read_all(plain).startswith(b"Rain")
        assert server.wait() == 0
        assert [read_all(connection) for connection in idle] == [b"", b""]
    assert not worker.is_running() and "Traceback" not in server.log


@posix_only
@pytest.mark.parametrize(
    ("timeout", "signals", "status"),
    [(0.2, [signal.SIGTERM], 0), (600, [signal.SIGINT] * 2, 130)],
    ids=["timeout", "second signal"],
)
def test_a_drain_that_is_cut_short_tells_its_clients(tiny_model, timeout, signals, status):
    with running_server(tiny_model, "--drain-timeout", timeout, program=program(paced)) as server:
        whole = server.connect(http_bytes(TEXT, GREEDY | {"max_tokens": 2000}))
        running(server, 1)
        for number in signals:
            server.process.send_signal(number)
            eventually(lambda: "Finishing" in server.log)
        reply = read_all(whole)
        assert reply.startswith(b"HTTP/1.1 503") and b"shutting down" in reply
        assert server.wait() == status
    assert "Traceback" not in server.log
