"""What a link checks, and how it says no."""

import http.client
import pickle
import socket
from contextlib import closing

import pytest
from support.checkpoints import write_adapter, write_model
from support.split import HOST, OPTIONS, Relay, dead_port, prompt_cluster, running

from rowmill.cluster import LLMClusterInfo, LLMEngine, LLMRole, signing, wire
from rowmill.cluster.wire import VERSION

SECRET = "correct horse battery"


@pytest.fixture(scope="module")
def port(tiny_model):
    with running(LLMRole.Prompt, tiny_model, link_secret=SECRET) as (engine, _):
        yield engine.address.port


@pytest.fixture(scope="module")
def decoder(tiny_model):
    with running(LLMRole.Decoder, tiny_model, 9, link_secret=SECRET) as (engine, _):
        yield engine


def problem(decoder, info, timeout=-1):
    overall, [status] = decoder.link_clusters([info], timeout)
    assert not overall.IsOk() and not status.IsOk()
    return status.ToString()


def test_an_unreachable_peer_fails_alone_among_good_ones(decoder, port, tiny_model):
    with dead_port() as dead, running(LLMRole.Prompt, tiny_model, 3, link_secret=SECRET) as other:
        infos = [prompt_cluster(*p) for p in ((1, port), (2, dead), (3, other[0].address.port))]
        overall, each = decoder.link_clusters(tuple(infos))
    assert [status.IsOk() for status in each] == [True, False, True]
    assert not overall.IsOk() and f"{HOST}:{dead} cannot be reached" in str(overall)
    assert [status.IsOk() for status in decoder.unlink_clusters(infos)[1]] == [True, False, True]


def test_a_silent_peer_times_out(decoder):
    with socket.create_server((HOST, 0)) as silent:
        assert "timed out" in problem(decoder, prompt_cluster(1, silent.getsockname()[1]), 0.2)


def test_the_first_address_that_answers_is_used(decoder, port):
    with dead_port() as dead:
        info = prompt_cluster(1, dead)
        info.append_remote_ip_info((HOST, port))
        assert decoder.link_clusters([info], 60)[0].IsOk()


def test_the_cluster_id_and_role_are_checked(decoder, port):
    assert "is cluster 1, not 2" in problem(decoder, prompt_cluster(2, port))
    assert "own role" in problem(decoder, LLMClusterInfo(LLMRole.Decoder, 1))
    assert "no address" in problem(decoder, LLMClusterInfo(LLMRole.Prompt, 1))


def test_another_model_is_refused(port, tmp_path):
    other = write_model(tmp_path, seed=1)
    with running(LLMRole.Decoder, other, link_secret=SECRET) as (decoder, _):
        assert "another model" in problem(decoder, prompt_cluster(1, port))


def test_another_adapter_is_refused(port, tiny_model, tmp_path):
    adapter = str(write_adapter(tmp_path, tiny_model))
    with running(LLMRole.Decoder, tiny_model, link_secret=SECRET, adapter=adapter) as (decoder, _):
        assert "other adapters" in problem(decoder, prompt_cluster(1, port))


def test_another_precision_is_refused(port, tiny_model):
    with running(LLMRole.Decoder, tiny_model, link_secret=SECRET, precision="float32") as (ours, _):
        assert "precision int8, and this engine in float32" in problem(
            ours, prompt_cluster(1, port)
        )


@pytest.mark.parametrize("secret", ["wrong", ""])
def test_a_wrong_or_missing_secret_is_refused(port, tiny_model, secret):
    with running(LLMRole.Decoder, tiny_model, link_secret=secret) as (decoder, _):
        assert "another secret" in problem(decoder, prompt_cluster(1, port))


def test_the_secret_can_come_from_the_environment_and_is_never_sent(port, tiny_model, monkeypatch):
    monkeypatch.setenv("ROWMILL_LINK_SECRET", SECRET)
    with running(LLMRole.Decoder, tiny_model) as (decoder, _), Relay(port) as relay:
        assert decoder.link_clusters([prompt_cluster(1, relay.port)])[0].IsOk()
    assert b"POST /link" in relay.heard and SECRET.encode() not in relay.heard


def test_another_protocol_or_another_kind_of_server_is_refused(decoder, port):
    with Relay(port) as relay:
        ours = f"rowmill-protocol: {VERSION}".encode()
        relay.spoil = lambda reply: reply.replace(ours, b"rowmill-protocol: 1")
        assert "version '1' of the protocol" in problem(decoder, prompt_cluster(1, relay.port))
        relay.spoil = lambda _: b"HTTP/1.1 404 Not Found\r\n\r\n"
        assert "not a Prompt engine" in problem(decoder, prompt_cluster(1, relay.port))


def test_beyond_loopback_both_ends_need_a_secret(port, tiny_model):
    with LLMEngine(LLMRole.Decoder, 1) as engine:
        engine.add_model([str(tiny_model)], OPTIONS)
        with pytest.raises(RuntimeError, match="needs a shared secret"):
            engine.init({"listen": "0.0.0.0:0"})
        engine.init()
        assert "needs a shared secret" in problem(engine, prompt_cluster(1, port, "0.0.0.0"))


def send(port, body, envelope=None, secret=SECRET, **headers):
    signed = signing.Signer(secret).headers("/start n", envelope or signing.Envelope.around(body))
    signed |= {signing.NONCE_HEADER: "n", "content-length": str(len(body))} | headers
    with closing(http.client.HTTPConnection(HOST, port, timeout=60)) as connection:
        connection.request("POST", "/start", body, signed)
        return connection.getresponse().status


def test_a_listener_refuses_what_it_should_not_read(port):
    order = b'{"fingerprint": "another", "key": 1}'
    assert send(port, order) == 412
    assert send(port, order, secret="wrong") == 401
    assert send(port, order, **{wire.VERSION_HEADER: "0"}) == 426
    assert send(port, order, signing.Envelope(wire.MAX_NOTE_BYTES + 1, 0, "0")) == 413
    assert send(port, order + b"  ", signing.Envelope.around(order)) == 413
    assert send(port, order, signing.Envelope(len(order), 0, "0")) == 400
    assert send(port, pickle.dumps(wire.LinkCall("another", 1))) == 400
    assert send(port, b"[" * 10_000) == 400
    bad = b', "request": {"id": 1, "prompt": [1], "sampling": {"n": 0}}}'
    assert send(port, order[:-1] + bad) == 400
