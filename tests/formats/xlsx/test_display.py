"""A cell reaches the model as a person sees it, and a workbook of answers is pleasant to open."""

import openpyxl
import pytest
from support.jobs import read_rows
from support.tables import convert, fields, read, saved, workbook, write

from rowmill.formats.xlsx.workbook import StoredCell, shown
from rowmill.jobs.opening import open_job
from rowmill.options import Options

AFTERNOON = 45720.604166666664  # 2025-03-04 14:30


@pytest.mark.parametrize(
    ("code", "number", "text"),
    [
        (0, 0.1 + 0.2, "0.3"),
        (0, 12345678901234567890, None),
        (2, 2.675, "2.68"),
        (3, -1234567.8, "-1,234,568"),
        (11, 99999.9, "1.00E+05"),
        (44, -1234.5, "$(1,234.50)"),
        ("#,##0.00\\ [$€-407];[Red]\\-#,##0.00\\ [$€-407]", -5, "-5.00 €"),
        ('"Yes";"Yes";"No"', 0, "No"),
        ('[>=1000000]0.0,,"M";0', 2_500_000, "2.5M"),
        ("[<=9999999]###-####;(###) ###-####", 5551234567, "(555) 123-4567"),
        ('General" kg"', 1.5, "1.5 kg"),
        ('# ?/? "in"', 1.25, "1 1/4 in"),
        (";;;", 5, None),
        (14, AFTERNOON, None),
        ("mmm\\-yy", AFTERNOON, "Mar-25"),
        ("dddd d/m/yyyy h:mm AM/PM", AFTERNOON, "Tuesday 4/3/2025 2:30 PM"),
        ("[h]:mm", 1.25, "30:00"),
        ("mm:ss.0", 61.5 / 86_400, "01:01.5"),
    ],
)
def test_a_number_is_shown_in_its_format(code, number, text):
    assert shown(StoredCell("n", repr(number), code), from_1904=False) == text


def test_the_model_reads_what_is_shown_and_the_output_keeps_the_number(tmp_path):
    book = workbook(A=[["Rate"], [0.075]])
    book.active["A2"].number_format = "0.0%"
    book.save(tmp_path / "in.xlsx")
    with open_job(tmp_path / "in.xlsx", Options.of({"prompt": "{rate}"})) as (job, _):
        assert list(map(job.item, job.rows())) == [("7.5%",)]
    convert(tmp_path / "in.xlsx", tmp_path / "out.jsonl")
    assert read_rows(tmp_path / "out.jsonl") == [{"Rate": 0.075}]


def test_merged_cells_count_wherever_they_show(tmp_path):
    book = workbook(
        A=[
            ["March"],
            ["product", "review", "scores"],
            [None, None, "look", "use"],
            ["Kettle", "good", 1, 2],
            [None, "leaks", 3],
            [None, "loud"],
            [None, "dim", 4, 5],
        ]
    )
    for area in ("A1:D1", "A2:A3", "B2:B3", "C2:D2", "A4:A6", "C5:E6"):
        book.active.merge_cells(area)
    rows = fields(tmp_path / "in.xlsx", saved(book))
    assert list(rows[0]) == ["product", "review", "look", "use"]
    assert [list(row.values()) for row in rows] == [
        ["Kettle", "good", 1, 2],
        ["Kettle", "leaks", 3, 3],
        ["Kettle", "loud", 3, 3],
        [None, "dim", 4, 5],
    ]


def test_a_hidden_row_is_read_with_a_note(tmp_path):
    book = workbook(A=[["review"], ["good"], ["bad"]])
    book.active.row_dimensions[2].hidden = True
    rows, notes = read(tmp_path / "in.xlsx", saved(book))
    assert (len(rows), "row 2: hidden" in notes) == (2, True)


def test_the_output_has_a_frozen_header_filters_widths_and_percentages(tmp_path):
    rows = [{"id": 1, "review": "long " * 50, "city": "東京都千代田区"}] * 2
    write(tmp_path / "out.xlsx", rows, [{"label_probs": {"yes": 0.8125}, "level": 1.5}] * 2)
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert (sheet.freeze_panes, sheet.auto_filter.ref, sheet["A1"].font.b) == ("A2", "A1:E3", True)
    assert [int(sheet.column_dimensions[letter].width) for letter in "ABC"] == [6, 60, 16]
    assert [(cell.value, cell.number_format) for cell in sheet[2][3:]] == [
        (0.8125, "0.0%"),
        (1.5, "General"),
    ]
