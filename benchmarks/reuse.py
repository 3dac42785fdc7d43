"""What --reuse costs without a model: a file, then the same shuffled with 1% new rows.

Each run is a whole `rowmill run --mock`, timed from start to exit. The last has no --reuse, and
its output must be the second's.
"""

import argparse
import filecmp
import json
import random
import sys
import tempfile
from pathlib import Path

from mock_rows import show_verdicts, speed_and_memory, write_distinct
from processes import time_job

LEAST_ROWS_A_SECOND = 15_000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="in the first file")
    old = parser.parse_args().rows
    rows = old + old // 100
    with tempfile.TemporaryDirectory() as name:
        first, second, store, report = (
            Path(name, file) for file in ("first.jsonl", "second.jsonl", "a.db", "report.json")
        )
        write_distinct(second, rows)
        lines = second.read_bytes().splitlines(keepends=True)
        first.write_bytes(b"".join(lines[:old]))
        random.Random(0).shuffle(lines)
        second.write_bytes(b"".join(lines))
        outputs = [Path(name, f"out{number}.jsonl") for number in range(3)]
        flags = "--mock", f"--reuse={store}", f"--report={report}"
        runs = {
            "filling the file": time_job(first, outputs[0], old, *flags),
            "reusing it": (reusing := time_job(second, outputs[1], rows, *flags)),
            "without it": time_job(second, outputs[2], rows, "--mock"),
        }
        computed = sum(worker["rows"] for worker in json.loads(report.read_text())["workers"])
        same = filecmp.cmp(outputs[1], outputs[2], shallow=False)
        print(f"The file takes {store.stat().st_size / rows:.0f} bytes an answer.")
    for title, run in runs.items():
        print(f"{title:>16}: {run}")
    verdicts = {
        f"{computed:,} rows were computed, and {rows - old:,} were new": computed == rows - old,
        "the output is a fresh job's": same,
    }
    return show_verdicts(verdicts | speed_and_memory(reusing, LEAST_ROWS_A_SECOND))


if __name__ == "__main__":
    sys.exit(main())
