"""Whatever bytes come over a link or the TCP front, they get an answer, and the next ones too."""

import http.client
import json
import socket
import threading
from contextlib import closing, suppress
from dataclasses import replace

import pytest
from support.fuzzing import ODD_TEXTS, damaged, disturbed, fuzz
from support.serving import eventually, read_all, running_server
from support.split import HOST, Relay, held_pages, running

from rowmill.backends.choice import Choice
from rowmill.cluster import LLMRole, signing, wire
from rowmill.cluster.address import Address
from rowmill.cluster.peer import Peer
from rowmill.engine.request import Pooling, Request, Sampling, TokenBias
from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import load_native

ODD_BYTES = [*map(str.encode, ODD_TEXTS), b"\xff", b"\xf0\x9f", b"\xed\xa0\x80", b"\r\n\r\n"]
PLAIN = Request(0, tuple(range(5, 25)), Sampling(1), hold=True)
_DRAWN = Sampling(1, 1, 0.7, 0.9, 5, logit_bias=(TokenBias(4, 1.0),), stop=("a",), n=2, logprobs=2)
REQUESTS = [
    replace(PLAIN, sampling=_DRAWN, prompt_logprobs=1),
    replace(PLAIN, sampling=Sampling(1, schema='{"type": "null"}', thinking_end=(7,))),
    replace(PLAIN, labels=((5, 6), (7,)), label_bias=(0.0, 1.0), hold=False),
    replace(PLAIN, pooling=Pooling((1, 2), 3, 9)),
    replace(PLAIN, started=(Choice(5, -1.0),)),
]


@pytest.fixture(scope="module")
def engine(tiny_model):
    with running(LLMRole.Prompt, tiny_model) as (engine, _):
        yield engine


@pytest.fixture(scope="module")
def peer(engine, tiny_model):
    settings = EngineSettings(str(tiny_model), threads=1, cache_memory=2**22)
    with closing(load_native(settings, movable=True)) as ours:
        identity = wire.identify(ours, settings, "Decoder", 2)
    return Peer(Address(HOST, engine.address.port), identity, None)


@pytest.fixture
def unharmed(engine, peer, caplog):
    before = fetch(peer)
    yield
    assert fetch(peer).pages == before.pages
    eventually(lambda: held_pages(engine) == 0, "that no page is held")
    assert not [record for record in caplog.get_records("call") if record.exc_info]


def fetch(peer):
    try:
        peer.start(1, PLAIN)
        return peer.pull(1, len(PLAIN.prompt), threading.Event())
    finally:
        peer.release(1)


def exchange(port, data):
    connection = socket.create_connection((HOST, port), 60)
    with connection, suppress(ConnectionError):
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return read_all(connection)
    return b""


def test_any_signed_note_is_computed_or_declined(peer, unharmed):
    def post(path, note):
        headers = signing.Signer(None).headers(f"{path} n", signing.Envelope.around(note))
        with closing(http.client.HTTPConnection(*peer.address, timeout=60)) as connection:
            connection.request("POST", path, note, headers | {signing.NONCE_HEADER: "n"})
            return connection.getresponse().status

    def attempt(draw):
        call = wire.LinkCall(peer.ours.fingerprint, 2)
        note = json.loads(wire.write_note(replace(call, request=draw.choice(REQUESTS))))
        note["request"] = disturbed(draw, note["request"])
        status = post("/start", json.dumps(note).encode())
        if status == 200:
            while (status := post("/pull", wire.write_note(call))) == 202:
                pass
            peer.release(2)
        return status

    assert fuzz(attempt, 120) == {200, 400, 409}


@pytest.mark.parametrize("drawn", [-1, 2**64])
def test_a_place_outside_the_random_stream_fails_no_step(peer, unharmed, drawn):
    peer.start(4, replace(REQUESTS[0], drawn=drawn))
    with pytest.raises(wire.DeclinedError, match="drawn must be"):
        peer.pull(4, len(PLAIN.prompt), threading.Event())
    peer.release(4)


def test_any_bytes_to_a_listener_get_no_server_error(peer, unharmed):
    with Relay(peer.address.port) as relay:
        replace(peer, address=Address(HOST, relay.port)).link("Prompt")

    def attempt(draw):
        return exchange(peer.address.port, damaged(draw, relay.heard, ODD_BYTES))[9:10]

    assert {b"4"} <= fuzz(attempt, 100) <= {b"", b"2", b"4"}


def test_a_damaged_reply_gives_the_true_pages_or_an_error(peer, unharmed):
    true = fetch(peer).pages
    peer.start(3, PLAIN)
    with Relay(peer.address.port) as relay:
        relayed = replace(peer, address=Address(HOST, relay.port))

        def attempt(draw):
            head = draw.choice([300, 1500, 10**6])  # the headers, the note too, or everything
            relay.spoil = lambda reply: damaged(draw, reply[:head], ODD_BYTES) + reply[head:]
            try:
                assert relayed.pull(3, len(PLAIN.prompt), threading.Event()).pages == true
            except (wire.LinkError, wire.DeclinedError):
                return "an error"
            return "the pages"

        assert fuzz(attempt, 80) == {"an error", "the pages"}
    peer.release(3)


def test_any_bytes_to_the_tcp_front_are_continued_or_refused(tiny_model):
    flags = "--tcp-port", 0, "--max-new-tokens", 3, "--tcp-idle-ms", 30_000
    with running_server(tiny_model, *flags) as server:
        before = server.tcp("The kettle")

        def attempt(draw):
            data = damaged(draw, "The lid of the caf\u00e9's kettle".encode(), ODD_BYTES)
            if (reply := server.tcp(data)).startswith("rowmill: error: "):
                assert reply.count("\n") == 1
                return "refused"
            assert reply.startswith(data.decode("utf-8-sig").strip())
            return "continued"

        assert fuzz(attempt, 100) == {"continued", "refused"}
        assert server.tcp("The kettle") == before
        server.settle()
        assert server.metric("rowmill_requests_total", status="500") is None
    assert "Traceback" not in server.log
