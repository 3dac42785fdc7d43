import pytest
from support.jobs import read_rows
from support.reading import Reader

import rowmill

CLAUSES = [f"Clause {number} is that the kettle works." for number in range(140)]
FEE, TERM = "The fee is nine crowns.", "The term ends in March."
QUESTIONS = {
    "fee": {"type": "text", "instructions": "Which fee?"},
    "term": {"type": "text", "instructions": "Which term?"},
}


@pytest.fixture
def reader(tiny_model, monkeypatch):
    reader = Reader(tiny_model)
    monkeypatch.setattr("rowmill.jobs.run.open_pool", reader.open_pool)
    return reader


@pytest.fixture
def run(tiny_model, tmp_path):
    (folder := tmp_path / "contracts").mkdir()
    (folder / "a.txt").write_text(" ".join([*CLAUSES[:40], FEE, TERM]))
    (folder / "b.txt").write_text(" ".join([*CLAUSES[:60], FEE, *CLAUSES[60:], TERM]))

    def run(questions, **settings):
        settings |= {"model": str(tiny_model), "embedding_model": "none", "max_new_tokens": 8}
        task = {"questions": questions} if questions else None
        run.report = rowmill.run(folder, tmp_path / "out.jsonl", task=task, **settings)
        return read_rows(tmp_path / "out.jsonl")

    return run


def test_a_document_that_fits_is_computed_once_for_all_its_questions(run, reader):
    [row] = run(QUESTIONS, limit=1)
    assert (row["fee"], row["truncated"]) == ("It is great", False)
    assert run.report.computed_prompt_tokens < 0.55 * run.report.prompt_tokens


@pytest.mark.parametrize("reuses", [False, True])
def test_one_that_is_too_long_gets_passages_for_each_question(run, reader, tmp_path, reuses):
    _, row = run(QUESTIONS, reuse=tmp_path / "kept" if reuses else None)
    assert (row["term"], row["truncated"], row["error"]) == ("It is great", True, None)
    excerpts = {prompt for prompt in reader.prompts if CLAUSES[0] not in prompt}
    assert {("Which fee?" in p, FEE in p, TERM in p) for p in excerpts} == {
        (True, True, False),
        (False, False, True),
    }


def test_a_summary_of_one_that_is_too_long_covers_all_of_it(run, reader):
    _, row = run({"gist": {"type": "text", "instructions": "Summarise it."}})
    assert (row["gist"], row["error"]) == ("It is great", None)
    assert all(any(clause in prompt for prompt in reader.prompts) for clause in CLAUSES)
    assert 'Text: "It is great\n\nIt is great' in reader.prompts[-1]


def test_labels_are_chosen_for_one_that_is_too_long(run):
    rows = run(None, question="Which fee?", labels=["nine", "ten"], threads=1)
    assert [(row["truncated"], row["error"]) for row in rows] == [(False, None), (True, None)]
