"""Whole jobs on the mock: intake, refusals and the fields of the output."""

import csv
import json
import logging
import os
import subprocess
import sys
import tracemalloc

import pytest
from support.jobs import EXAMPLE, read_rows, reviews, write_rows

import rowmill
from rowmill.errors import RefusedError
from rowmill.executors import answering

REPORT_KEYS = """rows failed_rows resumed_rows load_seconds inference_seconds rows_per_second
prompt_tokens computed_prompt_tokens output_tokens output_tokens_per_second accuracy backend
workers""".split()  # noqa: SIM905


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


def test_rows_keep_their_fields_and_order_and_the_report_has_every_figure(tmp_path, output):
    path = tmp_path / "report.json"
    report = rowmill.run(EXAMPLE, output, mock=True, report=path, devices=["cpu", "cpu"])
    rows, added = read_rows(output), ["llm_output", "predicted_label", "label_probs"]
    for before, after in zip(read_rows(EXAMPLE), rows, strict=True):
        assert list(after) == [*before, *added, "finish_reason", "error"]
        assert after.items() >= before.items()
    assert json.loads(path.read_text()) == report
    assert report.keys() >= set(REPORT_KEYS)
    assert report.accuracy == sum(row["label"] == row["predicted_label"] for row in rows) / 48
    assert sum(worker["rows"] for worker in report.workers) == report.rows == 48
    assert report.workers[1].keys() >= {"device", "rows", "load_seconds", "busy_seconds"}


def test_bad_rows_are_listed_by_line_and_become_error_rows(tmp_path, output, caplog):
    rows = [{"review": "great"}, '{"review": "cut', "[1]", {"id": 4}, {"review": " "}]
    rows += [{"review": "moss " * 20_000}, {"Review ": "awful \ud83d"}]
    source = write_rows(tmp_path / "in.jsonl", rows)
    assert rowmill.run(source, output, mock=True).failed_rows == 5
    written = read_rows(output)
    assert [row["predicted_label"] for row in written] == ["positive", *[None] * 5, "negative"]
    assert [row["finish_reason"] for row in written] == ["stop", *["error"] * 5, "stop"]
    assert written[1]["raw"] == '{"review": "cut'
    assert written[3]["id"] == 4
    for words in ("line 2: It is not valid", "line 3: It is a list", "line 4: It has no", "line 5"):
        assert words in caplog.text

    with pytest.raises(RefusedError, match=r"(?s)4 bad rows.*--strict.*line 5"):
        rowmill.run(source, tmp_path / "strict.jsonl", mock=True, strict=True)
    assert not list(tmp_path.glob("*strict*"))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, r'no field "review". It has: id, text. Use --text-field text'),
        ({"prompt": "{txet}"}, r"Write \{text\} in the prompt"),
        ({"text_field": "text", "label_field": "gold"}, 'no field "gold"'),
    ],
)
def test_a_field_that_no_row_has_is_refused_with_those_that_exist(output, settings, words):
    source = write_rows(output.with_name("in.jsonl"), [{"id": 1, "text": "great"}])
    with pytest.raises(RefusedError, match=words):
        rowmill.run(source, output, mock=True, **settings)


def test_a_field_that_would_be_overwritten_needs_a_prefix(tmp_path, output):
    source = write_rows(tmp_path / "in.jsonl", [*reviews(3), {"review": "great", "error": "mine"}])
    with pytest.raises(RefusedError, match="--output-prefix"):
        rowmill.run(source, output, mock=True)
    rowmill.run(source, output, mock=True, output_prefix="new_")
    row = read_rows(output)[3]
    assert (row["error"], row["new_error"], row["new_llm_output"]) == ("mine", None, "positive")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"temprature": 1}, "Did you mean temperature"),
        ({"labels": ["a", "b"]}, "--labels needs a prompt"),
        ({"schema": {"type": "object"}}, "--schema needs a prompt"),
        ({"prompt": "{review}", "labels": "ab"}, "list of strings"),
        ({"prompt": "{review}", "labels": ["a", "a"]}, "twice"),
        ({"prompt": "{review}", "label_mode": "score"}, "needs --labels"),
        ({"prompt": "{review}", "n": 3}, "temperature 0"),
        ({"prompt": "{review}", "schema": "absent.json"}, "--schema: There is no file"),
        ({"n": 3, "temperature": 1}, "--label-mode generate"),
        ({"prompt": "a", "prompt_file": "b"}, "not both"),
        ({"sample": 3}, "not both"),
        ({"workers": 2}, "needs --ray"),
        ({"limit": 0}, "--limit"),
        ({"devices": ["gpu"]}, "no device"),
        ({"report": EXAMPLE}, "would replace"),
        ({"report": "absent/report.json"}, "no folder"),
    ],
)
def test_settings_that_cannot_work_are_refused_and_leave_nothing(output, settings, words):
    with pytest.raises(RefusedError, match=words):
        rowmill.run(EXAMPLE, output, mock=True, **settings)
    assert not list(output.parent.iterdir())


