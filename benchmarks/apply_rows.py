"""`rowmill.apply` beside `rowmill.run`, with the mock, on the same rows.

`run` goes from JSON Lines to JSON Lines, its fastest formats. Each call is timed in this process,
in turns, and the median counts.
"""

import argparse
import json
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
from data_files import read_rows

import rowmill
from rowmill.jobs.sample import write_sample

MOST_RATIO = 1.5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    logging.getLogger("rowmill").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        write_sample(source, args.rows)
        rows = [row | {"review": f"{row['review']} No. {row['id']}"} for row in read_rows(source)]
        source.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        kinds = {"pandas": pd.DataFrame(rows), "Polars": pl.DataFrame(rows)}
        kinds |= {"Arrow": pa.Table.from_pylist(rows), "dicts": rows}
        seconds: dict[str, list[float]] = {name: [] for name in ("run", *kinds)}
        for _ in range(args.rounds):
            started = time.perf_counter()
            rowmill.run(source, output, mock=True)
            seconds["run"].append(time.perf_counter() - started)
            labels = [row["predicted_label"] for row in read_rows(output)]
            for name, data in kinds.items():
                started = time.perf_counter()
                result = rowmill.apply(data, mock=True)
                seconds[name].append(time.perf_counter() - started)
                print(f"{name}: {seconds[name][-1] / seconds['run'][-1]:.2f}", flush=True)
                if pl.DataFrame(result)["predicted_label"].to_list() != labels:
                    raise SystemExit(f"The labels of {name} are not those of run.")
                del result
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name:7}{median:6.2f} s, {median / medians['run']:.2f} times run's")
    met = max(medians.values()) <= MOST_RATIO * medians["run"]
    print(f"{'met' if met else 'MISSED'} (target: at most {MOST_RATIO} times)")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
