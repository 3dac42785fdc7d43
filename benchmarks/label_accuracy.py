"""Balanced accuracy with no examples, with 30 and with 100, by `rowmill eval`.

    python benchmarks/label_accuracy.py TASKS_FOLDER --model HuggingFaceTB/SmolLM2-360M-Instruct

The folder has tasks.json, with each task's `instructions` and `labels`, and for each task NAME.csv
and NAME-examples.csv, with the columns `text` and `label`. Every task gets the same flags.
"""

import argparse
import json
import resource
from pathlib import Path
from statistics import fmean
from typing import Any

from data_files import read_rows

from rowmill.jobs.evaluation import evaluate
from rowmill.options import Options


def measure(
    args: argparse.Namespace, name: str, task: dict[str, Any], known: int
) -> dict[str, Any]:
    examples = read_rows(args.folder / f"{name}-examples.csv", known)
    settings = {
        "question": task["instructions"],
        "labels": task["labels"],
        "examples": examples or None,
        "model": args.model,
        "limit": args.rows,
        "threads": args.threads,
    }
    [run] = evaluate(args.folder / f"{name}.csv", [Options.of(settings)])["models"]
    return run | run["questions"]["label"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--examples", type=int, nargs="+", default=[0, 30, 100])
    parser.add_argument("--tasks", nargs="+", help="default: all")
    parser.add_argument("--rows", type=int, help="only the first of each task")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    tasks = json.loads((args.folder / "tasks.json").read_text(encoding="utf-8"))
    runs: dict[int, list[dict[str, Any]]] = {known: [] for known in args.examples}
    for name in args.tasks or tasks:
        for known in args.examples:  # in turns, so that the speeds of a task can be compared
            runs[known].append(run := measure(args, name, tasks[name], known))
            expected = run["expected_accuracy"]
            print(
                f"{name:12}{known:4} examples ({run['way']:6}): {run['balanced_accuracy']:6.1%}, "
                f"expected {'-' if expected is None else format(expected, '.0%'):>4}, "
                f"calibration error {run['calibration_error']:.3f}, "
                f"fitted in {run['fit_seconds']:5.1f} s, {run['rows_per_second']:5.1f} rows/s",
                flush=True,
            )
    for known, found in runs.items():
        print(
            f"mean        {known:4} examples: {fmean(r['balanced_accuracy'] for r in found):6.1%}, "
            f"calibration error {fmean(r['calibration_error'] for r in found):.3f}"
        )
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024  # Linux counts in KiB
    print(f"The largest worker had {peak / 1e6:,.0f} MB.")


if __name__ == "__main__":
    main()