def test_the_output_never_replaces_the_input(tmp_path):
    source = write_rows(tmp_path / "in.jsonl", reviews(2))
    with pytest.raises(RefusedError, match="is the input"):
        rowmill.run(source, source, mock=True)
    assert read_rows(source) == reviews(2)


@pytest.mark.skipif(os.name != "posix", reason="Windows takes any ~name for a user's folder")
def test_a_tilde_that_names_no_user_is_part_of_a_files_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "~in.jsonl", reviews(2))
    (tmp_path / "~prompt.txt").write_text("Sum up: {review}")
    files = {"prompt_file": "~prompt.txt", "report": "~report.json", "reuse": "~answers.db"}
    rowmill.run("~in.jsonl", "~out.jsonl", mock=True, **files)
    assert len(read_rows(tmp_path / "~out.jsonl")) == 2
    assert all((tmp_path / name).exists() for name in files.values())


def test_a_table_gets_flat_columns_and_the_summary_a_confusion_table(tmp_path, caplog):
    caplog.set_level(logging.INFO, "rowmill")
    source, prompt = tmp_path / "in.csv", tmp_path / "prompt.txt"
    source.write_text("Text;Label\nit was late;LATE\nlost it;late\nlost\x1b[2J;\n", "utf-8-sig")
    prompt.write_text("Topic of {text}?\r\n", "utf-16")
    report = rowmill.run(
        source, tmp_path / "out.csv", mock=True, prompt_file=prompt, labels=["late", "lost"]
    )
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter=";"))
    assert [row["predicted_label"] for row in rows] == ["late", "lost", "lost"]
    assert float(rows[0]["label_probs.late"]) == 0.75
    assert report.accuracy == 0.5
    assert report.confusion == {"late": {"late": 1, "lost": 1}}
    assert "Accuracy: 50.0% (1 of 2)" in caplog.text


def test_the_mock_fills_a_schema(output):
    schema = {"type": "object", "properties": {"stars": {"enum": [4, 5]}, "a": {"type": "array"}}}
    rowmill.run(EXAMPLE, output, mock=True, prompt="{review}", schema=schema, limit=2)
    assert [row["parsed"] for row in read_rows(output)] == [{"stars": 4, "a": []}] * 2


def test_memory_does_not_grow_with_the_file(tmp_path, output, monkeypatch):
    monkeypatch.setattr(answering, "WINDOW_CHARACTERS", 100_000)

    def peak(count):
        rows = ({"review": f"{index} {'x' * 1000}"} for index in range(count))
        source = write_rows(tmp_path / "in.jsonl", rows)
        tracemalloc.start()
        try:
            assert rowmill.run(source, output, mock=True, batch_size=32).rows == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1500) + 2_000_000 > peak(7500)  # the rows added are 6 MB


def test_a_script_needs_no_main_guard_and_the_coordinator_stays_light(tmp_path, tiny_model):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, rowmill\n"
        f"rowmill.run(None, 'out.jsonl', sample=4, model={str(tiny_model)!r}, devices=['cpu'])\n"
        "print(sorted({'numpy', 'tokenizers', 'torch', 'pydantic'} & set(sys.modules)))\n"
    )
    printed = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    assert printed == "[]\n"
    assert len(read_rows(tmp_path / "out.jsonl")) == 4
