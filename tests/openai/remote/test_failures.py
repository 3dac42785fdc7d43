import logging
import threading
import time
from collections import Counter
from email.utils import formatdate

import httpx2
import pytest
from support.endpoint import DROP, MODEL, Canned, StandIn, at_random, saying

from rowmill.errors import RefusedError, RowmillError
from rowmill.openai.remote import connection
from rowmill.openai.remote.connection import HttpExchange, _retry_after, key_for
from rowmill.openai.remote.pacing import Pacer

KEY = "sk-a-very/secret-key"


def texts(count):
    return [f"row {index * 7919 % 1009}" for index in range(count)]


def outputs(rows):
    return [row["llm_output"] for row in rows]


def test_with_a_fifth_of_requests_failing_every_row_is_answered_once_in_order(job):
    given = texts(400)
    with StandIn(at_random(0.2)) as server:
        rows = job(server, given)
    assert [row["text"] for row in rows] == given
    assert outputs(rows) == [text.upper() for text in given]
    assert Counter(call.text for call in server.rows if call.answered) == Counter(given)
    assert len(server.rows) > 460
    assert (job.report.prompt_tokens, job.report.output_tokens) == (7 * 400, 3 * 400)


def test_it_keeps_the_given_number_of_requests_in_flight(job):
    together = threading.Barrier(3, timeout=60)
    with StandIn(lambda call: (call.is_row and together.wait() and None) or None) as server:
        job(server, texts(12), concurrency=3)
    assert max(call.beside for call in server.calls) == 3


@pytest.mark.parametrize("status", [429, 503, 500])
def test_a_server_that_is_overloaded_gets_fewer_requests_at_once(job, status):
    def fault(call):
        return Canned(status) if call.beside > 2 else None

    with StandIn(fault, delay=0.003) as server:
        assert outputs(job(server, texts(100), concurrency=32))[-1] == texts(100)[-1].upper()
    assert job.report.failed_rows == 0
    assert len(server.rows) < 220


def test_the_limit_halves_once_for_a_round_of_refusals_and_grows_back():
    pacer, busy, good = Pacer(16), HttpExchange(429, fault="busy"), HttpExchange(200)
    for _ in range(16):
        pacer.note(busy, sent=0, now=1)
    assert pacer.limit(1) == 8
    pacer.note(busy, sent=2, now=3)
    assert pacer.limit(3) == 4
    for _ in range(200):
        pacer.note(good, sent=4, now=5)
    assert pacer.limit(5) == 16
    for _ in range(20):
        pacer.note(HttpExchange(500, fault="broken"), sent=6, now=7)
    assert pacer.limit(7) == 1


def test_nothing_is_sent_before_retry_after(job):
    refusals = [Canned(429, headers={"Retry-After": "0.3"})]
    with StandIn(lambda call: refusals.pop() if call.is_row and refusals else None) as server:
        job(server, texts(3), concurrency=1)
    first, second = server.rows[:2]
    assert second.at - first.at >= 0.3


def test_retry_after_is_read_in_each_of_its_forms():
    def read(name, value):
        return _retry_after(httpx2.Headers({name: value}))

    assert read("Retry-After", "7") == 7
    assert read("retry-after-ms", "250") == 0.25
    assert 3000 < read("Retry-After", formatdate(time.time() + 3600, usegmt=True)) <= 3600
    assert read("Retry-After", "-1") == 0
    assert read("Retry-After", "soon") is read("Retry-After", "nan") is None


@pytest.mark.parametrize(
    ("fault", "words", "tries"),
    [
        (Canned(400, "Too long"), "rejected it: HTTP 400: Too long", 1),
        (Canned(403, "Flagged"), "rejected it: HTTP 403: Flagged", 1),
        (Canned(500), "failed on it 12 times: HTTP 500", 12),
        (Canned(429, "Too large"), "failed on it 48 times: HTTP 429", 48),
        (DROP, "a lost connection", 12),
        (saying(None, refusal="I won't"), "declined: I won't", 1),
    ],
)
def test_a_row_that_always_fails_is_one_error_row(job, fault, words, tries):
    with StandIn(lambda call: fault if call.text == "bad" else None) as server:
        rows = job(server, ["a", "bad", "c"])
    assert outputs(rows) == ["A", None, "C"]
    assert words in rows[1]["error"]
    assert [call.text for call in server.rows].count("bad") == tries


def test_a_reply_past_the_size_limit_is_an_error_row(job, monkeypatch):
    monkeypatch.setattr(connection, "MAX_REPLY_BYTES", 2000)
    with StandIn() as server:
        rows = job(server, ["a", "b" * 3000])
    assert rows[0]["error"] is None
    assert "its reply is over" in rows[1]["error"]


def test_a_reply_that_never_comes_is_a_timeout():
    release = threading.Event()
    with StandIn(lambda call: release.wait(60) and None) as server:
        sender = connection.HttpSender(server.url, None, 0.05)
        with sender.open() as http:
            assert sender.send(http, "/models", None).fault == "timeout"
        release.set()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (Canned(401, "Revoked"), "Revoked"),
        (Canned(400, "No credit is left"), "No credit is left"),
        (Canned(404, "No such model"), "No such model"),
        (Canned(429, {"error": {"message": "Quota", "code": "insufficient_quota"}}), "Quota"),
        (Canned(429, headers={"Retry-After": 86400}), "a wait of 86,400 s"),
    ],
)
def test_an_endpoint_that_stops_makes_no_error_rows_and_the_job_resumes(job, fault, words):
    given = texts(30)
    with StandIn() as first:
        first.fault = lambda call: fault if len(first.rows) > 10 else None
        with pytest.raises(RowmillError, match=f"{words}.*same command resumes"):
            job(first, given, concurrency=1)
    with StandIn() as second:  # at another address
        assert outputs(job(second, given)) == [text.upper() for text in given]
    assert job.report.resumed_rows == 10
    assert len(second.rows) == 20


