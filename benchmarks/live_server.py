"""A real `rowmill serve` on loopback, and a client that takes little of the cores it shares."""

import asyncio
import http.client
import io
import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"


@dataclass(frozen=True)
class LiveServer:
    pid: int
    port: int
    tcp_port: int | None  # a Prompt engine has none

    def get(self, path: str) -> str:
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=60)) as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    def backend(self) -> str:
        """As its first worker describes it."""
        return str(json.loads(self.get("/health"))["workers"][0]["backend"])

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels. Raises KeyError for an unknown name."""
        families = text_string_to_metric_families(self.get("/metrics"))
        samples = [s for family in families for s in family.samples if s.name == name]
        if not samples:
            raise KeyError(name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def live_server(model: str, *flags: object) -> AbstractContextManager[LiveServer]:
    return _serve("--model", model, "--tcp-port", 0, "--drain-timeout", 0, *flags)


def live_prompt_engine(model: str, *flags: object) -> AbstractContextManager[LiveServer]:
    return _serve("--model", model, "--role", "prompt", *flags)


@contextmanager
def _serve(*flags: object) -> Iterator[LiveServer]:
    command = [sys.executable, "-m", "rowmill", "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            log = ""
            while not (ready := re.search(r"Serving .*:(\d+)\n", log)):
                if not (line := process.stderr.readline()):
                    raise SystemExit(f"The server did not start:\n{log}")
                log += line
            relay = threading.Thread(target=_relay_faults, args=(process.stderr,), daemon=True)
            relay.start()
            tcp = re.search(r"tcp://\S+:(\d+)", log[: ready.start()])
            yield LiveServer(process.pid, int(ready[1]), int(tcp[1]) if tcp else None)
        finally:
            process.terminate()
            process.wait()
        relay.join()


def _relay_faults(log: Iterator[str]) -> None:
    for line in log:
        if not line.startswith("Finishing"):
            print(f"server: {line}", end="", file=sys.stderr)


def post(path: str, body: object) -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


async def exchange(port: int, request: bytes, *, half_close: bool = False) -> bytes:
    """Send the bytes on a connection of their own, and read until the server closes it."""
    reader, writer = await asyncio.open_connection(HOST, port)
    with closing(writer):
        writer.write(request)
        if half_close:
            writer.write_eof()
        return await reader.read()


def parse(response: bytes) -> tuple[int, list[Any]]:
    """The status, and the JSON body or each event of a stream."""
    source: Any = SimpleNamespace(makefile=lambda _: io.BytesIO(response))
    parsed = http.client.HTTPResponse(source)
    parsed.begin()
    body = parsed.read()
    if body.startswith(b"event: "):
        return parsed.status, [json.loads(data) for data in re.findall(rb"\ndata: (.*)", body)]
    if not body.startswith(b"data: "):
        return parsed.status, [json.loads(body)]
    *events, last, _ = body.split(b"\n\n")
    if last != b"data: [DONE]":
        raise ValueError(f"A stream ended with {last!r}.")
    return parsed.status, [json.loads(event.removeprefix(b"data: ")) for event in events]
