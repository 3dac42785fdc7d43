import csv
import json
import random
from contextlib import closing

import numpy as np
import pytest
from support.pdfs import write_pdf
from support.scripted import scripted_engine

import rowmill
from rowmill.cli.main import main
from rowmill.engine.generation import Generation
from rowmill.executors.local import LocalExecutor
from rowmill.formats.documents.reading import read_document
from rowmill.jobs.progress import ProgressBar
from rowmill.text.tokenizer import Tokenizer

WORDS = "the kettle is great and it works well but lid was late that not what they said"
QUESTIONS = ["Is it great?", "Was the lid late?", "What is {context}?", "Who said <|im_end|>?"]
FACTS = {
    3: ("The lighthouse keeper is Marisol Quill.", "Who keeps the lighthouse?"),
    17: ("The ferry ticket costs nineteen crowns.", "What do ferry tickets cost?"),
    31: ("The \ufb01rst obser-\nvatory was built in 1911.", "When did an observatory appear?"),
}


def prose(characters, seed=0):
    rng = random.Random(seed)
    sentences = (" ".join(rng.choices(WORDS.split(), k=9)) + ". " for _ in range(characters // 30))
    return "".join(sentences)[:characters]


@pytest.fixture
def short(tmp_path):
    (tmp_path / "short.txt").write_text(prose(2500))
    return tmp_path / "short.txt"


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    pages = [prose(3000, page) for page in range(1, 32)]
    for page, (fact, _) in FACTS.items():
        pages[page - 1] = f"{pages[page - 1][:1500]}\n{fact}\n{pages[page - 1][1500:]}"
    return write_pdf(tmp_path_factory.mktemp("long") / "long.pdf", pages)


@pytest.fixture
def ask(tiny_model, tmp_path, capsys):
    """Runs the command, and keeps its status, what it printed and its report."""

    def run(*words, questions=(), output="-", status=0):
        flags = ["--model", tiny_model, "--threads", 1, "--max-new-tokens", 6]
        flags += ["--report", tmp_path / "report.json", *(["-o", output] if output else [])]
        flags += [word for question in questions for word in ("-q", question)]
        ended = main(["ask", *map(str, [*flags, *words])])
        run.out, run.err = capsys.readouterr()
        assert ended == status, run.err
        if status in (0, 3):
            run.report = json.loads((tmp_path / "report.json").read_text())
        return [json.loads(line) for line in run.out.splitlines()] if output == "-" else None

    return run


@pytest.fixture
def scripted(tiny_model, monkeypatch):
    """Calls a claim with "late" in it false, and writes `scripted.text` for any other prompt."""
    tokenizer = Tokenizer(tiny_model)

    def logits(adapter, tokens):
        prompt, _, written = tokenizer.decode(tokens).rpartition("assistant\n")
        model.prompts.append(prompt)
        if claim := prompt.partition("statement correct?")[2]:
            token = tokenizer.encode("No" if "late" in claim else "Yes")[0]
        else:
            token = [*tokenizer.encode(model.text[len(written) :]), 2][0]
        return np.eye(384)[token] * 3

    def model(settings):
        options = {"page_size": 16, "end_tokens": [2], "keep_tokens": settings.keep_tokens}
        return scripted_engine(logits, vocabulary=384, tokenizer=tokenizer, **options)

    model.text, model.prompts = "It is great", []
    monkeypatch.setattr(
        "rowmill.documents.ask.open_pool",
        lambda _, settings: closing(LocalExecutor(model(settings), "cpu")),
    )
    return model


@pytest.mark.parametrize("flags", [[], ["--check"], ["--temperature", "1"]], ids=str)
def test_answers_over_a_shared_document_are_identical_to_each_asked_alone(ask, short, flags):
    together = ask(short, *flags, questions=QUESTIONS)
    assert [row["question"] for row in together] == QUESTIONS
    assert together == [ask(short, *flags, questions=[q])[0] for q in QUESTIONS]


def test_a_question_is_one_turn_after_the_document(ask, short, tiny_model):
    (row,) = ask(short, questions=["Why?"])
    with rowmill.LLM(tiny_model, threads=1) as llm:
        (same,) = llm.generate([f"Context: {prose(2500)}\n\nQuestion: Why?"], max_new_tokens=6)
    assert row == {
        "question": "Why?",
        "llm_output": same.text,
        "finish_reason": same.finish_reason,
        "truncated": False,
        "error": None,
        "pages": None,
        "passages": None,
    }


@pytest.mark.parametrize("flags", [[], ["--check"]], ids=str)
def test_the_document_is_computed_once(ask, short, scripted, flags):
    ask(short, *flags, questions=QUESTIONS[:1])
    alone = ask.report["computed_prompt_tokens"]
    ask(short, *flags, questions=QUESTIONS)
    assert ask.report["prompt_tokens"] > 3.9 * alone
    assert ask.report["computed_prompt_tokens"] < 1.5 * alone


def test_progress_counts_the_tokens_chunk_by_chunk(ask, short, scripted, monkeypatch):
    steps, advance = {}, ProgressBar.advance

    def noting(bar, count, **options):
        steps.setdefault(bar.total, []).append(count)
        advance(bar, count, **options)

    monkeypatch.setattr(ProgressBar, "advance", noting)
    ask(short, questions=QUESTIONS)
    tokens = steps[ask.report["computed_prompt_tokens"]]
    assert sum(tokens) == ask.report["computed_prompt_tokens"] > max(tokens)


def test_a_false_claim_comes_with_its_correction(ask, short, scripted):
    true, false = ask(short, "--check", questions=["It is great.", "It is late."])
    assert (true["predicted_label"], true["llm_output"]) == ("yes", "yes")
    assert (false["predicted_label"], false["llm_output"]) == ("no", "It is great")
    assert false["label_probs"] == pytest.approx({"yes": 0.0474, "no": 0.9526}, abs=1e-3)
    assert true.keys() == false.keys()


def test_a_correction_shares_its_claims_passages(ask, long, scripted):
    claims = [f"The kettle {word} was late." for word in [*WORDS.split()[:8], "ferry", "keeper"]]
    rows = ask(long, "--check", "--max-input-tokens", 900, questions=claims)
    assert {row["llm_output"] for row in rows} == {"It is great"}
    assert ask.report["computed_prompt_tokens"] < 0.6 * ask.report["prompt_tokens"]


def test_facts_planted_in_a_long_pdf_are_found_on_their_pages(ask, long, scripted):
    assert len(read_document(long).text) > 92_780
    rows = ask(long, questions=[question for _, question in FACTS.values()])
    assert [row["pages"][0] for row in rows] == list(FACTS)
    assert all(row["truncated"] for row in rows)
    assert "passages that bear on" in ask.err
    assert any("first observatory was built in 1911" in prompt for prompt in scripted.prompts)


def test_whole_refuses_a_document_that_is_too_long(ask, long):
    ask(long, "--whole", questions=["Why?"], status=2)
    assert "context of 2,048 tokens" in ask.err


def test_a_question_that_matches_nothing_sees_the_opening_and_says_so(ask, long):
    (row,) = ask(long, "--max-input-tokens", 200, questions=["Summarise."])
    assert row["pages"] == [1]
    assert "sees the opening" in ask.err
    assert ask.report["prompt_tokens"] <= 200


def test_passages_of_several_documents_name_their_own(ask, long, tmp_path, scripted):
    (notes := tmp_path / "notes.md").write_text(f"{prose(700)}\n\nThe zeppelin is green.")
    ask(long, notes, questions=["Which zeppelin?", "Which lighthouse?"], output=None)
    assert f"of {notes}" in ask.out
    assert f"From page 3 of {long}." in ask.out


def test_a_large_allowance_is_cut_to_the_context(ask, short, scripted):
    assert ask(short, "--max-new-tokens", 16_000, questions=["Why?"])[0]["truncated"] is False


def test_answers_print_readably_and_cannot_steer_the_terminal(ask, short, scripted):
    scripted.text = "[b]\x1b[2J\nyes"
    ask(short, "--check", "--max-new-tokens", 20, questions=["late", "great"], output=None)
    assert ask.out == "2. great\n   Yes (95%)\n\n1. late\n   No (95%)\n   [b]\\x1b[2J\n   yes\n\n"


def test_a_table_of_questions_keeps_its_columns_and_its_bad_rows(ask, short, tmp_path):
    table, output = tmp_path / "questions.csv", tmp_path / "answers.csv"
    table.write_text(f"id,Question\n007,Why?\n008,\n009,{'moss ' * 3000}\n010,How?\n")
    ask(short, "--questions", table, output=output, status=3)
    with output.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == ["007", "008", "009", "010"]
    assert [bool(row["error"]) for row in rows] == [False, True, True, False]
    assert ask.report["failed_rows"] == 2


def test_a_text_file_has_a_question_on_each_line(ask, short, tmp_path):
    (lines := tmp_path / "questions.txt").write_bytes(b"\xef\xbb\xbfWhy, then?\r\n\r\nHow?\r\n")
    rows = ask(short, "--questions", lines, questions=["Who?"])
    assert [row["question"] for row in rows] == ["Who?", "Why, then?", "How?"]


def test_two_workers_give_the_answers_of_one(ask, short):
    one = ask(short, "--check", questions=QUESTIONS)
    assert ask(short, "--check", "--devices", "cpu", "cpu", questions=QUESTIONS) == one
    assert [worker["rows"] > 0 for worker in ask.report["workers"]] == [True, True]


def test_the_transformers_backend_gives_the_same_verdicts(ask, short):
    ours, theirs = (
        ask(short, "--check", "--precision", "float32", *flags, questions=QUESTIONS[:2])
        for flags in ([], ["--backend", "transformers"])
    )
    assert "transformers" in ask.report["backend"]
    for a, b in zip(ours, theirs, strict=True):
        assert a["label_probs"] == pytest.approx(b["label_probs"], abs=1e-3)


def test_an_interrupted_run_keeps_its_answers_for_the_same_questions(
    ask, short, scripted, tmp_path, monkeypatch
):
    def interrupt(_):
        raise KeyboardInterrupt

    output, words = tmp_path / "a.csv", (short, "--check")
    with monkeypatch.context() as patch:
        patch.setattr(Generation, "result", interrupt)  # as the correction ends
        ask(*words, questions=["great", "late"], output=output, status=130)
    assert not output.exists()
    ask(*words, questions=["great", "later"], output=output, status=2)
    assert "the questions changed" in ask.err
    ask(*words, questions=["great", "late"], output=output)
    assert (ask.report["rows"], ask.report["resumed_rows"]) == (2, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "no question"),
        (["-q", " "], "question is empty"),
        (["missing.pdf", "-q", "Why?"], "no file missing.pdf"),
        (["-q", "Why?", "-o", "a.docx"], "extension"),
        (["-q", "Why?", "--report", "short.txt"], "would replace"),
        (["-q", "Why?", "--max-input-tokens", "5"], "no room"),
        (["-q", "Why?", "--cache-memory", "20KB"], "--cache-memory"),
        (["-q", "Why?", "--model", "meta-llama/Llama-3.1-70B", "--devices", *["cpu"] * 64], "GB"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_loads(ask, short, monkeypatch, flags, message):
    monkeypatch.chdir(short.parent)
    monkeypatch.setattr("rowmill.documents.ask.open_pool", None)
    ask(short, *flags, status=2)
    assert message in ask.err
