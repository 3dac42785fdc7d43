"""Against a stand-in for the Hub on loopback."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from support.checkpoints import write_adapter

from rowmill.errors import RefusedError
from rowmill.models.hub import locate, locate_adapter, on_disk

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.asked.append(self.path)
        path = self.path.partition("?")[0]
        name = "/".join(path.removeprefix("/api/models").split("/")[1:3])
        file = path.partition("/resolve/")[2].partition("/")[2]
        if hub.status:
            self.reply(hub.status)
        elif name not in hub.repositories:
            self.reply(401, code="RepoNotFound")
        elif path.startswith("/api/"):
            siblings = [{"rfilename": each} for each in hub.repositories[name]]
            self.reply(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
        elif "gated" in name:
            self.reply(401, code="GatedRepo")
        else:
            self.reply(200, hub.repositories[name][file])

    do_HEAD = do_GET

    def reply(self, status, body=b"", code=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def loopback_only(host, *rest, resolve=socket.getaddrinfo, **options):
    if host != "127.0.0.1":
        pytest.fail(f"{host} was about to be contacted")
    return resolve(host, *rest, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.status = [], None
    server.repositories = {"mill/tiny": contents(tiny_model) | {"pytorch_model.bin": b"pickle"}}
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_model_is_downloaded_once_and_then_needs_no_network(hub, tiny_model):
    assert on_disk("mill/tiny") is None
    folder = locate("mill/tiny")
    assert contents(folder) == contents(tiny_model)
    hub.asked.clear()
    assert locate("mill/tiny") == on_disk("mill/tiny") == folder
    assert hub.asked == []


def test_weights_are_downloaded_only_when_they_are_asked_for(hub):
    assert not (locate("mill/tiny", weights=False) / "model.safetensors").exists()
    assert (locate("mill/tiny") / "model.safetensors").exists()


def test_the_shards_of_the_index_are_downloaded_and_no_others(hub):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
    files = {"config.json": b"{}", "model.safetensors.index.json": index}
    hub.repositories["mill/sharded"] = files | {f"{n}.safetensors": bytes([n]) for n in (1, 2, 3)}
    assert sorted(path.stem for path in locate("mill/sharded").glob("*.safetensors")) == ["1", "2"]


def test_a_repository_that_lacks_a_shard_is_refused(hub):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
    files = {"config.json": b"{}", "model.safetensors.index.json": index, "1.safetensors": b"1"}
    hub.repositories["mill/short"] = files
    with pytest.raises(RefusedError, match=r"2\.safetensors"):
        locate("mill/short")


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("mill/typo", None, "no such model. Check the spelling"),
        (
            "mill/gated",
            ["config.json", "model.safetensors"],
            "is gated. Accept its terms.*HF_TOKEN",
        ),
        ("mill/old", ["config.json", "pytorch_model.bin"], "only as a pickle"),
        ("mill/gguf", ["model.Q8_0.gguf"], "GGUF"),
        ("mill/lora", ["adapter_config.json"], "Give it to --adapter"),
    ],
)
def test_a_model_that_cannot_be_had_gets_a_message_that_says_what_to_do(hub, name, files, message):
    if files:
        hub.repositories[name] = dict.fromkeys(files, b"{}")
    with pytest.raises(RefusedError, match=message):
        locate(name)
    assert not any(path.endswith((".bin", ".gguf")) for path in hub.asked)


def test_offline_a_model_that_is_not_cached_is_refused(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(RefusedError, match=r"HF_HUB_OFFLINE is set.*Go online once"):
        locate("mill/tiny")
    assert hub.asked == []


def test_a_hub_that_is_down_is_not_mistaken_for_a_missing_model(hub):
    hub.status = 503
    with pytest.raises(RefusedError, match="cannot be reached"):
        locate("mill/tiny")


def test_a_cache_that_another_program_filled_serves_while_the_hub_is_down(hub):
    folder = locate("mill/tiny")
    for note in (folder.parents[1] / ".no_exist" / COMMIT).iterdir():
        note.unlink()
    hub.status = 503
    assert locate("mill/tiny") == folder


def test_an_adapter_comes_from_the_hub_and_then_from_the_cache(hub, tiny_model, tmp_path):
    files = hub.repositories["mill/lora"] = contents(write_adapter(tmp_path / "a", tiny_model))
    assert contents(locate_adapter("mill/lora")) == files
    hub.status = 503
    assert contents(locate_adapter("mill/lora")) == files


def test_pickles_in_a_folder_are_refused(tmp_path):
    for name in ("config.json", "pytorch_model.bin", "adapter_config.json", "adapter_model.bin"):
        (tmp_path / name).write_text("{}")
    for find in (locate, locate_adapter):
        with pytest.raises(RefusedError, match="only as a pickle"):
            find(tmp_path)


@pytest.mark.parametrize("given", ["", "./models/tiny", r"C:\models\tiny", "a/b/c", "x" * 5000])
def test_a_missing_folder_is_not_looked_for_on_the_hub(hub, given):
    with pytest.raises(RefusedError, match="There is no folder"):
        locate(given)
    assert hub.asked == []
