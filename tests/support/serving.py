"""A real `rowmill serve` in a child process, and plain ways to talk to it."""

import http.client
import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
PATIENCE = 120


def eventually(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} never came true"
        time.sleep(0.02)
    return value


def read_all(connection):
    with connection:
        return b"".join(iter(lambda: connection.recv(65536), b""))


def http_bytes(path, body):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


class Server:
    def __init__(self, process, model):
        self.process = process
        self.model = str(model)
        self.log = ""
        self.headers = {}
        self._listener = threading.Thread(target=self._keep_log, daemon=True)
        self._listener.start()
        eventually(lambda: "Serving " in self.log or not self._listener.is_alive(), "the start")
        assert "Serving " in self.log, self.log
        self.port = int(re.search(r"Serving .* on https?://\S+:(\d+)", self.log)[1])
        tcp = re.search(r"(?:tcp|tls)://\S+:(\d+)", self.log)
        self.tcp_port = tcp and int(tcp[1])
        self.url = f"http://{HOST}:{self.port}"

    def _keep_log(self):
        with self.process.stderr as lines:
            for line in lines:
                self.log += line

    def wait(self):
        """Its exit status, once its log is complete."""
        status = self.process.wait(PATIENCE)
        self._listener.join(PATIENCE)
        return status

    def call(self, method, path, body=None, headers=None):
        """The status, and the body: decoded, if it is JSON."""
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE)) as connection:
            connection.request(method, path, body, self.headers if headers is None else headers)
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, json.loads(text) if is_json else text

    def get(self, path, headers=None):
        return self.call("GET", path, headers=headers)

    def post(self, path, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.call("POST", path, data, headers)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels, or None if there is none."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def connect(self, data=b"", *, tcp=False):
        connection = socket.create_connection((HOST, self.tcp_port if tcp else self.port), PATIENCE)
        connection.sendall(data)
        return connection

    def tcp(self, text):
        connection = self.connect(text if isinstance(text, bytes) else text.encode(), tcp=True)
        connection.shutdown(socket.SHUT_WR)
        return read_all(connection).decode()

    def settle(self):
        """Wait until nothing runs or waits, and no page is held."""
        names = ("in_flight_sequences", "running_sequences", "queue_sequences", "cache_held_pages")
        eventually(lambda: not any(self.metric(f"rowmill_{name}") for name in names), "idleness")


@contextmanager
def running_server(model, *flags, program=("-m", "rowmill")):
    """On loopback and a free port, with one thread. Later flags replace these."""
    usual = ["--model", model, "--port", 0, "--threads", 1]
    if "--devices" not in flags:
        usual += ["--devices", "cpu"]
    command = [sys.executable, *map(str, [*program, "serve", *usual, *flags])]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8", errors="replace")
    try:
        yield Server(process, model)
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
