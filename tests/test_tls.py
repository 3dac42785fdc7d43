"""TLS for the server and for the link, on loopback, with a certificate authority of our own."""

import json
import socket
import ssl
import urllib.request
from types import SimpleNamespace

import pytest
import trustme
from support.serving import HOST, http_bytes, read_all, running_server
from support.split import Relay, new_request, next_token, prompt_cluster, running

from rowmill.cli.main import main
from rowmill.cluster import LLMRole, listener, peer
from rowmill.server import run
from rowmill.server.options import ServerOptions

GREEDY = {"prompt": "Rain", "max_tokens": 40, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    own, other = authority.issue_cert(HOST), authority.issue_cert("elsewhere.test")
    contents = {
        "ca": authority.cert_pem,
        "foreign_ca": trustme.CA().cert_pem,
        "cert": own.cert_chain_pems[0],
        "key": own.private_key_pem,
        "misnamed": other.private_key_and_cert_chain_pem,
    }
    for name, blob in contents.items():
        blob.write_to_path(folder / name)
    return SimpleNamespace(**{name: str(folder / name) for name in contents})


@pytest.fixture(scope="module")
def served(tiny_model, files):
    """A Decoder that serves by TLS, and is linked to a Prompt engine by TLS."""
    tls = "--tls-cert", files.cert, "--tls-key", files.key, "--cache-memory", "4MB"
    with running_server(tiny_model, *tls, "--role", "prompt") as prompt:
        link = "--role", "decoder", "--link", f"https://{HOST}:{prompt.port}", "--link-ca", files.ca
        more = "--tcp-port", 0, "--max-new-tokens", 8, "--client-timeout", 2
        with running_server(tiny_model, *tls, *link, *more) as decoder:
            yield prompt, decoder


def fetch(server, files, path, body=None):
    request = urllib.request.Request(f"https://{HOST}:{server.port}{path}", body and body.encode())
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}),
        urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=files.ca)),
    )
    with opener.open(request, timeout=60) as response:
        return response.read().decode()


def encrypted(server, files, data, **where):
    context = ssl.create_default_context(cafile=files.ca)
    connection = context.wrap_socket(server.connect(**where), server_hostname=HOST)
    connection.sendall(data)
    return read_all(connection)


def test_a_request_is_encrypted_all_the_way_to_the_prompt_engine(served, files):
    prompt, decoder = served
    whole = json.loads(fetch(decoder, files, "/v1/completions", json.dumps(GREEDY)))
    events = fetch(decoder, files, "/v1/completions", json.dumps(GREEDY | {"stream": True}))
    pieces = [json.loads(line[6:]) for line in events.splitlines() if line.startswith("data: {")]
    assert "".join(p["choices"][0]["text"] for p in pieces) == whole["choices"][0]["text"]
    assert json.loads(fetch(prompt, files, "/health"))["sent_bytes"] > 0
    assert "on https://" in prompt.log and "on https://" in decoder.log
    assert "computing a prompt itself" not in decoder.log


def test_plain_text_and_refusals_are_encrypted_too(served, files):
    _, decoder = served
    assert encrypted(decoder, files, b"Rain", tcp=True).startswith(b"Rain")
    assert b"not valid HTTP" in encrypted(decoder, files, b"nonsense\r\n\r\n")
    assert b"did not arrive" in encrypted(decoder, files, b"POST /v1/completions HTTP/1.1\r\n")


@pytest.mark.parametrize("tcp", [False, True])
def test_a_client_without_tls_gets_no_answer(served, tcp):
    try:
        heard = read_all(served[1].connect(http_bytes("/v1/completions", GREEDY), tcp=tcp))
    except ConnectionError:
        heard = b""
    assert b"Rain" not in heard and b"HTTP" not in heard


def test_nothing_of_a_link_can_be_read_on_the_way(tiny_model, files):
    with (
        running(LLMRole.Prompt, tiny_model, tls_cert=files.cert, tls_key=files.key) as (one, first),
        running(LLMRole.Decoder, tiny_model, 2, link_ca=files.ca) as (other, second),
        Relay(one.address.port, waits=False) as relay,
    ):
        assert other.link_clusters([prompt_cluster(1, relay.port)])[0].IsOk()
        request = new_request(1, [5, 6, 7])
        next_token(second, request, [next_token(first, request, [5, 6, 7])])
        assert other.fetch_status().moved_bytes > 0
    assert relay.heard and b"fingerprint" not in relay.heard


@pytest.mark.parametrize(
    ("cert", "trusted", "words"),
    [
        ("misnamed", "ca", "cannot be trusted: IP address mismatch"),
        ("misnamed", "foreign_ca", "cannot be trusted: unable to get local issuer"),
        ("misnamed", None, "give this one --link-ca"),
        (None, "ca", "does not speak TLS"),
    ],
)
def test_a_link_says_what_is_wrong_with_its_tls(tiny_model, files, cert, trusted, words):
    listening = {"tls_cert": getattr(files, cert)} if cert else {}
    linking = {"link_ca": getattr(files, trusted)} if trusted else {}
    with (
        running(LLMRole.Prompt, tiny_model, **listening) as (one, _),
        running(LLMRole.Decoder, tiny_model, 2, **linking) as (other, _),
    ):
        assert words in other.link_clusters([prompt_cluster(1, one.address.port)])[0].ToString()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tls-key {key}", "needs --tls-cert"),
        ("--tls-cert {cert}", "it or --tls-key its private key"),
        ("--tls-cert {cert}x", "Cannot read --tls-cert"),
        ("--tls-cert {misnamed} --tls-key=", "Cannot read --tls-key"),
        ("--tls-cert {cert} --tls-key {misnamed}", "the key of another certificate"),
        ("--link-ca {ca}", "needs --role decoder"),
        ("--role decoder --link 127.0.0.1:1 --link-ca {key}", "holds no certificate"),
        ("--role decoder --link https://127.0.0.1:1", "needs --link-ca"),
    ],
)
def test_bad_files_and_flags_are_refused(tiny_model, files, capsys, flags, words):
    given = [word.format(**vars(files)) for word in flags.split()]
    assert main(["serve", "--model", str(tiny_model), "--port", "0", *given]) == 2
    assert words in capsys.readouterr().err


def test_a_link_beyond_loopback_warns_at_both_ends_without_tls(tiny_model, monkeypatch, caplog):
    for module in (listener, peer):  # which take loopback for another host
        monkeypatch.setattr(module, "resolves_to_loopback", lambda host: False)
    with (
        running(LLMRole.Prompt, tiny_model, link_secret="s") as (one, _),
        running(LLMRole.Decoder, tiny_model, 2, link_secret="s") as (other, _),
    ):
        assert other.link_clusters([prompt_cluster(1, one.address.port)])[0].IsOk()
    assert caplog.text.count("in the clear") == 2


@pytest.mark.parametrize(("loopback", "tls"), [(True, False), (False, True), (False, False)])
def test_a_server_beyond_loopback_warns_without_tls(files, monkeypatch, caplog, loopback, tls):
    monkeypatch.setattr(run, "is_loopback", lambda host: loopback)
    options = ServerOptions("m", **{"tls_cert": files.misnamed} if tls else {})
    with socket.create_server((HOST, 0)) as http:
        run.announce(options, http, None)
    assert ("in the clear" in caplog.text) == (not loopback and not tls)
