"""What a job costs without a model: `rowmill run --mock` on a file, and on one ten times as long.

Each run is a whole command, timed from start to exit, and its output is checked.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from processes import Timing, time_job

from rowmill.jobs.sample import write_sample

LEAST_ROWS_A_SECOND = 20_000
MOST_MEGABYTES = 300
MOST_GROWTH = 12


def write_distinct(path: Path, rows: int) -> None:
    """Each review gets its number, since a job computes equal rows once."""
    write_sample(sample := path.with_name("sample.jsonl"), rows)
    with sample.open(encoding="utf-8") as lines, path.open("w", encoding="utf-8") as file:
        for row in map(json.loads, lines):
            print(json.dumps(row | {"review": f"{row['review']} {row['id']}"}), file=file)


def measure(folder: Path, rows: int, workers: int) -> Timing:
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    write_distinct(source, rows)
    run = time_job(source, output, rows, "--mock", "--devices", *["cpu"] * workers)
    check(output, rows)
    output.unlink()
    return run


def check(output: Path, rows: int) -> None:
    number = 0
    with output.open(encoding="utf-8") as lines:
        for number, row in enumerate(map(json.loads, lines), 1):
            if row["id"] != number or row["predicted_label"] is None:
                raise SystemExit(f"Line {number} of the output is wrong: {row}")
    if number != rows:
        raise SystemExit(f"The output has {number:,} rows of {rows:,}.")


def speed_and_memory(run: Timing, least_rows_a_second: int) -> dict[str, bool]:
    """Each figure beside its target, and whether it meets it."""
    rate = run.rows / run.seconds
    speed = f"{rate:,.0f} rows/s (target: {least_rows_a_second:,} or more)"
    memory = f"{run.megabytes:.0f} MB in the largest process (target: under {MOST_MEGABYTES})"
    return {speed: rate >= least_rows_a_second, memory: run.megabytes < MOST_MEGABYTES}


def show_verdicts(verdicts: Mapping[str, bool]) -> int:
    """Returns the script's exit status."""
    for figure, met in verdicts.items():
        print(f"{'met   ' if met else 'MISSED'} {figure}")
    return 0 if all(verdicts.values()) else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="in the longer file")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        small, large = (
            measure(Path(folder), n, args.workers) for n in (args.rows // 10, args.rows)
        )
    for run in (small, large):
        print(f"{run.rows:>9,} rows: {run}")
    growth = large.seconds / small.seconds
    grew = f"ten times the rows took {growth:.1f} times as long (target: at most {MOST_GROWTH})"
    verdicts = speed_and_memory(large, LEAST_ROWS_A_SECOND)
    return show_verdicts(verdicts | {grew: growth <= MOST_GROWTH})


if __name__ == "__main__":
    sys.exit(main())
