import datetime as dt
import json
import tempfile

import openpyxl
import pytest
import xlsxwriter
from openpyxl.utils.datetime import MAC_EPOCH
from support.tables import convert, fields, read, saved, with_parts, workbook, write

from rowmill.errors import RefusedError
from rowmill.formats import limits

TABLE = [["id", "review"], [1, "fine"]]
ROWS = [{"id": 1, "review": "fine"}]
SHEET = "xl/worksheets/sheet1.xml"


def sheet_xml(rows):
    return f'<x:worksheet xmlns:x="urn:any"><x:sheetData>{rows}</x:sheetData></x:worksheet>'


def cells(path):
    return list(openpyxl.load_workbook(path).active.iter_rows())


def test_a_title_an_offset_and_blank_rows_read_like_a_clean_sheet(tmp_path):
    rows = [["March"], [], [None, "id", "review"], [], [None, 1, "fine"], [None, " "]]
    found, notes = read(tmp_path / "in.xlsx", saved(workbook(A=rows)))
    assert [(row.line, row.fields) for row in found] == [(5, ROWS[0])]
    assert "row 1: above the header on row 3" in notes
    assert "row 4: blank" in notes
    assert fields(tmp_path / "in.xlsx", header_row=3) == ROWS


def test_the_only_sheet_with_the_field_is_read_and_the_others_are_named(tmp_path):
    rows, notes = read(tmp_path / "in.xlsx", saved(workbook(Notes=[["a"], ["b"]], Data=TABLE)))
    assert [row.fields for row in rows] == ROWS
    assert 'and not "Notes"' in notes


def test_two_sheets_with_the_field_need_the_flag(tmp_path):
    path = tmp_path / "in.xlsx"
    with pytest.raises(RefusedError, match=r'"May", "June"\. Say which, as with --sheet'):
        read(path, saved(workbook(May=[["review"], ["x"]], June=TABLE)))
    assert fields(path, sheet="june") == fields(path, sheet=2) == ROWS
    with pytest.raises(RefusedError, match='It has: "May", "June"'):
        read(path, sheet="July")


@pytest.mark.parametrize("from_1904", [False, True])
def test_values_and_number_formats_pass_through(tmp_path, from_1904):
    values = {
        "day": dt.date(2024, 2, 29),
        "moment": dt.datetime(2024, 1, 2, 3, 4, 5),
        "time": dt.time(9, 30),
        "zip": 501,
        "share": 0.125,
        "code": "007",
        "flag": True,
        "error": "#N/A",
        "empty": None,
    }
    book = workbook(Data=[list(values), list(values.values())])
    book.active["D2"].number_format, book.active["E2"].number_format = "00000", "0.0%"
    if from_1904:
        book.epoch = MAC_EPOCH
    path = tmp_path / "in.xlsx"
    assert fields(path, saved(book), needs=()) == [values | {"zip": "00501"}]
    convert(path, tmp_path / "out.xlsx")
    before, after = (
        [(cell.value, cell.data_type, cell.number_format) for cell in cells(each)[1]]
        for each in (path, tmp_path / "out.xlsx")
    )
    assert after == before
    convert(path, tmp_path / "out.csv")
    line = (tmp_path / "out.csv").read_text().splitlines()[1]
    assert line == "2024-02-29,2024-01-02T03:04:05,09:30:00,00501,0.125,007,true,#N/A,"


def test_rich_text_escapes_formulas_and_cells_with_no_address_are_read(tmp_path):
    rich = "<x:r><x:t>a_x000D_</x:t></x:r><x:r><x:t>b</x:t></x:r><x:rPh><x:t>no</x:t></x:rPh>"
    rich += "<x:rPh><x:r><x:t>nor</x:t></x:r></x:rPh>"
    xml = sheet_xml(
        f'<x:row><x:c t="inlineStr"><x:is>{rich}</x:is></x:c>'
        '<x:c s=""><x:f>1+1</x:f><x:v>2</x:v></x:c><x:c><x:f>2+2</x:f><x:v/></x:c></x:row>'
    )
    content = with_parts(workbook(A=[]), {SHEET: xml})
    (row,), notes = read(tmp_path / "in.xlsx", content, header_row=0)
    assert list(row.fields.values()) == ["a\rb", 2, "=2+2"]
    assert "last computed value" in notes
    assert "never been computed" in notes


