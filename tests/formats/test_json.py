import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tables import convert, fields, read

from rowmill.errors import RefusedError
from rowmill.formats import json_array, limits
from rowmill.formats.jsonl import decode_value, parse_row

ROWS = [{"id": 1, "review": "a, ] }"}, {"id": 2, "review": 'b "c"', "tags": [{"x": []}]}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
ODD = (
    '{"z":1.50,"a":1E400,"zero":-0,"big":' + "9" * 5000 + ',"nan":NaN,'
    '"half":"\\ud83d","slash":"\\/","k":1,"k":2}'
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.dat", "IN.NDJSON"])
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.rstrip(),
        LINES.replace("\n", "\r\n"),
        LINES.replace("\n", "\r"),
        LINES.replace("\n", ",\n"),
        LINES.replace("\n", "\n \n\ufeff"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps(ROWS, indent=0),
        json.dumps(ROWS, indent=2)[:-2] + ",\n]",
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
def test_json_is_read_however_it_is_laid_out_or_named(tmp_path, name, content):
    assert fields(tmp_path / name, content) == ROWS


def test_a_bad_line_is_one_row_that_keeps_its_text(tmp_path):
    bad = ["[1, 2]", '{"review": "open', '"text"', '{"a": 1}{"a": 2}', "null"]
    rows, notes = read(tmp_path / "in.jsonl", "\n".join([*bad, "", '{"review": "ok"}']))
    assert [row.line for row in rows] == [1, 2, 3, 4, 5, 7]
    assert [row.fields for row in rows] == [*({"raw": text} for text in bad), {"review": "ok"}]
    assert [bool(row.problem) for row in rows] == [True] * 5 + [False]
    assert "line 6: blank" in notes


def test_unicode_line_separators_do_not_end_a_line(tmp_path):
    text = "a\u2028b\x85c"
    assert fields(tmp_path / "in.jsonl", f'{{"review": "{text}"}}') == [{"review": text}]


@pytest.mark.parametrize("output", ["out.jsonl", "out.json"])
def test_a_row_is_written_exactly_as_it_was_read(tmp_path, output):
    (tmp_path / "in.jsonl").write_text(ODD)
    convert(tmp_path / "in.jsonl", tmp_path / output, {"llm_output": "x"})
    assert ODD[:-1] + ', "llm_output": "x"}' in (tmp_path / output).read_text()


def test_numbers_keep_their_spelling_and_repeated_keys_survive_in_a_table(tmp_path):
    (tmp_path / "in.jsonl").write_text(ODD)
    convert(tmp_path / "in.jsonl", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "z,a,zero,big,nan,half,slash,k,k_1",
        f"1.50,1E400,-0,{'9' * 5000},NaN,\\ud83d,/,2,1",
    ]


@pytest.mark.parametrize(
    "text",
    [
        '{"a": 1, "b": "x: y", "c": 1.50, "d": NaN}',
        '{"a": 1, "a": 2}',
        '{"a" : 1, "a"\t: "x: y"}',
        '{"a": "\\": ", "a": 2}',
        '{"a": -0}',
        '{"a": ' + "9" * 5000 + "}",
    ],
    ids=range(6),
)
def test_the_quick_parser_of_flat_rows_reads_them_as_the_careful_one_does(text):
    assert repr(parse_row(1, text).fields) == repr(decode_value(text)[0])


@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
@pytest.mark.parametrize(("depth", "good"), [(100, True), (101, False), (50_000, False)])
def test_nesting_past_the_limit_costs_one_row(tmp_path, name, depth, good):
    lines = ['{"a": 1}', '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}", '{"a": 3}']
    content = "\n".join(lines) if name == "in.jsonl" else f"[{','.join(lines)}]"
    rows, _ = read(tmp_path / name, content)
    assert [row.problem for row in rows] == [None, None if good else limits.TOO_DEEP, None]


@pytest.mark.parametrize("extra", [0, 1, 2, 3, 5000])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_line_past_the_limit_costs_one_row(tmp_path, monkeypatch, extra, end):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 2000)
    long = json.dumps({"a": "x" * (2000 - 9 + extra)})
    rows, _ = read(tmp_path / "in.jsonl", end.join(["{}", long, "{}"]))
    assert [row.line for row in rows] == [1, 2, 3]
    assert rows[1].problem == (limits.TOO_LONG if extra else None)


def test_an_array_element_past_the_limit_is_refused_by_line(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 2000)
    with pytest.raises(RefusedError, match=r"line 2: .* 2,000 characters"):
        read(tmp_path / "in.json", '[{},\n{"a": "' + "x" * 300_000 + '"}]')


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("damage", ['"a 5" disk"', "oops", '"open', "[1"])
def test_a_broken_element_does_not_swallow_its_neighbours(tmp_path, indent, damage):
    rows = [{"review": text} for text in ("a", "BAD", "c")]
    one_a_line = "[\n" + ",\n".join("  " + json.dumps(row) for row in rows) + "\n]"
    content = json.dumps(rows, indent=indent) if indent else one_a_line
    (first, second, third), _ = read(tmp_path / "in.json", content.replace('"BAD"', damage))
    assert (first.fields, third.fields) == (rows[0], rows[2])
    assert second.problem
    assert damage in second.fields["raw"]


@pytest.mark.parametrize("window", range(1, 40, 3))
def test_a_sound_element_is_never_parted_by_its_indentation(tmp_path, monkeypatch, window):
    monkeypatch.setattr(json_array, "_WINDOW", window)
    content = '[\n {"a": [\n {"b": 1},\n {"b": 2}]},\n {"a": 3}\n]'
    assert fields(tmp_path / "in.json", content) == json.loads(content)


@pytest.mark.parametrize("content", ['{"review": {"0": "a", "1": "b"}}', '{"data": [{"a": 1}]}'])
def test_columns_or_wrapped_rows_are_not_taken_for_one_row(tmp_path, content):
    with pytest.raises(RefusedError, match="not a list of rows"):
        read(tmp_path / "in.json", content)
    assert fields(tmp_path / "in.json", format="jsonl") == [json.loads(content)]


def test_an_array_that_was_cut_short_says_so(tmp_path):
    rows, notes = read(tmp_path / "in.json", '[{"a": 1}, 7, {"a": 2}, {"a": "x')
    assert [row.fields for row in rows] == [{"a": 1}, {"raw": "7"}, {"a": 2}, {"raw": '{"a": "x'}]
    assert "cut short" in notes


@given(
    rows=st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=5),
    indent=st.sampled_from([None, 0, 1, "\t"]),
    end=st.sampled_from(["\n", "\r\n"]),
    window=st.integers(1, 30),
)
def test_any_array_is_read_in_windows_of_any_size(tmp_path, monkeypatch, rows, indent, end, window):
    monkeypatch.setattr(json_array, "_WINDOW", window)
    parts = [json.dumps(row, indent=indent, ensure_ascii=False) for row in rows]
    content = ("[\n" + ",\n".join(parts) + "\n]").replace("\n", end)
    found, _ = read(tmp_path / "in.json", content)
    assert [row.fields for row in found] == rows
    starts = [2 + sum(part.count("\n") + 1 for part in parts[:i]) for i in range(len(rows))]
    assert [row.line for row in found] == starts
    convert(tmp_path / "in.json", tmp_path / "out.jsonl", {"added!": 1})
    lines = (tmp_path / "out.jsonl").read_bytes().splitlines()
    assert [json.loads(line) for line in lines] == [row | {"added!": 1} for row in rows]
