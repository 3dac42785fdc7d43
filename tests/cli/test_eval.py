import json

import pytest
from support.jobs import write_rows

from rowmill.cli.main import main

# The mock answers with the label that a text names, at 75% if it names only that one.
ROWS = [
    *({"text": f"spam {n}", "label": "spam"} for n in range(6)),
    {"text": "ham 1", "label": "ham"},
    {"text": "spam but not", "label": "Ham"},
    {"text": "no answer", "label": ""},
    {"text": "another answer", "label": "eggs"},
]


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run(*flags, rows=ROWS, status=0):
        source = write_rows(tmp_path / "in.jsonl", rows)
        words = ["eval", source, "--question", "Which?", "--labels", "spam", "ham", *flags]
        assert main(list(map(str, words))) == status
        out, run.err = capsys.readouterr()
        return json.loads(out) if "--json" in flags else out

    return run


def test_the_figures_are_those_of_the_rows_with_known_answers(evaluate):
    figures = evaluate("--mock", "--json")["models"][0]["questions"]["label"]
    assert (figures["rows"], figures["accuracy"], figures["balanced_accuracy"]) == (8, 7 / 8, 0.75)
    assert figures["labels"]["spam"] == {"rows": 6, "precision": 6 / 7, "recall": 1}
    assert figures["confusion"]["ham"] == {"ham": 1, "spam": 1}
    assert figures["calibration_error"] == pytest.approx(7 / 8 - 0.75)
    assert [(row["line"], row["text"]) for row in figures["mistakes"]] == [(8, "spam but not")]
    assert "such as eggs" in evaluate.err


def test_a_row_among_the_examples_is_no_test(evaluate, tmp_path):
    known = write_rows(tmp_path / "known.jsonl", [{"text": " SPAM  but not", "label": "ham"}])
    results = evaluate("--mock", "--json", "--examples", known)
    assert (results["rows"], results["rows_among_examples"]) == (7, 1)
    assert results["models"][0]["questions"]["label"]["accuracy"] == 1
    evaluate("--mock", "--examples", known, rows=ROWS[7:8], status=2)
    assert "no row to test on" in evaluate.err


def test_models_stand_side_by_side_and_in_a_plot(evaluate, tiny_model, tmp_path):
    pytest.importorskip("matplotlib")
    (other := tmp_path / "other").symlink_to(tiny_model)
    flags = ["--model", tiny_model, "--model", other, "--threads", 1, "--plot", tmp_path / "a.png"]
    lines = evaluate(*flags).splitlines()
    assert lines[1].split() == [tiny_model.name, "other"]
    assert lines[3].startswith("  Balanced accuracy") and lines[3].count(" to ") == 2
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
