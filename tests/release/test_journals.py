import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.jobs import read_rows

from rowmill.backends.cpu import kernels

JOBS = json.loads((Path(__file__).parent / "journals" / "jobs.json").read_text("utf-8"))


def restore(folder, name):
    """Returns the stored rows. Their texts are marked, so that one computed again would differ."""
    script = (folder / f"{name}.sql").read_text("utf-8")
    for key in ("llm_output", "content"):
        script = script.replace(f'"{key}":"', f'"{key}":"stored ')
    with closing(sqlite3.connect(folder / "out.jsonl.journal")) as db:
        db.executescript(script)
        return {row: json.loads(fields) for row, fields in db.execute("SELECT * FROM answers")}


@pytest.mark.parametrize("name", JOBS)
def test_an_unfinished_job_resumes_with_its_stored_rows_unchanged(name, folder, command):
    stored = restore(folder, name)
    assert "stored " in json.dumps(stored)
    done = command("run", *JOBS[name], "-o", "out.jsonl", "--report", "report.json")
    rows = read_rows(folder / "out.jsonl") if done.status in (0, 3) else pytest.fail(done.err)
    report = json.loads((folder / "report.json").read_text("utf-8"))
    assert (report["rows"], report["resumed_rows"]) == (len(stored) + 2, len(stored))
    prefix = "ai_" if "--output-prefix" in JOBS[name] else ""
    for index, fields in stored.items():
        assert {key: rows[index][prefix + key] for key in fields} == fields
    assert all(list(row) == list(rows[0]) for row in rows[:4])
    assert not (folder / "out.jsonl.journal").exists()


@pytest.mark.parametrize(
    ("name", "change"),
    [("built_in", ["--limit", "3"]), ("sampling", ["--seed", "8"]), ("labels", ["--raw"])],
)
def test_another_job_is_refused_by_name_and_the_journal_stays(name, change, folder, command):
    restore(folder, name)
    done = command("run", *JOBS[name], *change, "-o", "out.jsonl")
    assert done.status == 2 and change[0] in done.err and "--restart" in done.err
    assert (folder / "out.jsonl.journal").exists()


@pytest.mark.parametrize("precision", ["int8", "w8a16"])
def test_w8a16_keeps_to_the_arithmetic_of_the_releases_int8(precision, folder, command):
    stored, isa = restore(folder, "model_int8"), kernels.instruction_set()
    with closing(sqlite3.connect(folder / "out.jsonl.journal")) as db, db:
        db.execute("UPDATE meta SET value = replace(value, 'avx2', ?)", [isa])
    words = [precision if word == "int8" else word for word in JOBS["model_int8"]]
    done = command("run", *words, "-o", "out.jsonl")
    assert read_rows(folder / "out.jsonl")[0].items() >= stored[0].items(), done.err
    differs = precision == "int8" and bool(kernels.extension().byte_layout(isa)[0])
    assert ("may differ" in done.err, "--precision w8a16 keeps" in done.err) == (differs, differs)
