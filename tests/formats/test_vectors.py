import csv
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.formats.output import open_writer
from rowmill.formats.values import Float32s

VECTORS = np.float32([[0.1, -0.0, 1e-30, 3e38], [1, -0.100000024, 16777215, 0.0113548655]])


def write(path):
    first, last = (Float32s(vector.tobytes()) for vector in VECTORS)
    with open_writer(path, added=["embedding"]) as writer:
        for index, vector in enumerate([first, None, last]):
            writer.write({"id": index}, {"embedding": vector})
    return path


def test_parquet_has_lists_of_a_fixed_size_and_nans_for_a_missing_one(tmp_path):
    column = pq.read_table(write(tmp_path / "out.parquet"))["embedding"]
    assert column.type == pa.list_(pa.float32(), 4) and column.null_count == 0
    vectors = np.float32(column.to_pylist())
    assert (vectors[::2] == VECTORS).all() and np.isnan(vectors[1]).all()


@pytest.mark.parametrize("kind", ["jsonl", "csv", "xlsx"])
def test_other_formats_have_a_json_array_that_loses_nothing(tmp_path, kind):
    path = write(tmp_path / f"out.{kind}")
    if kind == "jsonl":
        found = [json.loads(line)["embedding"] for line in path.read_text().splitlines()]
    else:
        is_text = kind == "csv"
        table = path.read_text().splitlines() if is_text else openpyxl.load_workbook(path).active
        _, *rows = csv.reader(table) if is_text else table.values
        found = [json.loads(cell or "null") for _, cell in rows]
    assert (np.float32(found[::2]) == VECTORS).all() and found[1] is None
