import datetime as dt
import json
import sys
from decimal import Decimal

import pytest
from support.tables import convert, write

from rowmill.errors import RefusedError
from rowmill.formats.output import check_output, open_writer
from rowmill.formats.source import open_source

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

NANO, ZONED = pa.timestamp("ns"), pa.timestamp("ns", "+01:00")
# The column, and its first value as JSON.
COLUMNS = {
    "small": (pa.array([1, None], pa.int8()), "1"),
    "huge": (pa.array([2**64 - 1, 0], pa.uint64()), str(2**64 - 1)),
    "single": (pa.array([0.1, 2], pa.float32()), "0.1"),
    "nan": (pa.array([float("inf"), 1]), '"Infinity"'),
    "money": (pa.array([Decimal("1.50"), None], pa.decimal128(9, 2)), "1.50"),
    "day": (pa.array([dt.date(2024, 2, 29), None]), '"2024-02-29"'),
    "far": (pa.array([3_000_000, 0], pa.date32()), '"10183-09-21"'),
    "utc": (pa.array([0, 1], pa.timestamp("ms", "UTC")), '"1970-01-01T00:00:00+00:00"'),
    "nano": (pa.array([1, 0], NANO), '"1970-01-01T00:00:00.000000001"'),
    "zoned": (
        pa.array([1, 0], pa.timestamp("ns", "+01:00")),
        '"1970-01-01T01:00:00.000000001+01:00"',
    ),
    "nanos": (pa.array([[1000], []], pa.list_(NANO)), '["1970-01-01T00:00:00.000001"]'),
    "inner": (
        pa.array([{"t": 1}, None], pa.struct({"t": ZONED})),
        '{"t": "1970-01-01T01:00:00.000000001+01:00"}',
    ),
    "blob": (pa.array([b"\xff\0", None]), '"/wA="'),
    "kind": (pa.array(["a", "b"]).dictionary_encode(), '"a"'),
    "nested": (pa.array([{"a": [1, None]}, None]), '{"a": [1, null]}'),
    "map": (pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())), '[["k", 1]]'),
    "nothing": (pa.nulls(2), "null"),
}


@pytest.fixture
def typed(tmp_path):
    columns = {name: column for name, (column, _) in COLUMNS.items()}
    pq.write_table(pa.table(columns, metadata={"origin": "test"}), tmp_path / "in.parquet", 1)
    return tmp_path / "in.parquet"


def test_parquet_columns_keep_their_types_values_and_metadata(typed, tmp_path):
    convert(typed, tmp_path / "out.parquet", {"label_probs": {"yes": 0.25}})
    before, after = pq.read_table(typed), pq.read_table(tmp_path / "out.parquet")
    assert after.drop_columns("label_probs.yes").equals(before, check_metadata=True)
    assert after["label_probs.yes"].to_pylist() == [0.25, 0.25]


def test_every_type_has_a_faithful_form_in_json(typed, tmp_path):
    convert(typed, tmp_path / "out.jsonl")
    expected = ", ".join(f'"{name}": {text}' for name, (_, text) in COLUMNS.items())
    assert (tmp_path / "out.jsonl").read_text().splitlines()[0] == f"{{{expected}}}"


@pytest.mark.parametrize("output", ["out.csv", "out.xlsx"])
def test_every_type_can_be_written_to_a_sheet(typed, tmp_path, output):
    convert(typed, tmp_path / output)
    with open_source(tmp_path / output) as source:
        first = next(iter(source)).fields
    assert (first["huge"], first["nested"]) == (str(2**64 - 1), '{"a": [1, null]}')


def test_the_first_rows_of_many_groups_stay_aligned(tmp_path, monkeypatch):
    monkeypatch.setattr("rowmill.formats.parquet._GROUP_BYTES", 1000)
    pq.write_table(pa.table({"n": range(1000)}), tmp_path / "in.parquet", 70)
    with (
        open_source(tmp_path / "in.parquet") as source,
        open_writer(tmp_path / "out.parquet", source) as writer,
    ):
        for row in list(source)[:333]:
            writer.write(row, {"again": row.fields["n"]})
    numbers = list(range(333))
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {"n": numbers, "again": numbers}
    assert pq.read_metadata(tmp_path / "out.parquet").num_row_groups > 1


@pytest.mark.parametrize("source", ["jsonl", "parquet"])
def test_more_columns_do_not_make_more_groups(tmp_path, monkeypatch, source):
    monkeypatch.setattr("rowmill.formats.parquet._GROUP_BYTES", 1000)
    groups = []
    for width in (10, 100):
        row = json.dumps({f"column {n:03}": n for n in range(width)})
        (tmp_path / f"{width}.jsonl").write_text(f"{row}\n" * 500)
        convert(tmp_path / f"{width}.jsonl", tmp_path / f"{width}.parquet")
        convert(tmp_path / f"{width}.{source}", tmp_path / f"out{width}.parquet")
        groups.append(pq.read_metadata(tmp_path / f"out{width}.parquet").num_row_groups)
    assert 1 < groups[1] <= groups[0]


@pytest.mark.parametrize(
    ("values", "stored"),
    [
        ([None, 1, 2**62], None),
        ([1, 2.5], None),
        ([[1], [], None, [None]], None),
        ([{"a": ["x"], "b": None}, {"a": [], "b": True}], None),
        ([2**62 + 1, 0.5], [str(2**62 + 1), "0.5"]),
        ([2**70], [str(2**70)]),
        ([1, "a", True], ["1", "a", "true"]),
        ([{"a": 1}, {"b": 2}], ['{"a": 1}', '{"b": 2}']),
        ([[1, "a"], {}], ['[1, "a"]', "{}"]),
    ],
)
def test_a_column_takes_the_type_that_holds_all_of_it_or_else_is_text(tmp_path, values, stored):
    notes = write(tmp_path / "out.parquet", [{"v": value} for value in values])
    assert pq.read_table(tmp_path / "out.parquet")["v"].to_pylist() == (stored or values)
    assert ("that column is text" in notes) == bool(stored)


def test_broken_unicode_is_escaped_since_parquet_cannot_hold_it(tmp_path):
    notes = write(tmp_path / "out.parquet", [json.loads('{"a\\ud83d": ["b\\ud83d"]}')])
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {"a\\ud83d": [["b\\ud83d"]]}
    assert "broken Unicode" in notes


def test_without_pyarrow_the_refusal_says_how_to_install_it(typed, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(RefusedError, match='pip install "pyarrow'):
        open_source(typed)
    with pytest.raises(RefusedError, match='pip install "pyarrow'):
        check_output(tmp_path / "out.parquet")
