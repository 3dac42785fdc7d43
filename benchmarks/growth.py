"""Time and memory at ten times the size, in rows, columns, labels, examples and files.

Each is a whole command. A tiny random model answers, so that rowmill's own work shows. The time of
the smallest such job is taken off both sizes, since start-up would hide any growth. What is left
can be as small as start-up's noise, so each size counts with its fastest of several rounds.
"""

import argparse
import os
import random
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from data_files import write_csv
from mock_rows import MOST_GROWTH
from processes import Timing, time_job
from tiny_model import sentence, write_model

LEAST = 4
ROUNDS = 3  # the first also warms the caches
ASKED = "--question", "Which one?", "--text-field", "text"


def texts(count: int) -> list[dict[str, object]]:
    generator = random.Random(count)
    return [{"text": f"{number} {sentence(generator)}"} for number in range(count)]


def job(
    folder: Path,
    source: Path,
    rows: int,
    *flags: str,
    to: str = "jsonl",
    asked: Sequence[str] = ASKED,
) -> Timing:
    model = "--model", str(folder.parent / "model"), "--devices", "cpu", "--threads", "1"
    labels = () if "--labels" in flags else ("--labels", "great", "awful")
    return time_job(source, folder / f"out.{to}", rows, *asked, *labels, *model, *flags)


def rows(folder: Path, count: int) -> Timing:
    return job(folder, write_csv(folder / "in.csv", texts(count)), count)


def columns(folder: Path, count: int, to: str) -> Timing:
    wide = [row | {f"c{n}": n for n in range(count)} for row in texts(100)]
    return job(folder, write_csv(folder / "in.csv", wide), 100, to=to)


def labels(folder: Path, count: int, asked: Sequence[str]) -> Timing:
    names = [f"{number:x}" for number in range(count)]
    source = write_csv(folder / "in.csv", texts(1000))
    return job(folder, source, 1000, "--labels", *names, asked=asked)


def examples(folder: Path, count: int) -> Timing:
    known = [row | {"label": ("great", "awful")[n % 2]} for n, row in enumerate(texts(count))]
    path = write_csv(folder / "examples.csv", known)
    return job(folder, write_csv(folder / "in.csv", texts(100)), 100, "--examples", str(path))


def files(folder: Path, count: int) -> Timing:
    (inputs := folder / "in").mkdir()
    for number, row in enumerate(texts(count)):
        write_csv(inputs / f"{number}.csv", [row])
    return job(folder, inputs, count)


SIZES: dict[str, tuple[Callable[[Path, int], Timing], int]] = {
    "rows": (rows, 3_000),
    **{f"columns-{to}": (partial(columns, to=to), 1_600) for to in ("csv", "xlsx", "parquet")},
    "labels": (partial(labels, asked=("--prompt", "{text}")), 50),
    "labels-listed": (partial(labels, asked=ASKED), 50),
    "examples": (examples, 500),
    "files": (files, 2_000),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=SIZES, default=list(SIZES))
    args, growths = parser.parse_args(), []
    print("| Of | Usual size | Seconds | At ten times | Growth | Peak MB | At ten times |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROWMILL_CACHE_DIR"] = str(Path(scratch, "cache"))
        write_model(Path(scratch, "model"), 64, 2)
        for name in args.only:
            measure, size = SIZES[name]
            counts = LEAST, size, 10 * size
            rounds = [
                [measure(Path(tempfile.mkdtemp(dir=scratch)), count) for count in counts]
                for _ in range(ROUNDS)
            ]
            least, usual, large = (
                min(runs, key=lambda run: run.seconds) for runs in zip(*rounds, strict=True)
            )
            short, long = usual.seconds - least.seconds, large.seconds - least.seconds
            growths += [long / short, large.megabytes / usual.megabytes]
            print(
                f"| {name} | {size:,} | {short:.2f} | {long:.2f} | {long / short:.1f} "
                f"| {usual.megabytes:.0f} | {large.megabytes:.0f} |",
                flush=True,
            )
    return int(max(growths) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
