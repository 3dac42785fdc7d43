"""The gap between streamed tokens while long prompts arrive, with prefill split off and without.

Every layout gets the same cores, and the layouts take turns within each round. A few clients
stream without a pause. Long prompts that share no prefix arrive at fixed times.
"""

import argparse
import asyncio
import json
import statistics
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import count, pairwise
from pathlib import Path

from live_server import HOST, exchange, live_prompt_engine, live_server, parse, post

from rowmill.executors.cores import usable_cores
from rowmill.models.hub import locate
from rowmill.text.tokenizer import Tokenizer

ONE, TWO, SPLIT = "unsplit, one worker", "unsplit, two workers", "split, Prompt and Decoder"
STREAM_TOKENS = 200


@dataclass
class Figures:
    gaps: list[float] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)  # until each long prompt is answered
    seconds: float = 0.0
    moved_bytes: int = 0
    prompt_tokens: int = 0
    computed_tokens: int = 0  # of the prompts, by the server that streams


def completion(model: str, prompt: object, tokens: int, **more: object) -> bytes:
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    return post("/v1/completions", body | {"ignore_eos": True} | more)


async def stream(port: int, model: str, client: int, gaps: list[float]) -> None:
    """Until it is cancelled. With logprobs, a token that has no text still has an event."""
    for turn in count():
        reader, writer = await asyncio.open_connection(HOST, port)
        times: list[float] = []
        try:
            with closing(writer):
                prompt = f"Story {client}.{turn}: Once upon a time"
                writer.write(completion(model, prompt, STREAM_TOKENS, stream=True, logprobs=0))
                async for line in reader:
                    if line.startswith(b"data: {") and b'"tokens"' in line:
                        times.append(time.perf_counter())
        finally:
            gaps += [later - earlier for earlier, later in pairwise(times)]
        if len(times) != STREAM_TOKENS:
            raise RuntimeError(f"A stream had {len(times)} events for {STREAM_TOKENS} tokens.")


async def ask(port: int, model: str, prompt: list[int], delay: float) -> float:
    await asyncio.sleep(delay)
    started = time.perf_counter()
    status, [reply] = parse(await exchange(port, completion(model, prompt, 2)))
    if status != 200:
        raise RuntimeError(f"A long prompt failed: {reply}")
    return time.perf_counter() - started


async def load(port: int, prompts: list[list[int]], args: argparse.Namespace, to: Figures) -> None:
    await ask(port, args.model, prompts[0][4:8], 0)
    started = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        clients = range(args.streams)
        streams = [group.create_task(stream(port, args.model, c, to.gaps)) for c in clients]
        whole_time = group.create_task(asyncio.sleep(len(prompts) * args.interval))
        to.waits += await asyncio.gather(
            *(ask(port, args.model, p, (i + 0.2) * args.interval) for i, p in enumerate(prompts))
        )
        await whole_time
        for task in streams:
            task.cancel()
    to.seconds += time.perf_counter() - started


def measure(layout: str, prompts: list[list[int]], args: argparse.Namespace, to: Figures) -> None:
    half = ("--devices", "cpu", "--threads", max(1, args.cores // 2))
    with ExitStack() as stack:
        prompt = None
        flags: tuple[object, ...] = ("--devices", "cpu", "--threads", args.cores)
        if layout == TWO:
            flags = (*half, "--devices", "cpu")
        elif layout == SPLIT:
            prompt = stack.enter_context(live_prompt_engine(args.model, *half))
            flags = (*half, "--role", "decoder", "--link", f"{HOST}:{prompt.port}")
        server = stack.enter_context(live_server(args.model, *flags))
        asyncio.run(load(server.port, prompts, args, to))
        to.prompt_tokens += int(server.metric("rowmill_prompt_tokens_total"))
        to.computed_tokens += int(server.metric("rowmill_computed_prompt_tokens_total"))
        to.moved_bytes += json.loads(prompt.get("/health"))["sent_bytes"] if prompt else 0


def percentile_99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


def report(figures: dict[str, Figures]) -> None:
    print("| Layout | Gaps | Median, ms | 99th percentile, ms | Longest, ms ", end="")
    print("| Streamed tokens/s | Long prompt, median s | Moved, MB |\n" + "|---" * 8 + "|")
    for layout, f in figures.items():
        gaps = [1000 * gap for gap in f.gaps]
        print(
            f"| {layout} | {len(gaps):,} | {statistics.median(gaps):.1f} "
            f"| {percentile_99(gaps):.1f} | {max(gaps):.1f} | {len(gaps) / f.seconds:.1f} "
            f"| {statistics.median(f.waits):.2f} | {f.moved_bytes / 1e6:.1f} |"
        )
    split = figures[SPLIT]
    best = min(percentile_99(figures[layout].gaps) for layout in (ONE, TWO))
    ratio = percentile_99(split.gaps) / best
    print(f"\n99th percentile, split over the better unsplit: {ratio:.2f} (target: under 1)")
    print(
        f"Prompt tokens that the Decoder computed: {split.computed_tokens:,} of "
        f"{split.prompt_tokens:,} (target: 0)"
    )
    print(f"Bytes moved for each prompt token: {split.moved_bytes / split.prompt_tokens:,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help="the folder that holds gpl-3.txt")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--cores", type=int, default=usable_cores())
    add("--streams", type=int, default=4)
    add("--prompts", type=int, default=3, help="long ones, in each round")
    add("--prompt-tokens", type=int, default=1024)
    add("--interval", type=float, default=5.0, help="seconds between long prompts")
    add("--rounds", type=int, default=2)
    args = parser.parse_args()

    text = (args.data / "gpl-3.txt").read_text(encoding="utf-8")
    ids = list(Tokenizer(locate(args.model, weights=False)).encode(text))
    size = args.prompt_tokens
    if len(ids) < size * args.prompts:
        parser.error(f"the text has only {len(ids):,} tokens")
    prompts = [ids[index * size : (index + 1) * size] for index in range(args.prompts)]
    print(
        f"{args.model} on {args.cores} cores: {args.streams} streams, and a prompt of {size:,} "
        f"tokens every {args.interval:g} s.\n"
    )
    figures = {layout: Figures() for layout in (ONE, TWO, SPLIT)}
    for _ in range(args.rounds):
        for layout, totals in figures.items():
            measure(layout, prompts, args, totals)
    report(figures)


if __name__ == "__main__":
    main()
