"""The `concurrent` workload: through real sockets, on the bare engine, and on a pipeline.

The contenders take turns within each round. Each starts afresh, is warmed up on another prompt,
and so has a cold cache. The clients run on the same cores as the server.

With --fairness, it times short requests that come while three long prompts are being computed.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from data_files import reviews
from interleaving import interleave
from live_server import exchange, live_server, parse, post

import rowmill
from rowmill.executors.cores import usable_cores

WORKLOAD = json.loads(Path(__file__).with_name("workloads.json").read_text())["concurrent"]
WARM_UP = "Warming up"
ROUTES = ("HTTP", "HTTP, streamed", "TCP")
ENGINE, PIPELINE = "engine, no server", "Transformers pipeline"
LEAST_SHARE_OF_ENGINE = 0.9
LEAST_TIMES_PIPELINE = 30
LONG_PROMPTS, LONG_TOKENS, SHORT_TOKENS = 3, 2000, 5
LONG_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the long prompts do not fit GPT-2's context
PAUSE_SECONDS = 1.0  # before each short request
MOST_SHARE_OF_LONG = 0.1


@dataclass(frozen=True)
class Job:
    model: str
    prompts: list[str]
    new_tokens: int
    threads: int


@dataclass(frozen=True)
class Run:
    tokens: float  # as counted by whoever made them
    seconds: float
    texts: list[str]
    path: str  # which code ran


def on_engine(job: Job) -> Run:
    with rowmill.LLM(job.model, devices=["cpu"], threads=job.threads) as llm:
        llm.generate([WARM_UP], raw=True, max_new_tokens=2)
        started = time.perf_counter()
        results = llm.generate(
            job.prompts, raw=True, min_new_tokens=job.new_tokens, max_new_tokens=job.new_tokens
        )
        seconds = time.perf_counter() - started
    tokens = sum(len(result.token_ids) for result in results)
    return Run(tokens, seconds, [result.text for result in results], llm.backend)


def on_server(job: Job, route: str) -> Run:
    count = job.new_tokens
    flags = ["--devices", "cpu", "--threads", job.threads]
    flags += ["--min-new-tokens", count, "--max-new-tokens", count]
    body = {"temperature": 0, "min_tokens": count, "max_tokens": count, "stream": route != "HTTP"}
    with live_server(job.model, *flags) as server:

        async def ask(prompt: str) -> bytes:
            if route == "TCP":  # no half-close: the request ends by silence, as a Java client's
                return await exchange(server.tcp_port, prompt.encode())
            return await exchange(server.port, post("/v1/completions", body | {"prompt": prompt}))

        async def ask_all() -> list[bytes]:
            return await asyncio.gather(*map(ask, job.prompts))

        warm_up = post("/v1/completions", {"prompt": WARM_UP, "max_tokens": 2})
        asyncio.run(exchange(server.port, warm_up))
        before = server.metric("rowmill_output_tokens_total")
        started = time.perf_counter()
        replies = asyncio.run(ask_all())
        seconds = time.perf_counter() - started
        tokens = server.metric("rowmill_output_tokens_total") - before
        backend = server.backend()
    if route == "TCP":
        texts = [r.decode().removeprefix(p) for p, r in zip(job.prompts, replies, strict=True)]
    else:
        texts = ["".join(part["choices"][0]["text"] for part in parse(r)[1]) for r in replies]
    return Run(tokens, seconds, texts, backend)


def on_pipeline(job: Job) -> Run:
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    import torch
    import transformers

    torch.set_num_threads(job.threads)
    pipeline: Any = transformers.pipeline(
        "text-generation", model=job.model, dtype=torch.float32, device="cpu"
    )

    def answer(prompt: str, count: int) -> int:
        limits = {"min_new_tokens": count, "max_new_tokens": count}
        (output,) = pipeline(prompt, do_sample=False, return_tensors=True, **limits)
        return len(output["generated_token_ids"]) - len(pipeline.tokenizer.encode(prompt))

    answer(WARM_UP, 2)
    started = time.perf_counter()
    tokens = sum(answer(prompt, job.new_tokens) for prompt in job.prompts)
    path = f"Transformers {transformers.__version__}, float32, {len(job.prompts)} of the prompts"
    return Run(tokens, time.perf_counter() - started, [], path)


def run_alone(name: str, contender: Callable[[Job], Run], job: Job) -> Run:
    """In a process of its own, so that no idle thread pool spins beside the next contender."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        run = process.submit(contender, job).result()
    wanted = len(job.prompts) * job.new_tokens
    if run.tokens != wanted:
        raise SystemExit(f"{name} made {run.tokens:g} tokens, not {wanted}.")
    print(f"{name}: {run.seconds:.2f} s ({run.path})", file=sys.stderr)
    return run