def test_an_outage_is_waited_out_however_many_tries_it_takes(job):
    with StandIn() as server:
        server.fault = lambda call: DROP if 10 < len(server.calls) < 150 else None
        assert outputs(job(server, texts(40))) == [text.upper() for text in texts(40)]


def test_an_outage_longer_than_the_timeout_stops_the_job(job, monkeypatch):
    clock = time.monotonic
    with StandIn() as server:
        server.fault = lambda call: Canned(500) if server.rows else None
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 100 * len(server.calls))
        with pytest.raises(RowmillError, match="Nothing has succeeded"):
            job(server, texts(2))


def test_a_journal_of_another_model_or_of_a_local_job_is_not_resumed(job):
    with StandIn() as server:
        server.fault = lambda call: Canned(401) if len(server.rows) > 2 else None
        with pytest.raises(RowmillError):
            job(server, texts(5), concurrency=1)
        with pytest.raises(RefusedError, match="--model was 'stand-in'"):
            job(server, texts(5), model="other")
        with pytest.raises(RefusedError, match="--url was given and is now not given"):
            job(server, texts(5), url=None, model=None, mock=True)


@pytest.mark.parametrize(
    ("fault", "model", "words"),
    [
        (lambda call: Canned(401, "Wrong key"), MODEL, "Wrong key.*--api-key"),
        (lambda call: Canned(404) if call.body else None, "gpt", "its models: stand-in"),
        (None, "gpt", "has no gpt.*stand-in"),  # llama.cpp answers to any name
        (lambda call: Canned(404, b"Not found"), MODEL, "ends in /v1"),
        (lambda call: Canned(200, b"<html>Log in</html>"), MODEL, "not in OpenAI's format"),
        (lambda call: Canned(400, "No stop") if "stop" in call.body else None, MODEL, "No stop"),
    ],
)
def test_a_wrong_key_model_address_or_setting_is_refused_before_any_row(job, fault, model, words):
    with StandIn(fault) as server, pytest.raises(RefusedError, match=words):
        job(server, texts(50), model=model, stop=["."])
    assert not server.rows


def test_a_model_that_is_served_but_not_listed_runs(job):
    with StandIn(
        lambda call: Canned(404) if "no-such" in call.body.get("model", "") else None
    ) as s:
        assert outputs(job(s, ["a"], model="deployment")) == ["A"]


def test_a_server_that_is_not_running_is_refused(job):
    server = StandIn()
    server.server_close()
    with pytest.raises(RefusedError, match="that the server is running"):
        job(server, ["a"])


def test_the_key_is_sent_and_is_written_nowhere(job, tmp_path, caplog):
    def quoting(call):
        words = f"Got {call.headers['Authorization']}"
        faults = {"a": saying(words), "b": Canned(400, words), "z": Canned(401, words)}
        return faults.get(call.text) if call.text != "z" or len(server.rows) < 5 else None

    caplog.set_level(logging.DEBUG)
    settings = {"api_key": KEY, "report": tmp_path / "r.json", "reuse": tmp_path / "kept"}
    with StandIn(quoting) as server:
        with pytest.raises(RowmillError) as stopped:
            job(server, ["a", "b", "c", "z"], concurrency=1, **settings)
        written = [path.read_bytes() for path in tmp_path.iterdir()]
        assert (tmp_path / "out.jsonl.journal").exists()
        rows = job(server, ["a", "b", "c", "z"], **settings)
    assert "Got Bearer [key]" in rows[1]["error"]
    assert {call.headers["Authorization"] for call in server.calls} == {f"Bearer {KEY}"}
    written += [path.read_bytes() for path in tmp_path.iterdir()]
    assert b"secret" not in b"".join(written)
    assert "secret" not in caplog.text + str(stopped.value)


def test_the_key_follows_no_redirect_and_goes_through_no_proxy(job, monkeypatch):
    with StandIn() as other, StandIn() as server:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert outputs(job(server, ["a"], api_key=KEY)) == ["A"]
        server.fault = lambda call: Canned(307, headers={"Location": f"{other.url}/models"})
        with pytest.raises(RefusedError, match=f"redirects to {other.url}"):
            job(server, ["a"], api_key=KEY)
    assert not other.calls


def test_the_key_of_the_users_own_server_is_only_for_this_machine(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "never")
    monkeypatch.setenv("ROWMILL_API_KEY", "own")
    assert {key_for(host, None) for host in ("localhost", "127.0.0.1", "::1")} == {"own"}
    assert key_for("localhost.example", None) == ""
    monkeypatch.setenv("ROWMILL_URL_KEY", "theirs\n")
    assert key_for("localhost.example", None) == key_for("localhost", None) == "theirs"
    assert key_for("localhost", "given") == "given"
    with pytest.raises(RefusedError, match="header") as refused:
        key_for("localhost", "sec\nret")
    assert "sec" not in str(refused.value)
