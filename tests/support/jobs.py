"""Files and processes for the tests of file jobs."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
EXAMPLE = TESTS.parent / "examples" / "reviews.jsonl"


def write_rows(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def read_rows(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def reviews(count, **texts):
    """Rows whose order sorting changes. `at7="text"` replaces the review of row 7."""
    rows = [
        {"id": index, "review": f"{index * 7919 % 1009} {'great' if index % 3 else 'awful'}"}
        for index in range(count)
    ]
    for place, text in texts.items():
        rows[int(place.removeprefix("at"))]["review"] = text
    return rows


def start(*words, module="rowmill", **options):
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-m", module, "run", *map(str, words)],
        env=os.environ | {"PYTHONPATH": path},
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def committed_rows(output):
    """How many rows a running job's journal holds at least. The job locks it, so a copy is read."""
    with tempfile.TemporaryDirectory() as folder:
        for end in ("", "-journal"):  # SQLite's rollback file undoes a commit that is under way
            with suppress(OSError):
                Path(folder, f"copy{end}").write_bytes(Path(f"{output}.journal{end}").read_bytes())
        with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(Path(folder, "copy"))) as db:
            return db.execute("SELECT count(*) FROM answers").fetchone()[0]
    return 0


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the wait timed out"
        time.sleep(0.02)
