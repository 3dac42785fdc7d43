"""llama.cpp's llama-server at Q8_0, on loopback, with flash attention and an fp16 cache."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from peers.job import Job, Outcome, Tokens, peak_bytes, serve, timed

LLAMA_CPP_PYTHON = "0.3.38"  # its source distribution carries llama.cpp
VERSION = f"from llama-cpp-python {LLAMA_CPP_PYTHON}"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
GREEDY = {"samplers": ["top_k"], "top_k": 1}
CLASSIFY_SLOTS = 16


class Client:
    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        with OPENER.open(request) as response:
            return json.load(response)

    def complete(self, prompt: Tokens, new: int, **options: object) -> list[Tokens]:
        body = {"prompt": prompt, "n_predict": new, "ignore_eos": True, "cache_prompt": True}
        body |= {"return_tokens": True, "response_fields": ["tokens"], **options}
        reply = self.call("/completion", body)
        return [one["tokens"] for one in (reply if isinstance(reply, list) else [reply])]


def cache_flags(job: Job) -> list[object]:
    """Slots that share a prefix are quicker with one unified cache, and others with their own."""
    longest = max(map(len, job.prompts)) + job.new_tokens
    each = longest + 256 - longest % 256
    if job.kind == "classify":
        return ["-kvu", "-np", CLASSIFY_SLOTS, "-c", each * CLASSIFY_SLOTS]
    if job.kind == "samples":
        return ["-kvu", "-np", job.n, "-c", each + job.n * job.new_tokens]
    slots = len(job.prompts) if job.kind == "concurrent" else 1
    return ["-no-kvu", "-np", slots, "-c", each * slots]


@contextlib.contextmanager
def server(job: Job) -> Iterator[Client]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [job.program, "-m", job.model, "--host", "127.0.0.1", "--port", port, "--offline"]
    command += ["-t", job.threads, "-tb", job.threads, "-fa", "on", "-ub", 512, *cache_flags(job)]
    command += ["--cache-ram", 0, "--fit", "off", "--threads-http", 72]
    client = Client(port)
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            while not healthy(client):
                if process.poll() is not None:
                    raise RuntimeError(f"llama-server exited with status {process.returncode}.")
                time.sleep(0.05)
            yield client
        finally:
            process.kill()


def healthy(client: Client) -> bool:
    try:
        client.call("/health")
    except OSError:
        return False
    return True


def classify(client: Client, job: Job) -> tuple[list[Tokens], float]:
    options = {**GREEDY, "logit_bias": [[token, 100] for token in job.label_ids]}

    def label(row: int) -> Tokens:
        return client.complete(job.prompts[row], 1, **options)[0]

    def prime(slot: int) -> None:  # a full run pays this once, so a subset should not
        client.complete(job.prompts[0][: job.shared], 1, id_slot=slot, **options)

    with ThreadPoolExecutor(CLASSIFY_SLOTS) as pool:
        list(pool.map(prime, range(CLASSIFY_SLOTS)))
        return timed(lambda: list(pool.map(label, job.rows())))


def complete(client: Client, job: Job) -> tuple[list[Tokens], float]:
    options = GREEDY
    if job.temperature:
        options = {"samplers": ["temperature"], "temperature": job.temperature, "n_cmpl": job.n}

    def answer(prompt: Tokens) -> list[Tokens]:
        return client.complete(prompt, job.new_tokens, **options)

    client.complete(job.prompts[0][-4:], 2, **GREEDY)
    # Slots don't share a document, so its questions take turns in one.
    with ThreadPoolExecutor(len(job.prompts) if job.kind == "concurrent" else 1) as pool:
        return timed(lambda: [out for outs in pool.map(answer, job.prompts) for out in outs])


def run(job: Job) -> Outcome:
    with server(job) as client:
        outputs, seconds = (classify if job.kind == "classify" else complete)(client, job)
    peak = peak_bytes(own=False)
    if job.kind == "classify":
        labels = [job.labels[job.label_ids.index(token)] for (token,) in outputs]
        return Outcome(seconds, job.rows(), VERSION, peak, labels=labels)
    return Outcome(seconds, job.rows(), VERSION, peak, outputs=outputs)


if __name__ == "__main__":
    serve(run)