def measure(job: Job, subset: int, rounds: int) -> dict[str, list[Run]]:
    contenders = {ENGINE: partial(run_alone, ENGINE, on_engine, job)}
    for route in ROUTES:
        contenders[route] = partial(run_alone, route, partial(on_server, route=route), job)
    few = replace(job, prompts=job.prompts[:subset])
    contenders[PIPELINE] = partial(run_alone, PIPELINE, on_pipeline, few)
    return interleave(contenders, rounds)


def report(runs: dict[str, list[Run]]) -> bool:
    rates = {name: [run.tokens / run.seconds for run in done] for name, done in runs.items()}
    median = {name: statistics.median(values) for name, values in rates.items()}
    print(
        f"{'':22}{'tokens/s':>9}{'range':>16}{'of engine':>11}{'x pipeline':>12}{'same text':>11}"
    )
    met = True
    for name, values in rates.items():
        line = f"{name:22}{median[name]:9.1f}{f'{min(values):.1f}-{max(values):.1f}':>16}"
        if name in ROUTES:
            share, times = median[name] / median[ENGINE], median[name] / median[PIPELINE]
            expected = runs[ENGINE][0].texts
            same = min(sum(map(str.__eq__, run.texts, expected)) for run in runs[name])
            line += f"{share:11.1%}{times:12.1f}{f'{same}/{len(expected)}':>11}"
            passed = share >= LEAST_SHARE_OF_ENGINE and times >= LEAST_TIMES_PIPELINE
            line += "" if passed and same == len(expected) else "  MISSED"
            met &= passed and same == len(expected)
        print(line)
    print(
        f"{'target, at least':47}{LEAST_SHARE_OF_ENGINE:11.1%}{LEAST_TIMES_PIPELINE:12}{'all':>11}"
    )
    return met


def fairness(model: str, threads: int) -> bool:
    """Each request asks for one token, so its time is its wait for the first."""
    draw = random.Random(0).choices

    async def timed(port: int, length: int) -> float:
        body = {"prompt": draw(range(1000, 10_000), k=length), "max_tokens": 1}
        started = time.perf_counter()
        status, replies = parse(await exchange(port, post("/v1/completions", body)))
        if status != 200:
            raise SystemExit(f"A request got the status {status}: {replies}")
        return time.perf_counter() - started

    async def contend(port: int) -> tuple[float, float, list[float]]:
        await timed(port, SHORT_TOKENS)  # warms up
        alone, waits = await timed(port, SHORT_TOKENS), []
        long = asyncio.gather(*(timed(port, LONG_TOKENS) for _ in range(LONG_PROMPTS)))
        await asyncio.sleep(PAUSE_SECONDS / 10)
        while not waits or not long.done():
            waits.append(await timed(port, SHORT_TOKENS))
            await asyncio.wait([long], timeout=PAUSE_SECONDS)
        return alone, max(long.result()), waits

    with live_server(model, "--devices", "cpu", "--threads", threads) as server:
        alone, long, waits = asyncio.run(contend(server.port))
        backend = server.backend()
    median, worst = statistics.median(waits), max(waits)
    met = worst < MOST_SHARE_OF_LONG * long
    print(
        f"{model}, {backend}, {threads} threads.\n"
        f"{LONG_PROMPTS} prompts of {LONG_TOKENS:,} tokens took {long:.2f} s. "
        f"One of {SHORT_TOKENS} takes {alone:.2f} s alone.\n"
        f"{len(waits)} of those beside them took {median:.2f} s at the median "
        f"({median / long:.1%}), and {worst:.2f} s at most ({worst / long:.1%}).\n"
        f"Target: under {MOST_SHARE_OF_LONG:.0%}.{'' if met else ' MISSED'}"
    )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    case = parser.add_mutually_exclusive_group(required=True)
    case.add_argument("--data", type=Path, help="the folder of reviews-1000.jsonl")
    case.add_argument("--fairness", action="store_true", help="short requests beside long ones")
    add("--model", help=f"default: {WORKLOAD['model']}, or {LONG_MODEL} with --fairness")
    add("--requests", type=int, default=WORKLOAD["requests"])
    add("--new-tokens", type=int, default=WORKLOAD["new_tokens"])
    add("--pipeline-requests", type=int, default=2, help="it takes one at a time, so few will do")
    add("--threads", type=int, default=usable_cores())
    add("--rounds", type=int, default=2)
    args = parser.parse_args()
    if args.fairness:
        return 0 if fairness(args.model or LONG_MODEL, args.threads) else 1
    model = args.model or WORKLOAD["model"]
    job = Job(model, reviews(args.data)[: args.requests], args.new_tokens, args.threads)
    runs = measure(job, args.pipeline_requests, args.rounds)
    print(
        f"{job.model}: {len(job.prompts)} clients at once, {job.new_tokens} new tokens each, "
        f"{job.threads} threads, median of {args.rounds} rounds.\n"
        f"rowmill: {runs[ENGINE][0].path}. Pipeline: {runs[PIPELINE][0].path}."
    )
    return 0 if report(runs) else 1


if __name__ == "__main__":
    sys.exit(main())
