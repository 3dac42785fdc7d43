"""Thousands of mixed requests on the real engine: a tenth leave early, and a tenth are malformed.

It must show no 500, no leaked page and flat memory. The cache is small, so that it has filled
before memory is first read, and so that pages are evicted throughout.
"""

import argparse
import asyncio
import json
import random
import re
import sys
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
from data_files import reviews
from live_server import HOST, LiveServer, exchange, live_server, parse, post

CHAT, TEXT, LABEL = "/v1/chat/completions", "/v1/completions", "/v1/classify"
RESPONSE = "/v1/responses"
PROMPT_CHARACTERS = 60
NEW_TOKENS = 6
PATIENCE = 300  # seconds after which a request counts as stalled
REPEATS = 40  # requests that are sent again, alone
MOST_GROWTH = 0.05  # of a process's memory, from two fifths of the way to the end
SCHEMA = {
    "type": "object",
    "properties": {"good": {"type": "boolean"}},
    "required": ["good"],
    "additionalProperties": False,
}
FUNCTION = {"name": "judge", "parameters": SCHEMA}
CALL_TOKENS = 24  # enough for a whole call
MALFORMED = [
    post(RESPONSE, {"input": "a", "previous_response_id": "resp_1"}),
    post(RESPONSE, {"input": "a", "tools": [{"type": "web_search"}]}),
    post(CHAT, {"messages": [{"role": "user", "content": "a"}], "tool_choice": "required"}),
    post(TEXT, {"prompt": "a", "guided_regex": "(a"}),
    post("/detokenize", {"tokens": [2**30]}),
    post(CHAT, b'{"messages": [{"role": '),
    post(CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
    post(CHAT, {"messages": [], "stream": True}),
    post(TEXT, b"\xff\xfe\xfd"),
    post(TEXT, b"[" * 20_000),
    post(TEXT, {"prompt": ""}),
    post(TEXT, {"prompt": [2**30]}),
    post(TEXT, {"prompt": "a", "n": 10**6}),
    post(TEXT, {"prompt": "a", "temperature": "hot"}),
    post(TEXT, {"prompt": "a", "model": "another"}),
    post(TEXT, {"prompt": "a", "typical_p": 0.5}),
    post(TEXT, {"prompt": "a", "response_format": {"type": "json_schema"}}),
    post(TEXT, {"prompt": "moss " * 200_000}),
    post(LABEL, {"input": "a", "labels": ["yes", "yes"]}),
    post("/v1/embeddings", {"input": "a"}),
    post(TEXT, b"").replace(b"Length: 0", b"Length: 99999999999"),
    b"Once upon a time\r\n\r\n",
]


@dataclass(frozen=True)
class Visit:
    kind: Literal["well-formed", "leaving", "malformed"]
    request: bytes
    tcp: bool = False
    stay: float = 0.0  # seconds, for one that leaves


def well_formed(draw: random.Random, text: str) -> Visit:
    chat = {"messages": [{"role": "user", "content": text}]}
    common = {
        "max_tokens": draw.randint(1, NEW_TOKENS),
        "seed": draw.getrandbits(32),
        "temperature": draw.choice([0, 1]),
        "stream": draw.random() < 0.5,
    }
    schema = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": SCHEMA}}
    tools = {"tools": [{"type": "function", "function": FUNCTION}]}
    response = {"input": text} | common
    response["max_output_tokens"] = response.pop("max_tokens")
    called = {"tools": [{"type": "function", **FUNCTION}], "tool_choice": "required"}
    scored = {"echo": True, "logprobs": 1, "max_tokens": draw.randint(0, 1)}
    choices = [
        post(CHAT, chat | common | tools),
        post(CHAT, chat | common | tools | {"tool_choice": "required", "max_tokens": CALL_TOKENS}),
        post(CHAT, chat | common | {"guided_choice": ["good", "bad"], "min_p": 0.1}),
        # A new grammar nearly every time, so that the compiled ones must be let go.
        post(TEXT, {"prompt": text, "guided_regex": f"[a-z ]+{draw.getrandbits(16)}"} | common),
        post(TEXT, {"prompt": text} | common | scored),
        post(RESPONSE, response),
        post(RESPONSE, response | called),
        post("/tokenize", draw.choice([chat, {"prompt": text}])),
        post(CHAT, chat | common),
        post(CHAT, chat | common | {"logprobs": True, "top_logprobs": 3, "stop": ["the", "."]}),
        post(CHAT, chat | common | {"response_format": schema}),
        post(TEXT, {"prompt": text} | common),
        post(TEXT, {"prompt": text, "n": 2, "top_p": 0.9, "frequency_penalty": 1} | common),
        post(LABEL, {"input": text, "labels": ["positive", "negative"]}),
        None,
    ]
    request = draw.choice(choices)
    return Visit("well-formed", request or text.encode(), tcp=request is None)


def leaving(draw: random.Random, text: str) -> Visit:
    body = {"prompt": text, "n": draw.choice([1, 3]), "max_tokens": 2000, "ignore_eos": True}
    whole, streamed = post(TEXT, body), post(TEXT, body | {"stream": True})
    endless = {"input": text, "max_output_tokens": 2000, "logit_bias": {"100": 100}, "stream": True}
    request = draw.choice([whole, whole, streamed, post(RESPONSE, endless), whole[:-9], None])
    return Visit("leaving", request or text.encode(), request is None, draw.uniform(0, 1))


def malformed(draw: random.Random, _: str) -> Visit:
    if draw.random() < 0.1:
        return Visit("malformed", draw.choice([b" \n", b"caf\xe9 au lait"]), tcp=True)
    return Visit("malformed", draw.choice(MALFORMED))


def plan(count: int, texts: list[str]) -> list[Visit]:
    draw = random.Random(0)
    makers = [leaving, malformed, *[well_formed] * 8]
    visits = [makers[i % 10](draw, draw.choice(texts)[:PROMPT_CHARACTERS]) for i in range(count)]
    draw.shuffle(visits)
    return visits


async def make(server: LiveServer, visit: Visit) -> tuple[str, object]:
    """How it ended, and its answer without what changes from call to call."""
    port = server.tcp_port if visit.tcp else server.port
    if visit.kind == "leaving":
        _, writer = await asyncio.open_connection(HOST, port)
        with closing(writer):
            writer.write(visit.request)
            await asyncio.sleep(visit.stay)
        return "left", None
    try:
        async with asyncio.timeout(PATIENCE):
            reply = await exchange(port, visit.request, half_close=visit.tcp)
    except OSError as error:
        return type(error).__name__, None
    if visit.tcp:
        if reply.startswith(b"rowmill: error: "):
            return "refused", None
        return "answered" if reply.startswith(visit.request.strip()) else "garbled", reply
    status, parts = parse(reply)
    if any(part.get("error") for part in parts):
        return "refused" if 400 <= status < 429 else f"error, status {status}", None
    last = parts[-1].get("response", parts[-1])
    answer = last.get("output") or last.get("tokens")
    if answer is None:
        rows = [row for part in parts for row in part.get("choices", part.get("data"))]
        answer = sorted(rows, key=lambda row: row["index"])
    return "answered", re.sub("_[0-9a-f]{24}", "", json.dumps(answer))


def memory(server: LiveServer) -> dict[str, float]:
    """Resident MB of the front, and of its workers."""
    front = psutil.Process(server.pid)
    workers = sum(child.memory_info().rss for child in front.children(recursive=True))
    return {"front": front.memory_info().rss / 1e6, "workers": workers / 1e6}


async def soak(server: LiveServer, visits: list[Visit], clients: int) -> bool:
    outcomes: Counter[tuple[str, str]] = Counter()
    answers: dict[Visit, object] = {}
    readings: list[dict[str, float]] = []  # after each tenth of the requests
    waiting, started = iter(visits), time.perf_counter()

    async def client() -> None:
        for visit in waiting:
            outcome, answer = await make(server, visit)
            outcomes[visit.kind, outcome] += 1
            if outcome == "answered":
                answers[visit] = answer
            if outcomes.total() * 10 >= len(visits) * (len(readings) + 1):
                readings.append(memory(server))
                sizes = ", ".join(f"{name} {size:.1f} MB" for name, size in readings[-1].items())
                seconds = time.perf_counter() - started
                print(f"{outcomes.total():6} requests, {seconds:5.0f} s: {sizes}")

    await asyncio.gather(*(client() for _ in range(clients)))
    sample = random.Random(0).sample(list(answers), min(REPEATS, len(answers)))
    changed = [visit for visit in sample if (await make(server, visit))[1] != answers[visit]]
    await asyncio.sleep(2)  # the last client to leave is noticed within a few steps

    print("; ".join(f"{n} {kind}: {outcome}" for (kind, outcome), n in sorted(outcomes.items())))
    cut = server.metric("rowmill_requests_total", status="499")
    print(f"The server saw {cut:g} clients leave before their answer was complete.")
    expected = {("well-formed", "answered"), ("leaving", "left"), ("malformed", "refused")}
    zeros = {
        "responses with status 500": server.metric("rowmill_requests_total", status="500"),
        "unexpected outcomes": sum(n for key, n in outcomes.items() if key not in expected),
        "pages still held": server.metric("rowmill_cache_held_pages"),
        "sequences still in flight": server.metric("rowmill_in_flight_sequences"),
        "connections still open": server.metric("rowmill_connections") - 1,  # this question's
        "worker restarts": server.metric("rowmill_worker_restarts_total"),
        f"answers that differ alone, of {len(sample)}": len(changed),
    }
    for name, value in zeros.items():
        print(f"{name:40}{value:8g}   target 0")
    settled, last = readings[3], readings[-1]
    growths = {name: last[name] / settled[name] - 1 for name in last}
    for name, growth in growths.items():
        print(f"{f'memory growth of the {name}':40}{growth:8.1%}   target under {MOST_GROWTH:.0%}")
    return not any(zeros.values()) and max(growths.values()) < MOST_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder of reviews-1000.jsonl")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--requests", type=int, default=5000)
    add("--clients", type=int, default=32, help="at once")
    add("--cache-memory", default="128MB", help="lower it for a smaller model, so that it fills")
    add("--threads", type=int)
    args = parser.parse_args()
    if args.requests < 10:
        parser.error("--requests must be at least 10")
    flags = ["--cache-memory", args.cache_memory, "--max-new-tokens", NEW_TOKENS]
    flags += ["--threads", args.threads] if args.threads else []
    visits = plan(args.requests, reviews(args.data))
    with live_server(args.model, *flags) as server:
        print(f"{args.model} on {server.backend()}")
        return 0 if asyncio.run(soak(server, visits, args.clients)) else 1


if __name__ == "__main__":
    sys.exit(main())
