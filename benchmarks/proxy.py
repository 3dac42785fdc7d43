"""What --proxy gains on topics-10000.csv, and how many of its answers are the model's.

Each job is a whole command, timed from start to exit, so loading and every fit are included. The
agreement is counted on all rows, against the job without a proxy.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from data_files import read_rows

LEAST_GAIN = 2.5
AGREEMENTS = (0.9, 0.95)


@dataclass(frozen=True)
class Run:
    seconds: float
    report: dict[str, Any]
    labels: list[str]


def run_job(output: Path, flags: list[Any]) -> Run:
    report = output.with_suffix(".json")
    words = [sys.executable, "-m", "rowmill", "run", *flags, "-o", output, "--report", report]
    started = time.perf_counter()
    subprocess.run([*map(str, words)], check=True)
    seconds = time.perf_counter() - started
    labels = [row["predicted_label"] for row in read_rows(output)]
    return Run(seconds, json.loads(report.read_text()), labels)


def figures(run: Run, plain: Run) -> str:
    rate = len(run.labels) / run.seconds
    line = f"{run.seconds:5.1f} s, {rate:5.1f} rows/s, accuracy {run.report['accuracy']:.1%}"
    if (proxy := run.report["proxy"]) is None:
        return line
    agreement = fmean(a == b for a, b in zip(run.labels, plain.labels, strict=True))
    return (
        f"{line}, {plain.seconds / run.seconds:.2f} times, by the proxy {proxy['share']:.1%}, "
        f"bound {proxy['agreement_bound']:.1%}, agreement {agreement:.1%}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, help="the folder with tasks.json")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--proxy", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--keep", type=Path, help="a folder for the outputs and reports")
    args = parser.parse_args()
    task = json.loads((args.tasks / "tasks.json").read_text())["topics"]
    flags = [args.tasks / "topics-10000.csv", "--question", task["instructions"]]
    flags += ["--labels", *task["labels"]]
    with tempfile.TemporaryDirectory() as name:
        (folder := args.keep or Path(name)).mkdir(exist_ok=True)
        examples = ["--examples", args.tasks / "topics-examples.csv"]
        # So that no timed job downloads or packs a model.
        for model in (["--model", args.model], ["--model", args.proxy, *examples]):
            run_job(folder / "first.jsonl", [*flags, *model, "--limit", 1])
        flags += ["--model", args.model, *examples]
        plain = run_job(folder / "plain.jsonl", flags)
        flags += ["--proxy", args.proxy, "--agreement"]
        runs = [run_job(folder / f"at-{share}.jsonl", [*flags, share]) for share in AGREEMENTS]
    print(plain.report["backend"])
    for title, run in zip(("no proxy", *AGREEMENTS), (plain, *runs), strict=True):
        print(f"{title:>8}: {figures(run, plain)}")
    gain = plain.seconds / runs[0].seconds
    print(f"{'met   ' if gain >= LEAST_GAIN else 'MISSED'} {gain:.2f} times (target: {LEAST_GAIN})")
    return 0 if gain >= LEAST_GAIN else 1


if __name__ == "__main__":
    sys.exit(main())
