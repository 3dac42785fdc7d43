"""Jobs whose input is several files."""

import csv
import datetime
import errno
import gzip
import json
import re
import tempfile
from pathlib import Path

import openpyxl
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904
from support.embedders import HIDDEN, write_embedder
from support.jobs import read_rows, write_rows
from support.pdfs import write_pdf
from support.tables import workbook

import rowmill
from rowmill.cli.main import main
from rowmill.errors import RefusedError
from rowmill.jobs.opening import open_job
from rowmill.jobs.sink import Sink
from rowmill.options import Options

OUT = Path("d/out.jsonl")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir()
    Path("d/a.csv").write_text("id,review,label\n1,great,positive\n2,awful,positive\n")
    write_rows(Path("d/b.jsonl"), ['{"Review": "great too", "price": 1.50}'])


def rows_of(input, **settings):
    with open_job(input, Options.of(settings), OUT) as (job, _):
        return [row.fields for row in job.rows()]


def test_tables_are_joined_by_name_and_an_unreadable_file_is_an_error_row(capsys):
    workbook(S=[["REVIEW ", "id"], ["awful too", 4]]).save("d/c.xlsx")
    Path("d/broken.xlsx").write_bytes(b"PK\x03\x04 cut short")
    assert main(["run", "d/a.csv", "d/[bc]*", "-o", "out.csv", "--mock", "--sheet", "S"]) == 3
    with Path("out.csv").open(encoding="utf-8-sig") as file:
        table = list(csv.reader(file))
    assert [row[:6] for row in table] == [
        ["id", "review", "label", "price", "source", "llm_output"],
        ["1", "great", "positive", "", "d/a.csv", "positive"],
        ["2", "awful", "positive", "", "d/a.csv", "negative"],
        ["", "great too", "", "1.50", "d/b.jsonl", "positive"],
        ["", "", "", "", "d/broken.xlsx", ""],
        ["4", "awful too", "", "", "d/c.xlsx", "negative"],
    ]
    assert "damaged" in table[4][-1]
    assert "d/broken.xlsx: It is a damaged" in capsys.readouterr().err


def test_a_document_is_one_row_and_its_name_is_not_taken_for_the_text():
    Path("e").mkdir()
    Path("e/my notes.txt").write_text("One line.\nAnother.\n\n")
    write_pdf(Path("e/scan 1.pdf"), ["A page."])
    assert rows_of("e", question="Why?") == [
        {"text": "One line.\nAnother.", "source": "e/my notes.txt"},
        {"text": "A page.", "source": "e/scan 1.pdf"},
    ]
    assert rows_of("e/scan 1.pdf")[0]["text"] == "A page."
    assert len(rows_of("e/*.txt", format="txt")) == 2


def test_a_gzipped_pdf_by_itself_is_a_document():
    Path("a.pdf.gz").write_bytes(gzip.compress(write_pdf(Path("a.pdf"), ["A page."]).read_bytes()))
    assert rows_of("a.pdf.gz") == [{"text": "A page.", "source": "a.pdf.gz"}]


def test_another_jobs_reuse_file_is_not_taken_for_a_document():
    rowmill.run("d/a.csv", "out.csv", mock=True, reuse="d/z.db")
    assert rows_of("d")[-1] == {"source": "d/z.db"}


def test_a_source_column_of_the_users_own_is_kept():
    Path("d/c.csv").write_text("review,source\nfine,shop\n")
    assert rows_of("d")[-1] == {"review": "fine", "source": "shop", "source_2": "d/c.csv"}


def test_dates_stay_right_across_workbooks_of_two_epochs():
    book = workbook(S=[["review", "day"], ["fine", datetime.date(2024, 5, 6)]])
    book.save("1900.xlsx")
    book.epoch = CALENDAR_MAC_1904
    book.save("1904.xlsx")
    rowmill.run("*.xlsx", "out.xlsx", mock=True)
    days = [cell.value for cell in openpyxl.load_workbook("out.xlsx").active["B"][1:]]
    assert days == [datetime.datetime(2024, 5, 6)] * 2


def test_a_job_resumes_beside_its_own_files_unless_an_input_has_changed(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    settings = {"mock": True, "report": "d/report.json"}
    rowmill.run("d", OUT, **settings)
    unbroken = OUT.read_bytes()
    assert b'{"Review": "great too", "price": 1.50, "source": "d/b.jsonl", ' in unbroken
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sink, "finish", interrupt)
        rowmill.run("d", OUT, **settings)
    Path("d/new.csv").write_text("review\nfine\n")
    with pytest.raises(RefusedError, match="the input changed"):
        rowmill.run("d", OUT, **settings)
    Path("d/new.csv").unlink()
    as_a_shell_would = sorted(Path("d").iterdir())
    assert rowmill.run(as_a_shell_would, OUT, **settings).resumed_rows == 3
    assert OUT.read_bytes() == unbroken


def test_a_named_input_is_never_replaced():
    with pytest.raises(RefusedError, match=r"d/a\.csv is an input"):
        rowmill.run(["d/b.jsonl", "d/a.csv"], "d/a.csv", mock=True)


def test_eval_names_the_file_of_a_mistake(capsys):
    assert main(["eval", "d", "--mock", "--json"]) == 0
    [mistake] = json.loads(capsys.readouterr().out)["models"][0]["questions"]["label"]["mistakes"]
    assert mistake["place"] == "d/a.csv, line 3"


def test_embed_takes_a_folder(tmp_path_factory):
    model = write_embedder(tmp_path_factory.mktemp("embedder"))
    assert main(["embed", "d", "-o", str(OUT), "--model", str(model), "--threads", "1"]) == 0
    found = [(row["source"], len(row["embedding"])) for row in read_rows(OUT)]
    assert found == [("d/a.csv", HIDDEN), ("d/a.csv", HIDDEN), ("d/b.jsonl", HIDDEN)]


def fail(number):
    def raising(*_, **__):
        raise OSError(number, "It failed")

    return raising


def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr("pickle.dumps", fail(errno.ENOSPC))
    with pytest.raises(RefusedError, match=f"temporary folder {re.escape(tempfile.gettempdir())}"):
        rows_of("d")


def test_a_report_that_cannot_be_written_is_refused_before_the_work(monkeypatch):
    monkeypatch.setattr(Path, "touch", fail(errno.EACCES))
    with pytest.raises(RefusedError, match=r"Cannot write report\.json"):
        rowmill.run("d", mock=True, report="report.json")


def test_the_mock_says_which_file_it_replaces(caplog):
    Path("real.csv").touch()
    rowmill.run("d", "real.csv", mock=True)
    assert "real.csv exists, and will be replaced" in caplog.text
