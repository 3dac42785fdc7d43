"""The file that --reuse names."""

import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from support.frozen_model import write_frozen_adapter, write_frozen_model
from support.jobs import read_rows, reviews, write_rows

import rowmill
from rowmill.errors import RefusedError, RowmillError
from rowmill.jobs.reuse import store as stores
from rowmill.jobs.reuse.keys import ANSWER_RULES
from rowmill.jobs.reuse.store import Store

FROZEN = Path(__file__).parents[1] / "fixtures" / "reuse_v1.sql"
JOBS = [
    {},
    {"question": "Which mood?", "labels": ["good", "bad"]},
    {"task": {"questions": {"gist": {"type": "text", "instructions": "Sum it up."}}}},
]
# Its cache is so small that the transaction has reached the file when it dies.
KILLED = """
import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1])
db.execute("PRAGMA cache_size = 1")
db.execute("UPDATE answers SET value = zeroblob(999)")
os._exit(1)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "answers.db"


@pytest.fixture
def run(path, computed):
    def run(rows, **settings):
        source = write_rows(path.with_name("in.jsonl"), reviews(rows))
        settings = {"mock": True, "reuse": path, **settings}
        return rowmill.run(source, path.with_name("out.jsonl"), **settings)

    return run


def execute(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


@pytest.mark.parametrize("settings", JOBS)
def test_a_file_of_format_1_gives_its_answers(run, path, computed, settings):
    execute(path, FROZEN.read_text())
    assert (run(2, **settings).reused_rows, computed) == (2, [])
    output = path.with_name("out.jsonl").read_bytes()
    run(2, **settings, reuse=None)
    assert path.with_name("out.jsonl").read_bytes() == output


def model_jobs(folder):
    model = {"model": write_frozen_model(folder / "model"), "backend": "reference", "mock": None}
    written = {"prompt": "Sum up: {review}", "max_new_tokens": 3}
    adapted = written | {"adapter": write_frozen_adapter(folder / "adapter")}
    return [model | job for job in (*JOBS[:2], written, adapted)]


def test_a_models_stored_answers_are_found_and_are_still_what_it_answers(run, path):
    """If the answers differ on purpose, raise ANSWER_RULES and add a file for the new number."""
    execute(path, FROZEN.with_stem(f"reuse_v1_rules{ANSWER_RULES}").read_text())
    for settings in model_jobs(path.parent):
        assert run(2, **settings).reused_rows == 2
        stored = read_rows(path.with_name("out.jsonl"))
        run(2, **settings, reuse=None)
        for row, fresh in zip(stored, read_rows(path.with_name("out.jsonl")), strict=True):
            probs = pytest.approx(fresh.pop("label_probs", None), abs=1e-3)
            assert (row.pop("label_probs", None), row) == (probs, fresh)


def rewritten(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def foreign(path):
    path.unlink()
    execute(path, "PRAGMA journal_mode = WAL; CREATE TABLE answers (key, value, checksum)")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (rewritten(lambda _: b"id,text\n1,mine\n"), "not a file that --reuse made"),
        (foreign, "not a file that --reuse made"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "format 2, from a later release"),
        (rewritten(lambda data: data[: len(data) // 2]), "is damaged"),
        (rewritten(lambda data: data[:-4096] + bytes(4096)), "is damaged"),
        (rewritten(lambda data: data.replace(b": 0.75", b": 0.15", 1)), "its checksum"),
        (lambda path: execute(path, "DROP TABLE answers"), "is damaged"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_and_left_alone(run, path, spoil, message):
    run(200)
    spoil(path)
    before = {file.name: file.read_bytes() for file in path.parent.glob("answers*")}
    with pytest.raises(RefusedError, match=message):
        run(210)
    assert {file.name: file.read_bytes() for file in path.parent.glob("answers*")} == before


@pytest.mark.parametrize(
    ("name", "message"),
    [(".", "is a folder"), ("no/a.db", "There is no folder"), ("out.jsonl", "would replace")],
)
def test_a_place_that_cannot_hold_it_is_refused(run, path, name, message):
    with pytest.raises(RefusedError, match=message):
        run(1, reuse=path.parent / name)


def test_a_kill_in_the_middle_of_a_commit_leaves_it_whole(run, path):
    run(200)
    before = path.read_bytes()
    subprocess.run([sys.executable, "-I", "-c", KILLED, path], check=False)
    assert path.read_bytes() != before
    assert run(200).reused_rows == 200
    assert [file.name for file in path.parent.glob("answers*")] == [path.name]


def test_several_jobs_make_and_fill_it_at_once(path):
    keys = [os.urandom(16) for _ in range(30)]

    def fill(share):
        with Store(path) as store:
            for key in keys[share::2] + keys[:5]:
                store.put(key, f'"{key.hex()}"')
                store.commit()
                assert store.get([key])

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(fill, range(2)))
    with Store(path) as store:
        assert store.get(keys) == {key: f'"{key.hex()}"' for key in keys}


def test_a_lock_that_is_never_freed_is_named(run, path, monkeypatch):
    run(1)
    monkeypatch.setattr(stores, "WAIT_SECONDS", 0.01)
    with closing(sqlite3.connect(path)) as db, pytest.raises(RowmillError, match="locked"):
        db.execute("BEGIN EXCLUSIVE")
        run(1)
