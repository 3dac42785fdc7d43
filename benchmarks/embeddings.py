"""`rowmill embed` beside sentence-transformers, and beside ONNX Runtime in int8.

rowmill runs as a command, from a CSV file to Parquet. The peers run in this process, from a list
to an array, each with the fastest of its settings in a short trial. No clock includes loading.
They need: pip install sentence-transformers onnxruntime
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from data_files import REVIEWS, read_rows
from interleaving import interleave
from tokenizers import Tokenizer

from rowmill.executors.cores import usable_cores
from rowmill.models.hub import locate
from rowmill.models.kinds import DEFAULT_EMBEDDING_MODEL as MODEL

ONNX_MODEL, ONNX_FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
MAX_TOKENS = 256  # the model's max_seq_length
BATCHES = (32, 64, 128)
TRIAL_ROWS = 256
OURS, TORCH, ONNX = "rowmill", "sentence-transformers", "ONNX Runtime int8"
LEAST_RATIO = {TORCH: 3.0, ONNX: 1.0}
LEAST_COSINE = 0.999

Embed = Callable[[list[str]], np.ndarray]
Settings = Iterator[tuple[str, Embed]]


@dataclass(frozen=True)
class Run:
    vectors: np.ndarray
    seconds: float
    cpu_seconds: float


def in_batches(
    tokenizer: Tokenizer, embed: Callable[..., np.ndarray], size: int, lanes: int, texts: list[str]
) -> np.ndarray:
    """Sorted by their count of tokens, so that almost nothing is padding."""
    ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order = np.argsort([len(each) for each in ids], kind="stable")

    def one(rows: np.ndarray) -> np.ndarray:
        return embed([texts[row] for row in rows], [ids[row] for row in rows])

    batches = [order[at : at + size] for at in range(0, len(order), size)]
    with ThreadPoolExecutor(lanes) as pool:
        found = list((pool.map if lanes > 1 else map)(one, batches))
    return np.concatenate(found)[np.argsort(order)]


def torch_settings(tokenizer: Tokenizer, threads: int) -> Settings:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(str(locate(MODEL)), device="cpu")

    def embed(texts: list[str], _: object) -> np.ndarray:
        return model.encode(texts, batch_size=len(texts))

    for size in BATCHES:
        yield f"batches of {size}", partial(in_batches, tokenizer, embed, size, 1)


def onnx_settings(tokenizer: Tokenizer, threads: int) -> Settings:
    """The threads either share each batch, or take a batch each."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    onnxruntime.disable_telemetry_events()
    path = hf_hub_download(ONNX_MODEL, ONNX_FILE)

    def embed(session: Any, _: object, ids: list[list[int]]) -> np.ndarray:
        tokens = np.array([each + [0] * (len(ids[-1]) - len(each)) for each in ids])
        mask = (tokens != 0).astype(np.int64)
        feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
        sums = np.einsum("bt,bth->bh", mask.astype(np.float32), session.run(None, feed)[0])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    for lanes in sorted({1, threads}):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads // lanes
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        for size in (8, 16, *BATCHES):
            run = partial(in_batches, tokenizer, partial(embed, session), size, lanes)
            yield f"batches of {size}, {lanes} at a time", run


def timed(embed: Embed, texts: list[str]) -> Run:
    began, cpu = time.perf_counter(), time.process_time()
    return Run(embed(texts), time.perf_counter() - began, time.process_time() - cpu)


def fastest(settings: Settings, trial: list[str], clock: str) -> tuple[str, Embed]:
    """By the better of two tries, since the first also warms up."""
    known, best = dict(settings), dict[str, float]()
    for _, name in product(range(2), known):
        best[name] = min(best.get(name, np.inf), getattr(timed(known[name], trial), clock))
    name = min(best, key=best.__getitem__)
    return name, known[name]


def command(source: Path, field: str, rows: int, threads: int) -> Run:
    """Its CPU time is that of all its processes, from start to exit."""

    def children_cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with tempfile.TemporaryDirectory() as folder:
        output, report = Path(folder, "out.parquet"), Path(folder, "report.json")
        words = [sys.executable, "-m", "rowmill", "embed", source, "-o", output, "--limit", rows]
        words += ["--text-field", field, "--devices", "cpu", "--threads", threads]
        before = children_cpu()
        done = subprocess.run([*map(str, words), "--report", report], capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode())
        vectors = np.stack(pq.read_table(output)["embedding"].to_numpy())
        seconds = json.loads(report.read_text())["inference_seconds"]
        return Run(vectors, seconds, children_cpu() - before)


def cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds tasks/ and reviews-1000.jsonl")
    add("--reviews", action="store_true", help="embed the reviews, whose texts are longer")
    add("--rows", type=int, default=10_000)
    add("--rounds", type=int, default=2)
    add("--threads", type=int, default=usable_cores())
    add("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    args = parser.parse_args()
    clock = "cpu_seconds" if args.cpu_time else "seconds"
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "RAYON_NUM_THREADS": str(args.threads)}
    source, field = args.data / "tasks" / "topics-10000.csv", "text"
    if args.reviews:
        source, field = args.data / REVIEWS, "review"
    texts = [row[field] for row in read_rows(source, args.rows)]

    tokenizer = Tokenizer.from_file(str(locate(MODEL) / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    by_length = sorted(texts, key=lambda text: len(tokenizer.encode(text)))
    trial = by_length[max(0, len(texts) - TRIAL_ROWS) // 2 :][:TRIAL_ROWS]
    chosen = {
        name: fastest(settings(tokenizer, args.threads), trial, clock)
        for name, settings in ((TORCH, torch_settings), (ONNX, onnx_settings))
    }
    command(source, field, 1, args.threads)  # packs the weights
    start_up = command(source, field, 1, args.threads).cpu_seconds

    def ours() -> Run:
        run = command(source, field, len(texts), args.threads)
        return Run(run.vectors, run.seconds, run.cpu_seconds - start_up)

    engines = {OURS: ours} | {name: partial(timed, e, texts) for name, (_, e) in chosen.items()}
    runs = interleave(engines, args.rounds)

    print(f"{len(texts):,} rows of {source.name}, threads: {args.threads}, clock: {clock}\n")
    print("| Engine | Rows a second (each round) | rowmill's lead | Least cosine | Mean cosine |")
    print("|---|---|---|---|---|")
    rates = {
        name: np.array([len(texts) / getattr(run, clock) for run in own])
        for name, own in runs.items()
    }
    misses = []
    for name, own in runs.items():
        lead = median(rates[OURS] / rates[name])
        agreement = cosines(own[0].vectors, runs[TORCH][0].vectors)
        label = f"{name}, {chosen[name][0]}" if name in chosen else name
        each_round = ", ".join(f"{rate:,.0f}" for rate in rates[name])
        print(
            f"| {label} | {median(rates[name]):,.0f} ({each_round}) "
            f"| {lead:.2f} | {agreement.min():.5f} | {agreement.mean():.5f} |"
        )
        if lead < LEAST_RATIO.get(name, 0):
            misses.append(f"The lead over {name} is under {LEAST_RATIO[name]:g}.")
        if name == OURS and not agreement.min() >= LEAST_COSINE:
            misses.append(f"{(agreement < LEAST_COSINE).sum()} cosines are under {LEAST_COSINE}.")
    print("", *misses, sep="\n")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