def test_no_text_becomes_a_formula_or_an_error(tmp_path):
    write(tmp_path / "out.xlsx", [{"=A1": "=1+1"}], [{"llm_output": "=2+2", "e": "#N/A"}])
    found = [(cell.value, cell.data_type) for row in cells(tmp_path / "out.xlsx") for cell in row]
    assert found == [(text, "s") for text in ("=A1", "llm_output", "e", "=1+1", "=2+2", "#N/A")]


def test_a_number_that_excel_would_round_is_kept_as_text(tmp_path):
    texts = ["1234567890123456789", "0.30000000000000004", "1.50", "0.1234567890123456789", "1e999"]
    (tmp_path / "in.jsonl").write_text("".join(f'{{"n": {text}}}\n' for text in texts))
    convert(tmp_path / "in.jsonl", tmp_path / "out.xlsx")
    values = [row[0].value for row in cells(tmp_path / "out.xlsx")[1:]]
    assert values == [texts[0], 0.1 + 0.2, 1.5, texts[3], texts[4]]


def test_text_too_long_for_a_cell_goes_on_in_the_next_columns(tmp_path):
    text = "a" * 32_766 + "\U0001f9ed" * 20_000
    notes = write(tmp_path / "out.xlsx", [{"a": text, "b": 1}, {"a": "short", "b": 2}])
    header, first, second = ([cell.value for cell in row] for row in cells(tmp_path / "out.xlsx"))
    assert header == ["a", "a (continued)", "a (continued)_2", "b"]
    assert "".join(first[:3]) == text
    assert max(len(piece.encode("utf-16-le")) // 2 for piece in first[:3]) <= 32_767
    assert second == ["short", None, None, 2]
    assert "row 2: a cell holds 32,767" in notes


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({SHEET: sheet_xml(" " * 5_000_000)}, "500 times its size"),
        ({SHEET: '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>'}, "entities"),
        ({SHEET: sheet_xml("<x:row>")}, "damaged"),
        ({SHEET: sheet_xml('<x:row><x:c t="s"><x:v>9</x:v></x:c></x:row>')}, "damaged"),
        ({SHEET: sheet_xml("<x:c>" * 101)}, "limit of nesting"),
        ({SHEET: sheet_xml(f"<x:c><x:v>{'1' * 300_000}</x:v></x:c>")}, "limit of size"),
        ({SHEET: ""}, "damaged"),
        ({"_rels/.rels": "<Relationships/>"}, "not an xlsx workbook"),
    ],
)
def test_a_hostile_or_damaged_workbook_is_refused(tmp_path, monkeypatch, parts, message):
    monkeypatch.setattr(limits, "EXPANSION_ALLOWED_BYTES", 10**6)
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 100_000)
    with pytest.raises(RefusedError, match=message):
        read(tmp_path / "in.xlsx", with_parts(workbook(A=TABLE), parts))


def test_a_workbook_with_the_wrong_extension_is_still_read(tmp_path):
    (tmp_path / "in.csv").write_bytes(saved(workbook(A=TABLE)))
    convert(tmp_path / "in.csv", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == ROWS


def test_shared_strings_are_read_and_a_row_of_too_many_is_an_error_row(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 1000)
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([["id", "review"], ["x" * 600] * 2, ["é", "a\0_x0041_"]]):
            sheet.write_row(number, 0, row)
    (long, sound), _ = read(tmp_path / "in.xlsx")
    assert (long.problem, sound.fields) == (limits.TOO_LONG, {"id": "é", "review": "a\0_x0041_"})


def test_text_that_looks_like_a_sheets_own_markup_stays_text(tmp_path):
    texts = ["<r><t>a</t></r>", "_x005F_x000D_", "_x005F\0", " a\r\nb "]
    write(tmp_path / "out.xlsx", [{"review": text} for text in texts])
    assert fields(tmp_path / "out.xlsx") == [{"review": text} for text in texts]
    assert cells(tmp_path / "out.xlsx")[-1][0].value == texts[-1]


def test_the_working_folder_of_a_killed_run_is_removed_by_the_next(tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(tempfile.TemporaryDirectory, "_rmtree", lambda *_, **__: None)
        write(tmp_path / "out.xlsx", ROWS)
    assert len(list(tmp_path.iterdir())) == 2
    write(tmp_path / "out.xlsx", ROWS)
    assert list(tmp_path.iterdir()) == [tmp_path / "out.xlsx"]


def test_a_workbook_does_not_hold_the_time_at_which_it_was_written(tmp_path):
    write(tmp_path / "out.xlsx", ROWS)
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").properties.created.year == 1980
