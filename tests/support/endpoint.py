"""An OpenAI-compatible server on loopback that answers by rule, and fails as it is told to."""

import json
import math
import random
import socket
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rowmill.executors.mock_json import example

MODEL = "stand-in"
DROP = object()  # closes the connection with no reply
CUT = object()  # closes it in the middle of one


@dataclass(frozen=True)
class Canned:
    status: int
    body: object = "It failed"  # bytes, the JSON itself, or an error's message
    headers: dict = field(default_factory=dict)


FAULTS = (
    Canned(429, "Slow down", {"retry-after-ms": "5"}),
    Canned(500),
    Canned(502, b"<html>Bad gateway</html>"),
    Canned(503),
    Canned(200, b'{"choices": [{"mess'),
    Canned(200, {"choices": []}),
    Canned(200, {"error": {"message": "The provider failed", "code": 502}}),
    DROP,
    CUT,
)


def at_random(share, seed=0):
    draws = random.Random(seed)
    return lambda call: draws.choice(FAULTS) if draws.random() < share else None


@dataclass
class Received:
    path: str
    headers: dict
    body: dict
    at: float
    beside: int  # calls in flight when it came, itself included
    answered: bool = False

    @property
    def text(self):
        if "messages" in self.body:
            return str(self.body["messages"][-1]["content"])
        return str(self.body.get("prompt") or self.body.get("input") or "")

    @property
    def is_row(self):
        return bool(self.body) and "Is snow white?" not in self.text


class StandIn(ThreadingHTTPServer):
    """A label is the first that the last message holds. Other output is that message in capitals.

    `fault` is given each Received, and returns a Canned, DROP, CUT or None.
    """

    request_queue_size = 512

    def __init__(self, fault=None, *, logprobs=True, schemas=True, owner="tests", delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.fault = fault or (lambda call: None)
        self.logprobs, self.schemas, self.owner, self.delay = logprobs, schemas, owner, delay
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.calls = []
        self.lock = threading.Lock()
        self.in_flight = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client that stops leaves broken pipes."""

    @property
    def rows(self):
        return [call for call in self.calls if call.is_row]

    def answer(self, call):
        if call.path == "/v1/models":
            return {"data": [{"id": MODEL, "owned_by": self.owner}]}
        if call.path == "/v1/embeddings":
            given = call.body["input"]
            texts = enumerate([given] if isinstance(given, str) else given)
            return {"data": [{"index": i, "embedding": [len(t), 0.5]} for i, t in texts][::-1]}
        text, tokens = self._output(call)
        choice = {"finish_reason": "stop"}
        choice |= {"message": {"content": text}} if "messages" in call.body else {"text": text}
        if self.logprobs and call.body.get("logprobs"):
            choice["logprobs"] = {"content": tokens}
        return {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}

    def _output(self, call):
        wanted = call.body.get("response_format") if self.schemas else None
        if wanted is None:
            text = call.text.upper() + str(call.body.get("seed", ""))
            return text, [token(text, 1 / (1 + call.body.get("seed", 0) % 7))]
        schema = wanted["json_schema"]["schema"]
        if (labels := schema["properties"].get("answer", {}).get("enum")) is None:
            return json.dumps(example(schema)), []
        label = next((label for label in labels if label in call.text), labels[0])
        odds = {other: 0.1 / (len(labels) - 1) for other in labels} | {label: 0.4, "The": 0.5}
        tokens = [token('{"answer": "'), token(label, 0.4, odds), token('"}')]
        return "".join(each["token"] for each in tokens), tokens


def token(text, probability=1.0, others=None):
    listed = (others or {text: probability}).items()
    alternatives = [{"token": each, "logprob": math.log(share)} for each, share in listed]
    return {"token": text, "logprob": math.log(probability), "top_logprobs": alternatives}


def saying(text, **more):
    message = {"content": text} | more
    return Canned(200, {"choices": [{"message": message, "finish_reason": "stop"}]})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        with server.lock:
            server.in_flight += 1
            call = Received(self.path, dict(self.headers), body, time.monotonic(), server.in_flight)
            server.calls.append(call)
        reply = server.fault(call)
        if reply is None:
            time.sleep(server.delay)
            reply, call.answered = Canned(200, server.answer(call)), True
        with server.lock:
            server.in_flight -= 1
        if reply in (DROP, CUT):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{" * (reply is CUT))
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        data = {"error": {"message": reply.body}} if isinstance(reply.body, str) else reply.body
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(reply.status)
        for name, value in (reply.headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_CONNECT = do_POST
