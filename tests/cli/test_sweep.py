import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.endpoint import StandIn
from support.serving import running_server

from rowmill.backends.cpu.limits import Rates
from rowmill.cli import sweep as command
from rowmill.cli.main import main
from rowmill.errors import RefusedError
from rowmill.openai import client
from rowmill.planning.sweep import run

SMALL = ("--prompt-tokens", 40, "--new-tokens", 6)


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setitem(sys.modules, "rowmill.models.download", None)
    monkeypatch.setattr(run, "measure_rates", lambda settings: Rates(20e9, 2e11, 1e11, 3e11))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("ROWMILL_API_KEY", raising=False)


@pytest.fixture
def swept(capsys):
    def sweep(*words):
        assert main(["sweep", *map(str, (*SMALL, *words)), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return sweep


@pytest.fixture
def here(tiny_model):
    return ("--model", str(tiny_model), "--devices", "cpu", "--threads", "1")


def column(outcome, name):
    return [point[name] for point in outcome["points"]]


def test_each_point_is_cold_and_computes_its_prompt_once(swept, here):
    outcome = swept(*here)
    assert column(outcome, "n") == [1, 16, 32, 64]
    assert column(outcome, "computed_prompt_tokens") == [39 + n for n in (1, 16, 32, 64)]
    assert column(outcome, "output_tokens") == [6 * n for n in (1, 16, 32, 64)]
    for point in outcome["points"]:
        assert 0 < point["prefill_seconds"] + point["decode_seconds"] <= point["seconds"]
        assert point["least_seconds"] <= point["expected_seconds"]
    assert "The least that 64 could cost" in outcome["verdict"]


def test_distinct_prompts_share_nothing(swept, here):
    assert column(swept(*here, "--distinct", "-n", 5), "computed_prompt_tokens") == [40, 200]


def test_preemptions_are_counted_and_explained(swept, here):
    outcome = swept(*here, "-n", 16, "--new-tokens", 40, "--cache-memory", "100kB")
    assert column(outcome, "preemptions")[0] == 0 < column(outcome, "preemptions")[1]
    assert "Raise --cache-memory" in outcome["verdict"]


def test_the_table_ends_in_a_verdict_and_the_plot_is_drawn(here, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    words = [*map(str, SMALL), *here, "-n", "4", "--hardware", "A40"]
    assert main(["sweep", *words, "--plot", str(tmp_path / "sweep.svg")]) == 0
    text = capsys.readouterr().out
    for part in ("preemptions", "On this machine", "On the A40", "bound by", "nearly free"):
        assert part in text
    assert "Decoding under the roofline" in (tmp_path / "sweep.svg").read_text("utf-8")


def test_our_own_server_is_timed_cold_also_a_second_time(swept, tiny_model):
    with running_server(tiny_model) as server:
        for _ in range(2):
            outcome = swept("--url", server.url, "-n", 4)
            assert column(outcome, "output_tokens") == [6, 24]
            for point in outcome["points"]:  # this tokenizer spells a word in several tokens
                assert point["computed_prompt_tokens"] > point["prompt_tokens"] - 10
                assert 0 < point["prefill_seconds"] < point["seconds"]
        assert column(outcome, "preemptions") == [None, None]
        assert outcome["verdict"] is None and "--hardware" in outcome["notes"][0]


class Handler(BaseHTTPRequestHandler):
    """A server with the quirks that `server.quirks` names."""

    def do_GET(self):
        base = {"id": "base", "root": "Qwen/Qwen2-7B", "max_model_len": 1024}
        self.reply(200, {"data": [{"id": "tuned", "root": "/lora", "parent": "base"}, base]})

    def do_POST(self):
        quirks = self.server.quirks
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "key" in quirks and self.headers["Authorization"] != "Bearer sesame":
            return self.reply(401, {"error": {"message": "Wrong \x1b[2J key"}})
        if "redirect" in quirks:
            return self.reply(307, {}, Location="/elsewhere")
        if "chat only" in quirks and "chat" not in self.path:
            return self.reply(404, {})
        if "strict" in quirks and "ignore_eos" in body:
            return self.reply(400, {"error": {"message": "Unknown parameter"}})
        self.server.bodies.append(body)
        n = 1 if "no n" in quirks else body.get("n", 1)
        choices = [{"index": i, "text": "a", "finish_reason": "length"} for i in range(n)]
        written = n if "strict" in quirks else n * body["max_tokens"]
        usage = {"usage": {"prompt_tokens": 41, "completion_tokens": written}}
        if "bare" in quirks:
            return self.reply(200, {"choices": choices})
        events = [*({"choices": [choice]} for choice in choices), usage]
        stream = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events) + "data: [DONE]"
        if "cut" in quirks:
            stream = 'data: {"choices": [{"index": 0, "text": "a"}]}\n\n'
        if "failing" in quirks:
            stream = 'data: {"error": {"message": "Out of memory"}}\n\n'
        if "endless" in quirks:
            stream = "data: {}\n\n" + ": waiting\n" * 999
        if "long event" in quirks:
            stream = "data: " + "x" * 2000
        if "long reply" in quirks:
            return self.reply(200, {"choices": choices, "padding": "x" * 2000})
        return self.reply(200, "<html>" if "html" in quirks else stream)

    def reply(self, status, value, **headers):
        streamed = isinstance(value, str) and value.startswith("data")
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write((value if isinstance(value, str) else json.dumps(value)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def other():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.quirks, server.bodies = set(), []
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_named_gpu_gives_a_verdict_on_the_model_that_the_server_lists(swept, other):
    outcome = swept("--url", other.url, "--hardware", "A40", "--new-tokens", 64)
    assert {body["model"] for body in other.bodies} == {"tuned"}
    assert "Qwen/Qwen2-7B in bfloat16" in outcome["verdict"]
    assert column(outcome, "decode_bound") == ["bandwidth"] * 4
    assert 215 < outcome["nearly_free_up_to"] < 300  # the A40 does 215 operations a byte
    assert "below the floor" in outcome["verdict"]


def test_the_default_prompt_fits_the_context_that_a_server_lists(other):
    assert main(["sweep", "--url", other.url, "-n", "1"]) == 0
    assert 800 < len(other.bodies[-1]["prompt"].split()) <= 1024 - 64


def test_no_two_prompts_for_a_server_begin_with_the_same_word(swept, other):
    swept("--url", other.url, "--distinct", "-n", 3)
    leaders = [body["prompt"].split()[0] for body in other.bodies]
    assert len(set(leaders)) == len(leaders) > 4


def test_what_a_server_does_not_show_is_null(swept, other):
    other.quirks = {"bare", "chat only"}
    (point, _) = swept("--url", other.url, "-n", 2)["points"]
    assert {name for name in point if point[name] is not None} == {"n", "seconds", "ratio"}


def test_a_server_without_n_or_ignore_eos_is_timed_and_the_notes_say_so(swept, other):
    other.quirks = {"no n", "strict"}
    notes = " ".join(swept("--url", other.url, "-n", 3)["notes"])
    assert len({body["prompt"] for body in other.bodies[-3:]}) == 1
    assert "side by side" in notes and "ended early at n = 1, 3" in notes


def test_a_key_and_a_served_name_are_sent(swept, other):
    other.quirks = {"key"}
    words = ("--api-key", "sesame ", "--served-model", "mine", "--model", "Llama-3.1-8B")
    outcome = swept("--url", other.url + "/chat/completions", *words, "--hardware", "H100", "-n", 1)
    assert other.bodies[-1]["model"] == "mine" and "Llama-3.1-8B" in outcome["verdict"]


def test_a_revision_picks_the_shape_of_the_model_that_is_served(other, monkeypatch):
    models = []

    def sweep_server(target, settings, *_):
        models.append(settings.model)
        raise RefusedError("That is enough.")

    monkeypatch.setattr(command, "sweep_server", sweep_server)
    words = ["--served-model", "mine", "--model", "owner/model", "--revision", "v2"]
    main(["sweep", "--url", other.url, *words])
    assert models == ["owner/model@v2"]


@pytest.mark.parametrize(
    ("quirk", "message"),
    [
        ("key", "HTTP 401: Wrong  [2J key. Give its key with --api-key"),
        ("redirect", "redirects to /elsewhere"),
        ("html", "not JSON"),
        ("cut", "closed its stream before the end"),
        ("failing", "failed: Out of memory"),
        ("endless", "MiB in one reply"),
        ("long event", "1000 byte limit"),
        ("long reply", "MiB in one reply"),
    ],
)
def test_a_server_that_cannot_be_timed_is_refused_with_the_cause(
    quirk, message, other, capsys, monkeypatch
):
    monkeypatch.setattr(client, "MAX_OBJECT_BYTES", 1000)
    monkeypatch.setattr(client, "MAX_STREAM_BYTES", 5000)
    other.quirks = {quirk}
    assert main(["sweep", "--url", other.url]) == 2
    assert message in capsys.readouterr().err


def test_a_key_that_no_header_can_hold_is_refused_and_not_shown(other, capsys):
    assert main(["sweep", "--url", other.url, "--api-key", "sesa\nme"]) == 2
    message = capsys.readouterr().err
    assert "--api-key" in message and "sesa" not in message and not other.bodies


def test_a_server_on_this_machine_is_reached_past_any_proxy(other, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with StandIn() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        assert main(["sweep", "--url", other.url, "--api-key", "sesame", "-n", "1"]) == 0
    assert other.bodies and not proxy.calls


def test_a_proxy_that_cannot_be_used_is_refused(other, capsys, monkeypatch):
    monkeypatch.setattr(client, "is_loopback", lambda host: False)
    monkeypatch.setenv("http_proxy", "unknown://127.0.0.1:1")
    assert main(["sweep", "--url", other.url]) == 2
    assert "proxy" in capsys.readouterr().err


def test_a_server_that_is_down_is_refused(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["sweep", "--url", f"127.0.0.1:{closed.getsockname()[1]}"]) == 2
    assert "The connection to" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-n", "0"], "-n must be"),
        (["--prompt-tokens", "2048"], "Lower --prompt-tokens"),
        (["--devices", "cpu"], "one replica"),
        (["--plot", "sweep.txt"], "--plot writes"),
        (["--api-key", "k"], "needs --url"),
        (["--url", "unused"], "cannot change the server"),
    ],
)
def test_a_sweep_that_makes_no_sense_is_refused(words, message, here, capsys):
    assert main(["sweep", *here, *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "url",
    ["ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "127.0.0.1:99999", "me:pw@127.0.0.1:1"],
)
def test_an_address_that_is_not_a_servers_is_refused(url, capsys):
    assert main(["sweep", "--url", url]) == 2
    assert "plain address" in capsys.readouterr().err


def test_the_http_client_is_imported_only_for_a_server():
    script = "import sys, rowmill.cli.sweep; sys.exit('httpx2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
