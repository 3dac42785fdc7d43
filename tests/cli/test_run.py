import json
import shutil
import subprocess

import pytest
from support.jobs import EXAMPLE, read_rows, start

from rowmill.cli.main import main


@pytest.fixture(autouse=True)
def beside_the_example(tmp_path, monkeypatch):
    shutil.copy(EXAMPLE, tmp_path)
    monkeypatch.chdir(tmp_path)


def test_the_mock_runs_offline_on_two_workers(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "no-models"))
    command = "run --mock --devices cpu cpu --input reviews.jsonl --output results_mock.jsonl"
    assert main([*command.split(), "--batch-size", "4"]) == 0
    assert len(read_rows(tmp_path / "results_mock.jsonl")) == 48
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "No model is loaded" in printed.err


def test_bare_mock_prints_generated_reviews(capsys):
    assert main(["run", "--mock"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["id"] for row in rows] == list(range(1, 49))


def test_a_real_model_generates_labels(tmp_path, smol):
    command = (
        "run --devices cpu --input reviews.jsonl --output results.jsonl --batch-size 1 "
        f"--max-input-tokens 192 --max-new-tokens 8 --label-mode generate --model {smol} --limit 3"
    )
    assert main(command.split()) == 0
    rows = read_rows(tmp_path / "results.jsonl")
    assert all(row["llm_output"] and "label_probs" not in row for row in rows)
    assert any(row["predicted_label"] for row in rows)


def test_standard_input_to_standard_output_with_an_error_row_exits_3():
    with start("-", "--mock", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        printed, _ = job.communicate('{"review": "great"}\n{"review": ""}\n')
    assert job.returncode == 3
    assert [json.loads(line)["llm_output"] for line in printed.splitlines()] == ["positive", None]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run", "There is no input"),
        ("run absent.csv --mock", "absent.csv"),
        ("run --mock --devices cpu reviews.jsonl", "--devices took reviews.jsonl"),
        ("run --mock --prompt {review} --labels a b reviews.jsonl", "--labels took reviews.jsonl"),
        ("run --mock reviews.jsonl --input other.csv", "two inputs"),
        ("run reviews.jsonl --model ./absent", "no folder"),
    ],
)
def test_a_refusal_exits_2(capsys, command, words):
    assert main(command.split()) == 2
    assert words in capsys.readouterr().err
