"""What a job costs without a model: `rowmill run --mock` on a file, and on one ten times as long.

Each run is a whole command, timed from start to exit, and its output is checked.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rowmill.jobs.sample import write_sample

LEAST_ROWS_A_SECOND = 20_000
MOST_MEGABYTES = 300
MOST_GROWTH = 12


@dataclass(frozen=True)
class Run:
    rows: int
    seconds: float
    cpu_seconds: float  # over all processes
    megabytes: float  # the peak of the largest process


def write_distinct(path: Path, rows: int) -> None:
    """Each review gets its number, since a job computes equal rows once."""
    write_sample(sample := path.with_name("sample.jsonl"), rows)
    with sample.open(encoding="utf-8") as lines, path.open("w", encoding="utf-8") as file:
        for row in map(json.loads, lines):
            print(json.dumps(row | {"review": f"{row['review']} {row['id']}"}), file=file)


def measure(folder: Path, rows: int, workers: int) -> Run:
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    write_distinct(source, rows)
    run = time_job(source, output, rows, "--mock", "--devices", *["cpu"] * workers)
    check(output, rows)
    output.unlink()
    return run


def time_job(source: Path, output: Path, rows: int, *flags: str) -> Run:
    command = [sys.executable, "-m", "rowmill", "run", str(source), "-o", str(output), *flags]
    peak, cpu = 0, dict[int, float]()
    with tempfile.TemporaryFile("w+") as messages:
        started = time.perf_counter()
        job = psutil.Popen(command, stderr=messages)
        while job.poll() is None:
            with suppress(psutil.Error):
                for process in (job, *job.children(recursive=True)):
                    peak = max(peak, process.memory_info().rss)
                    cpu[process.pid] = sum(process.cpu_times()[:2])
            with suppress(psutil.TimeoutExpired):
                job.wait(0.1)
        seconds = time.perf_counter() - started
        messages.seek(0)
        if not output.exists():
            raise SystemExit(f"The job failed:\n{messages.read()}")
    return Run(rows, seconds, sum(cpu.values()), peak / 1e6)


def check(output: Path, rows: int) -> None:
    number = 0
    with output.open(encoding="utf-8") as lines:
        for number, row in enumerate(map(json.loads, lines), 1):
            if row["id"] != number or row["predicted_label"] is None:
                raise SystemExit(f"Line {number} of the output is wrong: {row}")
    if number != rows:
        raise SystemExit(f"The output has {number:,} rows of {rows:,}.")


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
        print(
            f"{run.rows:>9,} rows: {run.seconds:6.1f} s, {run.cpu_seconds:6.1f} s of CPU, "
            f"{run.rows / run.seconds:7,.0f} rows/s, {run.megabytes:4.0f} MB"
        )
    rate, growth = large.rows / large.seconds, large.seconds / small.seconds
    verdicts = {
        f"{rate:,.0f} rows/s (target: {LEAST_ROWS_A_SECOND:,} or more)": (
            rate >= LEAST_ROWS_A_SECOND
        ),
        f"{large.megabytes:.0f} MB in the largest process (target: under {MOST_MEGABYTES})": (
            large.megabytes < MOST_MEGABYTES
        ),
        f"ten times the rows took {growth:.1f} times as long (target: at most {MOST_GROWTH})": (
            growth <= MOST_GROWTH
        ),
    }
    for figure, met in verdicts.items():
        print(f"{'met   ' if met else 'MISSED'} {figure}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
