import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tables import convert, fields, read, write

from rowmill.errors import RefusedError
from rowmill.formats import limits

ROWS = [{"id": "007", "review": "Good, café"}, {"id": "2", "review": "Bad; slow"}]
CLEAN = 'id,review\n007,"Good, café"\n2,Bad; slow\n'
SEMICOLONS = 'id;review\n007;Good, café\n2;"Bad; slow"\n'
TEXT = st.text(st.sampled_from('ab ,;\t"\r\n\\é\U0001f9ed\u2028'), max_size=8)


def test_csv_spectrum_reads_right(shared_data, tmp_path):
    cases = sorted((shared_data / "csv-spectrum").glob("*.csv"))
    assert cases
    for case in cases:
        content = case.read_bytes()
        if case.stem.endswith("_crlf") and b"\r" not in content:
            content = content.replace(b"\n", b"\r\n")  # A checkout may convert line ends.
        expected = json.loads(case.with_suffix(".json").read_bytes())
        assert fields(tmp_path / case.name, content, needs=()) == expected, case.name


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        "id\treview\n007\tGood, café\n2\tBad; slow\n",
        "id|review\n007|Good, café\n2|Bad; slow\n",
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN + ",\n,\n\n",
        ",,\n" + "".join(f",{line}\n" for line in CLEAN.splitlines()),
        'id, review\n007, "Good, café"\n2, Bad; slow\n',
        'id,review\n007,"Good, café" \n2,Bad; slow\n',
        "Review\n" + CLEAN,
        "Review\n" + SEMICOLONS,
        "Reviews, March, all shops\n" + SEMICOLONS,
        '"Best of March\n' + CLEAN,
        "Exported by,Shop\nDate,2024-01-01\n\n" + CLEAN,
    ],
)
def test_a_table_as_really_saved_reads_like_a_clean_one(tmp_path, content):
    assert fields(tmp_path / "in.csv", content) == ROWS


def test_what_is_skipped_is_named_by_line(tmp_path):
    _, notes = read(tmp_path / "in.csv", 'March\n\nid,review\n1,"a\nb"\n\n2,c\n')
    assert "line 1: above the header on line 3" in notes
    assert "line 6: blank" in notes


@pytest.mark.parametrize("heading", ["Review Text", " review_text ", "REVIEW-TEXT\xa0"])
def test_a_heading_is_found_in_any_case_and_keeps_its_spelling(tmp_path, heading):
    (row,), _ = read(tmp_path / "in.csv", f"{heading},id\nfine,1\n", ["review_text"])
    assert row.key("review_text") == heading
    assert row.key("review") is None


@pytest.mark.parametrize(
    ("content", "message", "flags", "first"),
    [
        ("a,review,b;review;c\n1,2,3;4;5\n", "--delimiter", {"delimiter": "semicolon"}, "4"),
        ("by,shop\nid,review\n1,fine\n", "--header-row 2", {"header_row": 2}, "fine"),
    ],
)
def test_an_ambiguous_table_names_the_flag_that_settles_it(
    tmp_path, content, message, flags, first
):
    with pytest.raises(RefusedError, match=message):
        read(tmp_path / "in.csv", content)
    assert fields(tmp_path / "in.csv", **flags)[0]["review"] == first


@pytest.mark.parametrize(
    "content",
    [
        "id,kind\n1,post\n2,review\n3,post\n",
        "id,text,kind\n1,Loved it,\n2,Hated it,review\n3,Fine,post\n",
        "id,kind\n1,post\n\n2,review\n3,post\n",
        "text,kind\nLoved it,post\n\nHated it,review\nFine,post\n",
        ",text,kind\n0,Hated it,review\n1,Fine,post\n",
    ],
)
def test_a_value_that_equals_the_field_name_never_drops_the_rows_above_it(tmp_path, content):
    with pytest.raises(RefusedError, match=r'no column "review". It has: .*kind.*--header-row'):
        read(tmp_path / "in.csv", content)


@pytest.mark.parametrize("content", ["1,good\n2,bad\n", "good,yes\nfine,yes\n", "I like it.\nNo\n"])
def test_a_table_with_no_header_is_refused_where_the_job_names_no_field(tmp_path, content):
    with pytest.raises(RefusedError, match="--header-row 0"):
        read(tmp_path / "in.csv", content, needs=())


@pytest.mark.parametrize(
    ("content", "first"),
    [
        (",words\n0,good\n1,bad\n", {"column_1": "0", "words": "good"}),
        ("text\ngood, cheap\nbad, slow\n", {"text": "good, cheap"}),
        ("town,2023,1,2\nAshby,5,6,7\n", {"town": "Ashby", "2023": "5", "1": "6", "2": "7"}),
        (
            '"text"\t"n"\n"a"\t"good"\t5\n"b"\t"bad"\t1\n',
            {"column_1": "a", "text": "good", "n": "5"},
        ),
        ('"words"\n"1","good"\n"2","bad"\n', {"column_1": "1", "words": "good"}),
        ('"March"\n"id","words"\n"1","good"\n', {"id": "1", "words": "good"}),
    ],
)
def test_a_short_or_odd_header_is_still_the_header(tmp_path, content, first):
    assert fields(tmp_path / "in.csv", content, needs=())[0] == first


def test_a_comma_too_many_in_every_row_is_not_taken_for_row_names(tmp_path):
    rows, _ = read(tmp_path / "in.csv", "id,review\n1,good,cheap\n2,bad,slow\n")
    assert [bool(row.problem) for row in rows] == [True, True]


