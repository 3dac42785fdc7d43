"""The benchmarks' inputs and outputs as rows, read and written without rowmill's own code."""

import csv
import json
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

REVIEWS = "reviews-1000.jsonl"


def read_rows(path: Path, limit: int | None = None) -> list[dict[str, Any]]:
    """Of a CSV or a JSON Lines file."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file)
        return list(islice(rows, limit))


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def reviews(data: Path) -> list[str]:
    return [row["review"].strip() for row in read_rows(data / REVIEWS)]
