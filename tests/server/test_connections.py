"""Clients that leave, stall or come in crowds."""

import socket
import time
from contextlib import ExitStack, suppress

import pytest
from support.serving import HOST, eventually, http_bytes, read_all, running_server
from support.stand_ins import paced, program

TEXT = "/v1/completions"
LONG = {"prompt": "Rain", "max_tokens": 2000, "ignore_eos": True}
SHORT = {"prompt": "Snow", "max_tokens": 2}


@pytest.fixture(scope="module")
def slow(tiny_model):
    flags = ["--batch-size", 3, "--max-queue", 6, "--max-connections", 8]
    flags += ["--tcp-port", 0, "--min-new-tokens", 2000]
    with running_server(tiny_model, *flags, program=program(paced)) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def impatient(tiny_model):
    flags = ["--client-timeout", 1, "--tcp-port", 0, "--max-new-tokens", 2]
    with running_server(tiny_model, *flags) as server:
        yield server
    assert "Traceback" not in server.log


def until(server, name, value):
    eventually(lambda: server.metric(f"rowmill_{name}") == value, f"{name} == {value}")


def steps_after_closing(server, connection):
    before = server.metric("rowmill_steps_total")
    connection.close()
    server.settle()
    return server.metric("rowmill_steps_total") - before


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_samples_and_frees_their_pages(slow, stream):
    connection = slow.connect(http_bytes(TEXT, LONG | {"n": 3, "stream": stream}))
    until(slow, "running_sequences", 3)
    assert slow.metric("rowmill_batch_size") == 3
    assert slow.metric("rowmill_cache_usage_ratio") > 0
    assert steps_after_closing(slow, connection) < 200


@pytest.mark.parametrize("half_close", [True, False])
def test_a_tcp_client_that_leaves_stops_its_sample_even_with_nothing_unread(slow, half_close):
    connection = slow.connect(b"Rain", tcp=True)
    if half_close:
        connection.shutdown(socket.SHUT_WR)
    assert connection.recv(65536).startswith(b"Rain")
    assert steps_after_closing(slow, connection) < 200


def test_a_full_queue_refuses_at_once_and_a_client_that_leaves_it_makes_room(slow):
    with slow.connect(http_bytes(TEXT, LONG | {"n": 3})):
        until(slow, "running_sequences", 3)
        with slow.connect(http_bytes(TEXT, LONG | {"n": 3})):
            until(slow, "queue_sequences", 3)
            status, body = slow.post(TEXT, SHORT)
            assert (status, body["error"]["type"]) == (429, "rate_limit_error")
            assert "--max-queue is 6" in slow.tcp("Snow")
        until(slow, "queue_sequences", 0)
        assert slow.metric("rowmill_in_flight_sequences") == 3
    assert slow.post(TEXT, SHORT)[0] == 200
    assert slow.post(TEXT, SHORT | {"n": 7})[0] == 400  # waiting would never help


def test_past_the_connection_limit_clients_are_refused_until_the_silent_make_way(slow):
    with ExitStack() as stack:
        silent = [stack.enter_context(slow.connect(tcp=tcp)) for tcp in [False] * 8 + [True] * 8]
        status, body = slow.post(TEXT, SHORT)
        assert (status, body["error"]["code"]) == (429, "too_many_connections")
        assert "--max-connections" in slow.tcp("Snow")
        eventually(lambda: slow.post(TEXT, SHORT)[0] == 200)
        with suppress(ConnectionError):
            assert silent[0].recv(1) == b""


def test_a_stream_goes_on_while_a_long_prompt_is_computed(slow):
    with slow.connect(http_bytes(TEXT, LONG | {"stream": True})):
        until(slow, "running_sequences", 1)
        before = slow.metric("rowmill_output_tokens_total")
        assert slow.post(TEXT, {"prompt": [33] * 2040, "max_tokens": 1})[0] == 200
        assert slow.metric("rowmill_output_tokens_total") - before >= 2040 // 128
    slow.settle()


def test_silent_and_trickling_clients_time_out_and_hold_up_nobody(impatient):
    request = http_bytes(TEXT, SHORT)
    silent, silent_tcp = impatient.connect(), impatient.connect(tcp=True)
    in_head, in_body = impatient.connect(request[:20]), impatient.connect(request[:-5])
    kept_alive = impatient.connect(request)
    assert impatient.post(TEXT, SHORT)[0] == 200
    with impatient.connect(b"GET /health HTTP/1.1\r\nA: ") as trickle:
        trickle.settimeout(0.1)
        reply = b""
        while not reply:
            trickle.sendall(b"a")
            with suppress(TimeoutError):
                reply = trickle.recv(12)
    assert reply == read_all(in_head)[:12] == read_all(in_body)[:12] == b"HTTP/1.1 408"
    assert read_all(silent) == b""
    assert b"did not arrive within 1 s" in read_all(silent_tcp)
    assert read_all(kept_alive).count(b"HTTP/1.1 ") == 1


def test_a_client_that_stops_reading_is_dropped(impatient):
    body = LONG | {"n": 8, "stream": True, "logprobs": 20}  # megabytes
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect((HOST, impatient.port))
        deaf.sendall(http_bytes(TEXT, body))
        until(impatient, "in_flight_sequences", 8)
        assert impatient.post(TEXT, SHORT)[0] == 200
        impatient.settle()
        eventually(lambda: impatient.metric("rowmill_connections") == 1)


def test_the_timeout_does_not_run_while_the_client_waits_for_us(tiny_model):
    flags = ["--client-timeout", 0.5, "--tcp-port", 0, "--min-new-tokens", 80]
    with running_server(tiny_model, *flags, "--max-new-tokens", 80, program=program(paced)) as s:
        plain, started = s.connect(b"Rain", tcp=True), time.monotonic()
        assert s.post(TEXT, LONG | {"max_tokens": 80})[1]["usage"]["completion_tokens"] == 80
        assert read_all(plain).startswith(b"Rain")
        assert time.monotonic() - started > 0.5
