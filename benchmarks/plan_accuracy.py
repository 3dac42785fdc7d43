"""What `rowmill plan` predicts, against what `rowmill run` then takes.

    python benchmarks/plan_accuracy.py --data DIR [--long]

Memory is the peak resident size of the command and of its worker, added up. Time is the report's
`inference_seconds`. Each model is packed first, outside the measurement.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from processes import running, sum_of_peaks
from random_checkpoint import write_checkpoint

from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import prepare

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "random": None,  # at Qwen2.5-0.5B's shape
}
MEMORY_ERROR, TIME_ERROR = 0.15, 0.30
LONG_TOKENS, LONG_BYTES = 24_000, 2 * 10**9


@dataclass(frozen=True)
class Comparison:
    planned: dict[str, Any]
    peak_bytes: int
    seconds: float


def jobs(data: Path, folder: Path, size: float) -> dict[str, list[str]]:
    """Labels are bound by matrices, one output by bandwidth, and a document by attention too."""
    reviews = str(data / "reviews-1000.jsonl")

    def scaled(count: int) -> str:
        return str(max(1, round(size * count)))

    def writing(tokens: int) -> list[str]:
        return ["--min-new-tokens", scaled(tokens), "--max-new-tokens", scaled(tokens)]

    summarise = [reviews, "--prompt", "Summarise: {review}"]
    return {
        "labels": [reviews, "--limit", scaled(200)],
        "one output": [*summarise, "--limit", "1", *writing(128)],
        "48 outputs": [*summarise, "--limit", "48", *writing(48)],
        "document": [*document(data, folder), "--max-input-tokens", scaled(4096), *writing(8)],
    }


def document(data: Path, folder: Path) -> list[str]:
    path = folder / "document.jsonl"
    path.write_text(json.dumps({"text": (data / "gpl-3.txt").read_text("utf-8") * 4}), "utf-8")
    return [str(path), "--prompt", "Summarise: {text}"]


def compare(words: Sequence[str], folder: Path) -> Comparison:
    command = [sys.executable, "-m", "rowmill", "plan", *words, "--json"]
    planned = json.loads(subprocess.check_output(command))
    report = folder / "report.json"
    with running("run", *words, "--report", report) as job:
        peak_bytes = sum_of_peaks(job, poll_seconds=0.05)
    seconds = json.loads(report.read_text("utf-8"))["inference_seconds"]
    return Comparison(planned, peak_bytes, seconds)


def show(model: str, job: str, found: Comparison) -> bool:
    planned_bytes, planned_seconds = found.planned["peak_bytes"], found.planned["seconds"]
    memory, seconds = planned_bytes / found.peak_bytes - 1, planned_seconds / found.seconds - 1
    met = abs(memory) <= MEMORY_ERROR and abs(seconds) <= TIME_ERROR
    print(
        f"{model:7}{job:14}{planned_bytes / 1e6:9,.0f}{found.peak_bytes / 1e6:9,.0f}{memory:+8.0%}"
        f"{planned_seconds:11.2f}{found.seconds:9.2f}{seconds:+8.0%}  {'met' if met else 'MISSED'}",
        flush=True,
    )
    return bool(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True, help="has the reviews and gpl-3.txt")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--random", type=Path, help="where to keep the random checkpoint")
    parser.add_argument("--size", type=float, default=1.0, help="scales each job")
    parser.add_argument("--threads", type=int)
    parser.add_argument(
        "--long", action="store_true", help=f"only {LONG_TOKENS:,} tokens on the random checkpoint"
    )
    args = parser.parse_args()
    print(f"Targets: memory within {MEMORY_ERROR:.0%}, time within {TIME_ERROR:.0%}.")
    print(f"{'':21}{'plan MB':>9}{'run MB':>9}{'error':>8}{'plan s':>11}{'run s':>9}{'error':>8}")
    met = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for label in ["random"] if args.long else args.models:
            model = MODELS[label] or str(write_checkpoint(args.random or folder / "random"))
            prepare(EngineSettings(model, backend="cpu"))
            common = ["--model", model, "--devices", "cpu", "--backend", "cpu"]
            common += ["--threads", str(args.threads)] if args.threads else []
            if args.long:
                tokens = str(round(args.size * LONG_TOKENS))
                words = [*document(args.data, folder), "--max-input-tokens", tokens]
                found = compare([*words, "--max-new-tokens", "1", *common], folder)
                met += [show(label, f"{tokens} tokens", found), found.peak_bytes < LONG_BYTES]
                print(f"Peak: {found.peak_bytes / 1e9:.2f} GB. Target: under {LONG_BYTES / 1e9:g}.")
                continue
            for job, words in jobs(args.data, folder, args.size).items():
                met.append(show(label, job, compare([*words, *common], folder)))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
