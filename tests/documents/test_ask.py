import csv
import json
import random

import pytest
from support.embedders import write_embedder
from support.pdfs import write_pdf
from support.reading import Reader, finding_everything

import rowmill
from rowmill.cli.main import main
from rowmill.documents import wording
from rowmill.engine.generation import Generation
from rowmill.formats.documents.reading import read_document
from rowmill.jobs.progress import ProgressBar

WORDS = "the kettle is great and it works well but lid was late that not what they said"
QUESTIONS = ["Is it great?", "Was the lid late?", "What is {context}?", "Who said <|im_end|>?"]
FACTS = {
    3: ("The lighthouse keeper is Marisol Quill.", "Who keeps the lighthouse?"),
    17: ("The ferry ticket costs nineteen crowns.", "What do ferry tickets cost?"),
    31: ("The \ufb01rst obser-\nvatory was built in 1911.", "When did an observatory appear?"),
}
LEASE = (
    "The garden is shared.\fKeys are at the desk.\nThe deposit is\n900 euros. Pets stay outside."
)


def prose(characters, seed=0):
    rng = random.Random(seed)
    sentences = (" ".join(rng.choices(WORDS.split(), k=9)) + ". " for _ in range(characters // 30))
    return "".join(sentences)[:characters]


@pytest.fixture
def short(tmp_path):
    (tmp_path / "short.txt").write_text(prose(2500))
    return tmp_path / "short.txt"


@pytest.fixture
def lease(tmp_path):
    (tmp_path / "lease.txt").write_text(LEASE)
    return tmp_path / "lease.txt"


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
        flags += ["--embedding-model", "none"]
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
    reader = Reader(tiny_model)
    monkeypatch.setattr("rowmill.documents.ask.open_pool", reader.open_pool)
    return reader


@pytest.fixture
def credulous():
    with finding_everything():
        yield


@pytest.mark.parametrize("flags", [["--check"], ["--temperature", "1"]], ids=str)
def test_answers_are_identical_to_each_asked_alone(ask, short, credulous, flags):
    together = ask(short, *flags, questions=QUESTIONS)
    assert [row["question"] for row in together if row["found"]] == QUESTIONS
    assert together[1::2] == [ask(short, *flags, questions=[q])[0] for q in QUESTIONS[1::2]]


def test_a_question_is_one_turn_after_the_document_and_its_quote(ask, short, credulous, tiny_model):
    (row,) = ask(short, questions=["Why?"])
    prompt = f'Context: {prose(2500)}\n\nThe context says: "{row["quote"]}"\n\nQuestion: Why?'
    with rowmill.LLM(tiny_model, threads=1) as llm:
        (same,) = llm.generate([prompt], max_new_tokens=6)
    assert (row["llm_output"], row["finish_reason"]) == (same.text, same.finish_reason)
    assert "too weak" not in ask.err


def test_an_answer_has_its_quote_and_place_or_says_that_there_is_none(ask, lease, scripted):
    known, unknown = ask(lease, questions=["How large is the deposit?", "What is the fee?"])
    assert known == {
        "question": "How large is the deposit?",
        "llm_output": "It is great",
        "finish_reason": "stop",
        "truncated": False,
        "error": None,
        "pages": [2],
        "passages": [{"document": str(lease), "page": 2, "line": 2}],
        "quote": "The deposit is\n900 euros.",
        "found": True,
    }
    nothing = dict.fromkeys(["pages", "passages", "quote"]) | {"question": "What is the fee?"}
    assert unknown == known | nothing | {"llm_output": "Not in the document.", "found": False}
    assert "too weak" not in ask.err


def test_the_model_may_quote_a_sentence_that_the_search_put_last(ask, lease, scripted):
    (row,) = ask(lease, questions=["Are keys at a desk, or outside?"])
    assert row["quote"] == "Pets stay outside."


def test_the_document_is_computed_once(ask, short, scripted):
    questions = [f"Is the kettle {word}?" for word in WORDS.split()[:4]]
    ask(short, questions=questions[:1])
    alone = ask.report["computed_prompt_tokens"]
    ask(short, questions=questions)
    assert ask.report["prompt_tokens"] > 3.9 * alone
    assert ask.report["computed_prompt_tokens"] < 1.5 * alone


def test_progress_counts_the_tokens_chunk_by_chunk(ask, short, scripted, monkeypatch):
    steps, advance = {}, ProgressBar.advance

    def noting(bar, count, **options):
        steps.setdefault(bar.total, []).append(count)
        advance(bar, count, **options)

    monkeypatch.setattr(ProgressBar, "advance", noting)
    ask(short, questions=["Is the kettle great?"])
    total = len(scripted.tokenizer.encode(prose(2500)))
    assert sum(steps[total]) == total > max(steps[total])


@pytest.mark.parametrize("leaning", [0, 5, -5])
def test_a_claim_is_supported_contradicted_or_not_addressed(ask, lease, scripted, leaning):
    scripted.leaning = leaning
    claims = ["There is a garden.", "The deposit is late.", "There is a lift."]
    rows = ask(lease, "--check", questions=claims)
    assert [(r["predicted_label"], r["found"], r["llm_output"], r["pages"]) for r in rows] == [
        ("yes", True, "yes", [1]),
        ("no", True, "It is great", [2]),
        ("no", False, "Not in the document.", None),
    ]
    assert all(row["label_probs"][row["predicted_label"]] > 0.9 for row in rows)
    assert "too weak" not in ask.err


def test_a_model_that_fails_the_solved_cases_is_said_to_be_too_weak(ask, lease):
    ask(lease, "--check", questions=["There is a garden."])
    assert "too weak to trust its verdicts" in ask.err
    assert "too weak to trust found" in ask.err


def test_examples_teach_the_verdicts(ask, lease, scripted, tmp_path):
    """The model is wrong about these claims, unless it has seen an example of them."""
    scripted.learns = "garden"
    rows = [f"The garden is no. {n}.,no,\nThe deposit is no. {n}.,YES,A deposit" for n in range(4)]
    (known := tmp_path / "known.csv").write_text(
        "\n".join(["question,predicted_label,quote", *rows])
    )
    claims = ["There is a garden.", "There is a deposit."]
    rows = ask(lease, "--check", "--examples", known, questions=claims)
    assert [row["predicted_label"] for row in rows] == ["no", "yes"]
    assert ask.report["questions"]["label"]["examples"] == 8
    assert any("Text: A deposit\n" in prompt for prompt in scripted.prompts)
    assert any(
        "Text: The garden is shared.\nClaim: The garden is no" in p for p in scripted.prompts
    )


def test_facts_planted_in_a_long_pdf_are_found_on_their_pages(ask, long, scripted):
    assert len(text := read_document(long).text) > 92_780
    rows = ask(long, questions=[question for _, question in FACTS.values()])
    assert [row["pages"][0] for row in rows] == list(FACTS)
    assert all(row["truncated"] and row["quote"] in text for row in rows)
    assert "first observatory was built in 1911" in rows[2]["quote"]
    assert "passages that bear on" in ask.err


def test_a_summary_covers_all_of_a_document_that_is_too_long(ask, tmp_path, scripted):
    lines = [f"Clause {number} is kept." for number in range(40)]
    (path := tmp_path / "clauses.txt").write_text(" ".join(lines))
    scripted.text = "It is great, great"
    (row,) = ask(path, "--max-input-tokens", 170, questions=["Summarise it."])
    assert (row["found"], row["quote"], row["truncated"]) == (True, None, True)
    assert all(any(line in prompt for prompt in scripted.prompts) for line in lines)
    assert max(len(scripted.tokenizer.encode(prompt)) for prompt in scripted.prompts) <= 170
    assert "Context: It is great, great\n\nIt is great" in scripted.prompts[-1]
    assert "read in parts" in ask.err


def test_an_embedding_model_can_be_named(ask, lease, scripted, tmp_path):
    ask(lease, "--embedding-model", write_embedder(tmp_path / "bert"), questions=["Which garden?"])
    assert "Only words" not in ask.err
    ask(lease, "--embedding-model", tmp_path / "absent", questions=["Which garden?"], status=2)


def test_offline_only_words_are_matched_and_it_says_so(
    lease, scripted, tiny_model, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("rowmill.documents.meaning.DEFAULT_EMBEDDING_MODEL", "nobody/embedder")
    assert main(["ask", str(lease), "-q", "Which garden?", "--model", str(tiny_model)]) == 0
    out, err = capsys.readouterr()
    assert "needs a download of nobody/embedder" in err
    assert "Only words are matched" in err
    assert "The garden is shared." in out


def test_whole_refuses_a_document_that_is_too_long(ask, long):
    ask(long, "--whole", questions=["Why?"], status=2)
    assert "context of 2,048 tokens" in ask.err


def test_passages_stay_within_the_limit(ask, long, scripted):
    ask(long, "--max-input-tokens", 200, questions=["Which kettle?"])
    assert 100 < len(scripted.tokenizer.encode(scripted.prompts[-1])) <= 200


def test_passages_of_several_documents_name_their_own(ask, long, tmp_path, scripted):
    (notes := tmp_path / "notes.md").write_text(f"{prose(700)}\n\nThe zeppelin is green.")
    ask(long, notes, questions=["Which zeppelin?", "Which lighthouse?"], output=None)
    assert f'"The zeppelin is green." (line 3 of {notes})' in ask.out
    assert f"(page 3 of {long})" in ask.out


def test_a_large_allowance_is_cut_to_the_context(ask, short, scripted):
    assert ask(short, "--max-new-tokens", 16_000, questions=["Why?"])[0]["truncated"] is False


def test_answers_print_readably_and_cannot_steer_the_terminal(ask, lease, scripted):
    scripted.text = "[b]\x1b[2J\nyes"
    claims = ["deposit late", "garden", "lift"]
    ask(lease, "--check", "--max-new-tokens", 20, questions=claims, output=None)
    assert sorted(ask.out.split("\n\n")[:-1]) == [
        "1. deposit late\n   No (100%)\n   [b]\\x1b[2J\n   yes\n"
        '   > "The deposit is 900 euros." (page 2)',
        '2. garden\n   Yes (100%)\n   > "The garden is shared." (page 1)',
        "3. lift\n   Not in the document.",
    ]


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


def test_two_workers_give_the_answers_of_one(ask, short, credulous):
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
    ask, lease, scripted, tmp_path, monkeypatch
):
    def interrupt(_):
        raise KeyboardInterrupt

    output, words = tmp_path / "a.jsonl", (lease, "--check")
    with monkeypatch.context() as patch:
        patch.setattr(Generation, "result", interrupt)  # as the correction ends
        ask(*words, questions=["garden", "deposit late"], output=output, status=130)
    assert not output.exists()
    ask(*words, questions=["garden", "deposit later"], output=output, status=2)
    assert "the questions changed" in ask.err
    scripted.prompts.clear()
    ask(*words, questions=["garden", "deposit late"], output=output)
    assert (ask.report["rows"], ask.report["resumed_rows"]) == (2, 1)
    assert not any(wording.SUPPORTED[0][0] in prompt for prompt in scripted.prompts)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "no question"),
        (["-q", "Why?", "--examples", "short.txt"], "needs --check"),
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