def test_a_backslash_escapes_a_quotation_mark_where_the_row_needs_it_to(tmp_path):
    cells = [r'"40\" in C:\tv"', r'"\"a\", b"', '"x\n\\"y\\""', r'"a 40\", b"', r'"C:\dir\"']
    rows = fields(tmp_path / "in.csv", "review,n\n" + "".join(f"{cell},1\n" for cell in cells))
    expected = [r'40" in C:\tv', '"a", b', 'x\n"y"', 'a 40", b', "C:\\dir\\"]
    assert [row["review"] for row in rows] == expected


def test_two_columns_that_could_be_the_field_are_refused(tmp_path):
    with pytest.raises(RefusedError, match='2 columns that could be "review"'):
        read(tmp_path / "in.csv", "Review,REVIEW\na,b\n")


def test_header_row_zero_reads_a_table_with_no_header(tmp_path):
    rows = fields(tmp_path / "in.csv", "1,a\n2,b\n", ["column_2"], header_row=0)
    assert rows == [{"column_1": "1", "column_2": "a"}, {"column_1": "2", "column_2": "b"}]


def test_one_column_keeps_its_commas_and_its_empty_values(tmp_path):
    rows = fields(tmp_path / "in.csv", 'review\nGood, cheap\n""\n"a ""b"""\nx; y\n')
    assert [row["review"] for row in rows] == ["Good, cheap", "", 'a "b"', "x; y"]


def test_blank_and_repeated_headings_come_back_as_they_were(tmp_path):
    content = ",a,a,review\r\n0,x,y,z\r\n"
    assert fields(tmp_path / "in.csv", content) == [
        {"column_1": "0", "a": "x", "a_2": "y", "review": "z"}
    ]
    convert(tmp_path / "in.csv", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes() == content.encode()


@pytest.mark.parametrize("line", ['2,"never closed,x', "2,good, cheap,x", '2,"a "b", c",x'])
@pytest.mark.parametrize("after", ["3,c,x", '3,"c",x'])
def test_a_broken_line_is_one_error_row_that_keeps_its_text(tmp_path, line, after):
    rows, _ = read(tmp_path / "in.csv", f"id,review,tag\n1,a,x\n{line}\n{after}\n4,d,x\n")
    assert [(row.line, bool(row.problem)) for row in rows] == [(n, n == 3) for n in (2, 3, 4, 5)]
    assert rows[1].fields["raw"] == line
    assert rows[2].fields["review"] == "c"


def test_quotation_marks_that_are_not_doubled_stay_in_the_text(tmp_path):
    rows = fields(tmp_path / "in.csv", 'id,review\n1,"Great" it is not\n2,a 5" disk\n')
    assert [row["review"] for row in rows] == ['"Great" it is not', 'a 5" disk']


def test_two_stray_marks_never_join_rows_in_silence(tmp_path):
    content = 'id,review,tag\n1,"open,x\n2,b,x\n3,5 inch",x\n'
    assert "line 2: a quoted cell runs over" in read(tmp_path / "in.csv", content)[1]
    rows = fields(tmp_path / "in.tsv", content.replace(",", "\t"))
    assert [row["review"] for row in rows] == ['"open', "b", '5 inch"']


def test_a_space_after_a_closing_mark_is_allowed_on_a_short_last_line(tmp_path):
    assert fields(tmp_path / "in.csv", 'review,b,c\n"a" ,b')[0] == {
        "review": "a",
        "b": "b",
        "c": "",
    }


def test_a_short_row_is_filled_out_and_noted(tmp_path):
    rows, notes = read(tmp_path / "in.csv", "review,tag\na,x\nb\nc,x\n")
    assert rows[1].fields == {"review": "b", "tag": ""}
    assert "line 3: fewer cells" in notes


def test_a_cell_may_be_long_but_not_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 400_000)
    content = f'id,review\n1,"{"x" * 300_000}"\n2,"{"x" * 500_000}"\n3,c\n'
    rows, _ = read(tmp_path / "in.csv", content)
    assert [row.problem for row in rows] == [None, limits.TOO_LONG, None]
    assert len(rows[0].fields["review"]) == 300_000


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r\n=1"])
def test_the_models_text_is_never_a_formula(tmp_path, text):
    added = {"llm_output": text, "parsed": {"a": text, "n": -3}, "predicted_label": "-1"}
    notes = write(tmp_path / "out.csv", [{"own": text}], [added])
    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file))[1] == [text, "'" + text, "'" + text, "-3", "-1"]
    assert "formula" in notes


def test_a_file_from_excel_goes_back_in_the_form_that_excel_opens(tmp_path):
    (tmp_path / "in.csv").write_bytes(SEMICOLONS.encode("cp1252"))
    convert(tmp_path / "in.csv", tmp_path / "out.csv")
    expected = SEMICOLONS.replace("\n", "\r\n").encode("utf-8-sig")
    assert (tmp_path / "out.csv").read_bytes() == expected


@given(cells=st.lists(st.tuples(TEXT, TEXT), max_size=6), delimiter=st.sampled_from(",;|"))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, cells, delimiter):
    table = [["id", "review", "more"], *([str(i), *pair] for i, pair in enumerate(cells))]
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=delimiter).writerows(table)
    rows = fields(tmp_path / "in.csv", text.getvalue())
    assert [list(row.values()) for row in rows] == table[1:]


@given(body=st.lists(TEXT, max_size=8).map("".join))
def test_no_letter_of_a_broken_table_is_lost(tmp_path, body):
    rows, _ = read(tmp_path / "in.csv", "id,review\n" + body)
    kept = "".join(row.fields.get("raw") or "".join(row.fields.values()) for row in rows)
    assert [c for c in kept if c.isalpha()] == [c for c in body if c.isalpha()]
