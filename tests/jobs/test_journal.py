import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.jobs import read_rows

import rowmill
from rowmill.errors import RefusedError
from rowmill.jobs.journal import Journal

# Frozen: a job that release 0.1.0 left unfinished. Never regenerate these files.
FIXTURES = Path(__file__).parent / "fixtures"


def old_journal(path, *more):
    with closing(sqlite3.connect(path)) as db:
        db.executescript((FIXTURES / "journal_v1.sql").read_text() + "".join(more))
    return path


def test_a_journal_of_format_1_resumes(tmp_path):
    source = tmp_path / "in.jsonl"
    shutil.copy(FIXTURES / "journal_v1_input.jsonl", source)
    source.write_bytes(source.read_bytes().replace(b"\r\n", b"\n"))  # as Git on Windows leaves it
    journal = old_journal(tmp_path / "out.jsonl.journal")
    report = rowmill.run(
        source, tmp_path / "out.jsonl", mock=True, prompt="Sum up: {review}", temperature=0.5
    )
    outputs = [row["llm_output"] for row in read_rows(tmp_path / "out.jsonl")]
    assert outputs == ["kept from before", "negative", "also kept"]
    assert report.resumed_rows == 2
    assert not journal.exists()


def test_the_templates_date_is_that_of_the_first_run(tmp_path):
    with Journal(old_journal(tmp_path / "journal")) as journal:
        assert journal.date.isoformat() == "2025-01-02"


def test_a_later_format_is_refused_and_kept(tmp_path):
    path = old_journal(tmp_path / "journal", "PRAGMA user_version = 2;")
    before = path.read_bytes()
    with pytest.raises(RefusedError, match="format 2"):
        Journal(path)
    assert path.read_bytes() == before


def test_a_damaged_journal_is_refused_until_restart(tmp_path):
    path = tmp_path / "journal"
    path.write_bytes(b"not a database, " * 100)
    with pytest.raises(RefusedError, match=r"damaged.*--restart"):
        Journal(path)
    with Journal(path, restart=True) as journal:
        assert journal.rows == 0


def test_answers_come_in_order_and_stop_at_the_first_gap(tmp_path):
    with Journal(tmp_path / "journal") as journal:
        for row in (3, 1, 0):
            journal.add(row, f'{{"n":{row}}}')
        journal.commit()
        assert journal.answers(0, 9) == [{"n": 0}, {"n": 1}]
        assert journal.finished(1, 9) == {1, 3}


def test_a_second_opening_in_the_same_process_is_refused(tmp_path):
    with Journal(tmp_path / "journal"), pytest.raises(RefusedError, match="Another run"):
        Journal(tmp_path / "journal")
