"""This tree beside an earlier release, in turns: labels, start-up, `--mock` and the server.

    python benchmarks/beside_release.py --release CHECKOUT --data DATA_FOLDER

CHECKOUT has its kernels built into src/rowmill, and runs on this environment's libraries.
"""

import argparse
import compileall
import hashlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from checkouts import ROOT, environment
from interleaving import interleave
from mock_rows import write_distinct
from processes import running

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVER = """
import pathlib, sys, server_load as load
prompts = load.reviews(pathlib.Path(sys.argv[1]))[:50]
print(load.on_server(load.Job("openai-community/gpt2", prompts, 200, 2), "HTTP").seconds)
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    megabytes: float | None = None  # the peak of all its processes together
    digest: str | None = None  # of its output file


def run_job(words: list[str], tree: Path, *, as_released: bool = False) -> Run:
    """From command to exit. `as_released` gives this tree the first release's arithmetic."""
    if as_released and tree == ROOT:
        words = [*words, "--precision", "w8a16"]
    variables = environment(tree, tree / "benchmarks")
    with tempfile.TemporaryDirectory() as folder:
        output, peak = Path(folder, "out.jsonl"), 0
        started = time.perf_counter()
        with running("run", *words, "-o", output, env=variables) as job:
            while job.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, sum(p.memory_info().rss for p in (job, *job.children())))
                    job.wait(0.05 if time.perf_counter() - started < 3 else 1)
            seconds = time.perf_counter() - started
        with output.open("rb") as file:
            return Run(seconds, peak / 1e6, hashlib.file_digest(file, "sha256").hexdigest())


def run_server(data: Path, tree: Path) -> Run:
    """By the tree's own server_load.py."""
    command = [sys.executable, "-c", SERVER, str(data)]
    printed = subprocess.check_output(command, env=environment(tree, tree / "benchmarks"))
    return Run(float(printed.split()[-1]))


def compare(name: str, run: Callable[[Path], Run], release: Path, rounds: int) -> None:
    runs = interleave({"release": partial(run, release), "this tree": partial(run, ROOT)}, rounds)
    then, now = (statistics.median(run.seconds for run in own) for own in runs.values())
    digests = {run.digest for own in runs.values() for run in own if run.digest}
    same = f", {'the same' if len(digests) == 1 else 'other'} bytes" if digests else ""
    print(f"{name}: {then / now:.2f} of the release's speed{same}")
    for tree, own in runs.items():
        seconds = " ".join(f"{run.seconds:.2f}" for run in own)
        peak = max((run.megabytes for run in own if run.megabytes), default=None)
        print(f"  {tree}: {seconds} s" + (f", {peak:.0f} MB" if peak else ""), flush=True)


def main() -> None:
    names = ["start", "classify", "mock", "server"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--release", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    release = args.release.resolve()
    reviews = [str(args.data / "reviews-1000.jsonl"), "--model", MODEL]
    one_row = partial(run_job, [*reviews, "--limit", "1"])
    for tree in (release, ROOT):
        compileall.compile_dir(tree / "src", quiet=1)
        one_row(tree)  # these pack the weights
        one_row(tree, as_released=True)
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.jsonl")
        if "mock" in args.workloads:
            write_distinct(rows, 1_000_000)
        workloads: dict[str, Callable[[Path], Run]] = {
            "start": one_row,
            "classify": partial(run_job, reviews, as_released=True),
            "mock": partial(run_job, [str(rows), "--mock"]),
            "server": partial(run_server, args.data),
        }
        for name in args.workloads:
            compare(name, workloads[name], release, args.rounds * (5 if name == "start" else 1))


if __name__ == "__main__":
    main()
