"""Prompt engines in processes of their own, and a relay that can spoil what crosses a link."""

import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import asdict

import numpy as np

from rowmill.cluster import LLMClusterInfo, LLMEngine, LLMReq, LLMRole

HOST = "127.0.0.1"
OPTIONS = {"devices": "cpu", "threads": "1", "cache_memory": "4MB"}


@contextmanager
def running(role, model, cluster_id=1, batch_mode="auto", config=None, **options):
    """An LLMEngine in this process, and its model. A Prompt engine listens on a free port."""
    with LLMEngine(role, cluster_id, batch_mode) as engine:
        llm_model = engine.add_model([str(model)], OPTIONS | options, config)
        engine.init({"listen": f"{HOST}:0"} if role is LLMRole.Prompt else None)
        yield engine, llm_model


def prompt_cluster(cluster_id, port, host=HOST):
    info = LLMClusterInfo(LLMRole.Prompt, cluster_id)
    info.append_local_ip_info((HOST, 0))
    info.append_remote_ip_info((host, port))
    return info


def held_pages(engine):
    status = engine.fetch_status()
    return status.num_total_blocks - status.num_free_blocks


def new_request(cluster_id, prompt):
    return LLMReq(cluster_id, LLMReq.next_req_id(), len(prompt))


def next_token(model, req, tokens):
    return int(model.predict(req, [np.array(tokens)])[0][0])


def decode(model, req, first, count):
    tokens = [first]
    while len(tokens) < count:
        tokens.append(next_token(model, req, tokens[-1:]))
    return tuple(tokens)


@contextmanager
def dead_port():
    """A port of ours that refuses connections."""
    with socket.socket() as port:
        port.bind((HOST, 0))
        yield port.getsockname()[1]


class PromptProcess:
    """Takes a line of JSON for each prompt, and answers with a line."""

    def __init__(self, model, cluster_id, options):
        self.cluster_id = cluster_id
        command = [sys.executable, __file__, str(model), str(cluster_id), json.dumps(options)]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def ask(self, req=None, prompt=None):
        """Its port and held pages, and the token that follows `prompt`."""
        print(json.dumps([req and asdict(req), prompt]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


class Relay:
    """Stands between two engines. `spoil` maps the bytes of each reply to those to pass on.

    With `waits`, it gathers each reply whole for `spoil`. That would stall a TLS handshake, so
    without it, bytes pass on as they come, unspoiled.
    """

    def __init__(self, port, waits=True):
        self._waits = waits
        self.spoil = lambda reply: reply
        self.heard = b""
        self._target = port
        self._socket = socket.create_server((HOST, 0))
        self.port = self._socket.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._socket.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection((HOST, self._target)) as server:
            threading.Thread(target=self._forward, args=(client, server), daemon=True).start()
            pieces = iter(lambda: server.recv(65536), b"")
            for piece in [self.spoil(b"".join(pieces))] if self._waits else pieces:
                client.sendall(piece)
            client.shutdown(socket.SHUT_RDWR)

    def _forward(self, client, server):
        with suppress(OSError):
            while data := client.recv(65536):
                self.heard += data
                server.sendall(data)


def cut_pages_short(reply):
    return reply[:-1000] if len(reply) > 4000 else reply


if __name__ == "__main__":
    folder, number, given = sys.argv[1:]
    with running(LLMRole.Prompt, folder, int(number), **json.loads(given)) as (own, own_model):
        for line in sys.stdin:
            fields, ids = json.loads(line)
            token = fields and next_token(own_model, LLMReq(**fields), ids)
            answer = {"port": own.address.port, "held": held_pages(own), "token": token}
            print(json.dumps(answer), flush=True)
