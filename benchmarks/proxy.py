"""What --proxy gains on topics-10000.csv, and how many of its answers are the model's.

The job at --agreement 0.9 is timed whole, from start to exit. To spare the machine, the others
share its --reuse file, and are given the time that they would have taken alone:

- At 0.95, the job's own work is added to that at 0.9, nearly all of which it would also do.
- Without a proxy, the time for a row comes from --rows that only the proxy has answered, in runs
  of neighbours in sorted order, so that they share prefixes as they do in the whole file. They
  also give the agreement on such rows. The rest of the time is that of the job at 0.9, up to the
  end of its fit to the examples.

With --whole, each job runs whole and alone, and the agreement is exact.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LEAST_GAIN = 2.5
AGREEMENTS = (0.9, 0.95)
NEIGHBOURS = 20


@dataclass(frozen=True)
class Run:
    seconds: float
    report: dict[str, Any]
    rows: list[dict[str, Any]]


def run_job(source: Path, folder: Path, flags: list[Any]) -> Run:
    output, report = folder / "out.jsonl", folder / "report.json"
    words = ["-m", "rowmill", "run", source, "-o", output, "--report", report, *flags]
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], check=True)
    seconds = time.perf_counter() - started
    rows = list(map(json.loads, output.read_text("utf-8").splitlines()))
    return Run(seconds, json.loads(report.read_text()), rows)


def write_some(texts: list[str], count: int, path: Path) -> Path:
    runs, texts = max(1, count // NEIGHBOURS), sorted(texts)
    starts = (run * len(texts) // runs for run in range(runs))
    chosen = dict.fromkeys(text for start in starts for text in texts[start : start + NEIGHBOURS])
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([text] for text in ["text", *chosen])
    return path


def agreement(run: Run, known: dict[str, str], checked: dict[str, str]) -> float:
    """`checked` has the model's labels for a sample of the texts that are not `known`."""
    pairs = [(row["text"], row["predicted_label"]) for row in run.rows]
    wrong = sum(known.get(text, label) != label for text, label in pairs)
    sampled = [checked[text] != label for text, label in pairs if text in checked]
    others = sum(text not in known for text, _ in pairs)
    return 1 - (wrong + others * sum(sampled) / max(1, len(sampled))) / len(pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, help="the folder with tasks.json")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--proxy", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int, default=600, help="on which the model alone is timed")
    parser.add_argument("--whole", action="store_true", help="estimate nothing")
    parser.add_argument("--keep", type=Path, help="a new folder for the files, which then stay")
    args = parser.parse_args()
    task = json.loads((args.tasks / "tasks.json").read_text())["topics"]
    source = args.tasks / "topics-10000.csv"
    with tempfile.TemporaryDirectory() as name:
        if args.keep:
            args.keep.mkdir()
        folder = args.keep or Path(name)
        flags = ["--question", task["instructions"], "--labels", *task["labels"]]
        flags += ["--examples", args.tasks / "topics-examples.csv", "--model", args.model]
        flags += [] if args.whole else ["--reuse", folder / "answers.db"]
        loose, strict = runs = [
            run_job(source, folder, [*flags, "--proxy", args.proxy, "--agreement", share])
            for share in AGREEMENTS
        ]
        rows = [row for run in runs for row in run.rows if row["answered_by"] == "model"]
        known = {row["text"]: row["predicted_label"] for row in rows}
        others = [row["text"] for row in loose.rows if row["text"] not in known]
        some = source if args.whole else write_some(others, args.rows, folder / "some.csv")
        plain = run_job(some, folder, flags)
    checked = {row["text"]: row["predicted_label"] for row in plain.rows}
    total, times, alone = len(loose.rows), [run.seconds for run in runs], plain.seconds
    if args.whole:
        known, checked = checked, {}
    else:
        times[1] = loose.seconds + strict.report["inference_seconds"]
        start = loose.seconds - loose.report["inference_seconds"]
        alone = start + total / plain.report["rows_per_second"]
    print(
        f"{plain.report['backend']}; the fit to the examples: {loose.report['fit_seconds']:.0f} s"
    )
    print(f"no proxy: {alone:4.0f} s, {total / alone:5.1f} rows/s, from {len(plain.rows):,} rows")
    for share, run, seconds in zip(AGREEMENTS, runs, times, strict=True):
        proxy = run.report["proxy"]
        print(
            f"{share:8}: {seconds:4.0f} s, {total / seconds:5.1f} rows/s, {alone / seconds:.2f} "
            f"times; by the proxy {proxy['share']:.1%}; bound {proxy['agreement_bound']:.1%}, "
            f"agreement {agreement(run, known, checked):.1%}; accuracy {run.report['accuracy']:.1%}"
        )
    met = alone / times[0] >= LEAST_GAIN
    print(f"{'met   ' if met else 'MISSED'} {alone / times[0]:.2f} times (target: {LEAST_GAIN})")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
