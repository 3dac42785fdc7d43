"""A stand-in for the Hub on loopback."""

import hashlib
import json
import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

COMMIT, LATER = "c" * 40, "d" * 40


class Handler(BaseHTTPRequestHandler):
    """Every repository has two commits, whose files differ by the server's `changes`."""

    def do_GET(self):
        hub = self.server
        hub.asked.append(self.path)
        steps = self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:]
        name, (verb, revision, *file) = "/".join(steps[:2]), steps[2:] or ("revision", "main")
        revision = unquote(revision)
        known = (commit for commit in (COMMIT, LATER) if commit.startswith(revision))
        self.commit = hub.forced_commit or hub.refs.get(revision) or next(known, None)
        files = hub.repositories.get(name, {}) | (hub.changes if self.commit == LATER else {})
        if status := hub.status or hub.failures.pop((self.command, verb), None):
            self.reply(status)
        elif name not in hub.repositories:
            self.reply(401, code="RepoNotFound")
        elif not self.commit:
            self.reply(404, code="RevisionNotFound")
        elif verb == "revision":
            listing = {
                "id": name,
                "sha": self.commit,
                "siblings": [{"rfilename": f} for f in files],
            }
            hub.refs |= hub.moves
            self.reply(200, json.dumps(listing).encode())
        elif verb == "tree":
            tree = [{"type": "file", "path": f, "size": len(files[f]), "oid": f} for f in files]
            self.reply(200, json.dumps(tree).encode())
        elif "gated" in name:
            self.reply(401, code="GatedRepo")
        elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.reply(206, files["/".join(file)][int(span[1]) : int(span[2]) + 1])
        else:
            self.reply(200, files["/".join(file)])

    do_HEAD = do_GET

    def reply(self, status, body=b"", code=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", self.commit or "")
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        if code:
            self.send_header("X-Error-Code", code)
        if status == 429:
            self.send_header("Retry-After", "7")
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def loopback_only(host, *rest, resolve=socket.getaddrinfo, **options):
    if host != "127.0.0.1":
        pytest.fail(f"{host} was about to be contacted")
    return resolve(host, *rest, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stand_in_hub(tiny_model, tmp_path, monkeypatch):
    """For a fixture to yield from."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.waits, server.status, server.forced_commit = [], [], None, None
    server.sent = 0  # bytes
    server.refs = {"main": COMMIT, "refs/pr/1": LATER}
    server.moves = {}  # refs that change once a listing has been made
    server.failures = {}  # by method and route, a status that is given once
    server.changes = {"model.safetensors": b"later", "adapter_model.safetensors": b"later"}
    monkeypatch.setattr(time, "sleep", server.waits.append)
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
