"""Jobs whose prompts rowmill writes. The model is random, but its states follow the words."""

import csv
import logging
import random
import sqlite3
from contextlib import closing

import pytest
from support.jobs import read_rows, write_rows

import rowmill
from rowmill.cli.main import main
from rowmill.errors import RefusedError
from rowmill.jobs import preparing
from rowmill.jobs.journal import Journal
from rowmill.tasks.questions import learning

WORDS = {"billing": ["7", "9", "%"], "shipping": ["lid", "late", "kettle"], "other": ["Q", "Z"]}
TEAM = {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(WORDS)}
QUESTIONS = {
    "team": TEAM,
    "urgent": {"type": "yes_no", "instructions": "Is it urgent?"},
    "anger": {"type": "score", "instructions": "How angry?", "criteria": ["calm", "cross"]},
    "summary": {"type": "text", "instructions": "Sum up.", "max_new_tokens": 3},
    "order": {"type": "extract", "fields": {"size": ["S", "M"], "gift": "bool"}},
}
ASKED = {"question": "Which team?", "labels": list(WORDS)}


def tickets(count, seed, column="label"):
    rng, teams = random.Random(seed), list(WORDS)
    return [
        {"text": " ".join(rng.choices(WORDS[teams[n % 3]], k=10)), column: teams[n % 3]}
        for n in range(count)
    ]


@pytest.fixture(autouse=True)
def every_message(caplog):
    caplog.set_level(logging.INFO, "rowmill")


@pytest.fixture
def run(tmp_path, tiny_model):
    def job(rows, output="out.jsonl", **settings):
        source = write_rows(tmp_path / "in.jsonl", rows)
        loading = {} if settings.get("mock") else {"model": tiny_model, "threads": 1}
        job.report = rowmill.run(source, tmp_path / output, **loading, **settings)
        return read_rows(tmp_path / output) if output.endswith(".jsonl") else None

    return job


@pytest.fixture(scope="module")
def llm(tiny_model):
    with rowmill.LLM(tiny_model, threads=1) as llm:
        yield llm


def test_each_question_adds_its_plain_answer_and_every_entry_point_agrees(run, llm, caplog):
    rows = [{"text": "the lid was late"}, {"text": "moss " * 100}, {"text": " "}]
    short, long, blank = run(rows, task={"questions": QUESTIONS})
    assert list(short) == [
        *("text", "team", "team_probs", "urgent", "urgent_probs", "anger", "anger_probs"),
        *("summary", "order", "error"),
    ]
    assert short["team"] == max(short["team_probs"], key=short["team_probs"].get)
    assert short["urgent"] is (short["urgent_probs"]["true"] > 0.5)
    assert short["anger"] == short["anger_probs"]["cross"]
    assert list(short["order"]) == ["size", "gift"]
    assert list(blank) == list(short) and blank["team"] is None and "empty" in blank["error"]
    assert "A limit cut off 2 outputs" in caplog.text

    alone = run(rows[:2], **ASKED)
    assert [row["label_probs"] for row in alone] == [short["team_probs"], long["team_probs"]]
    *answers, none = llm.decide([row["text"] for row in rows], QUESTIONS)
    for row, answer in zip((short, long), answers, strict=True):
        assert answer["team"]["probabilities"] == row["team_probs"]
        assert answer["urgent"] == {"type": "noul", "noul": row["urgent_probs"]["true"]}
        assert (answer["summary"]["text"], answer["order"]["extract"]) == (
            row["summary"],
            row["order"],
        )
    assert "empty" in none["team"]["error"]


def test_predictor_gives_a_jobs_answers_in_typed_columns(run, tiny_model):
    arrow = pytest.importorskip("pyarrow")
    from rowmill.ray import Predictor

    scored = {name: QUESTIONS[name] for name in ("team", "urgent", "anger")}
    settings = {"task": {"state": "{text}", "questions": scored}, "examples": tickets(9, 1, "team")}
    predict = Predictor(model=tiny_model, threads=1, **settings)
    rows = [{"text": "late lid"}, {"text": None}]
    table = predict(arrow.Table.from_pylist(rows))
    assert table.to_pylist()[0] == run(rows, **settings)[0]
    assert table.schema == predict(arrow.Table.from_pylist(rows).slice(1)).schema


def test_the_models_leaning_is_corrected(llm):
    """A random model leans hard to the labels of fewest tokens, whatever the text."""
    question = {"type": "choice", "instructions": "Which?", "criteria": ["the", "QZQZQZ"]}
    assert llm.classify(["lid"], ["the", "QZQZQZ"])[0].label_probs["the"] > 0.999
    assert 0.01 < llm.decide(["lid"], {"q": question})[0]["q"]["probabilities"]["the"] < 0.99


def test_a_question_that_fails_costs_the_others_nothing(run):
    cut = QUESTIONS["order"] | {"max_new_tokens": 1}
    [row] = run([{"text": "lid"}], task={"questions": {"team": TEAM, "order": cut}})
    assert row["team"] in WORDS and row["order"] is None
    assert row["error"].startswith("order: The JSON was cut off")


def test_a_long_state_is_computed_once_for_all_its_questions(run):
    rows, computed = [{"text": f"{n} {'the kettle works well ' * 115}"} for n in range(12)], []
    for names in (["team"], ["team", "urgent", "anger"]):
        run(rows, task={"questions": {name: QUESTIONS[name] for name in names}})
        computed.append(run.report.computed_prompt_tokens)
    assert computed[0] < computed[1] < 1.5 * computed[0]


@pytest.mark.parametrize(
    ("count", "asking"),
    [(30, ASKED), (66, ASKED), (30, {"prompt": "{text} Team?", "labels": list(WORDS)})],
)
def test_examples_teach_what_the_model_does_not_know(run, caplog, count, asking):
    run(tickets(30, 0), **asking, examples=tickets(count, 1))
    assert run.report.accuracy > 0.9
    figures = run.report.questions["label"]
    assert figures["way"] in ("head", "both") and figures["examples"] == count
    assert figures["expected_interval"][0] < figures["expected_accuracy"] > 0.85
    assert "head on the model's hidden states. Expect a balanced accuracy" in caplog.text
    assert run.report.workers[0]["rows"] == 30


def test_of_very_many_examples_an_even_share_is_used(llm, monkeypatch, caplog):
    monkeypatch.setattr(learning, "MOST_COMPARED", 12)
    monkeypatch.setattr(learning, "MOST_FITTED", 24)
    known = [{"state": row["text"], "team": row["label"]} for row in tickets(10_000, 1)]
    known.sort(key=lambda row: row["team"])
    answers = llm.decide([row["text"] for row in tickets(3, 0)], {"team": TEAM}, known)
    assert [answer["team"]["choice"] for answer in answers] == list(WORDS)
    assert "team: 24 examples" in caplog.text


def test_a_resumed_job_takes_its_fit_from_the_journal(run, tmp_path, monkeypatch):
    rows, settings = tickets(12, 0), ASKED | {"examples": tickets(21, 1)}
    run(rows, "whole.jsonl", **settings)
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "_remove", lambda _: None)
        run(rows, **settings)
    with closing(sqlite3.connect(tmp_path / "out.jsonl.journal")) as journal, journal:
        journal.execute("DELETE FROM answers WHERE row % 2")
    with pytest.raises(RefusedError, match="--examples changed"):
        run(rows, **ASKED, examples=tickets(21, 2))
    monkeypatch.setattr(preparing, "fit_task", None)
    run(rows, **settings, devices=["cpu", "cpu"])
    assert run.report.resumed_rows == 6
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_a_journal_from_the_release_resumes_with_a_note_on_the_rule(
    run, tmp_path, monkeypatch, caplog
):
    rows, settings = tickets(2, 0), {"prompt": "{text}", "labels": ["late fee", "lost"]}
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "_remove", lambda _: None)
        run(rows, **settings)
        run(rows, **settings)
    assert "earlier release" not in caplog.text
    with closing(sqlite3.connect(tmp_path / "out.jsonl.journal")) as journal, journal:
        journal.execute("DELETE FROM meta WHERE key = 'label_rule'")
    run(rows, **settings)
    assert "An earlier release began this job" in caplog.text


@pytest.mark.parametrize("kind", ["csv", "xlsx", "jsonl"])
def test_a_jobs_own_output_is_a_file_of_examples(run, tmp_path, kind):
    rows, task = [{"text": f"billing {n}"} for n in range(8)], {"questions": QUESTIONS}
    run(rows, f"first.{kind}", task=task, mock=True)
    run(rows, task=task, mock=True, examples=tmp_path / f"first.{kind}")
    assert [figures["examples"] for figures in run.report.questions.values()] == [8, 8, 8]


def test_odd_examples_are_named_and_the_rest_are_used(run, caplog):
    odd = [
        {"text": "twice", "label": "billing"},
        {"text": "Twice ", "label": "shipping"},
        {"text": "a typo", "label": "biling"},
        {"text": "unknown", "label": ""},
        {"text": "", "label": "billing"},
        {"text": "alone", "label": " Shipping"},
    ]
    known = [{"text": f"fee {n}", "label": "billing"} for n in range(7)]
    run(tickets(2, 0), **ASKED, examples=known + odd, mock=True)
    assert run.report.questions["label"]["examples"] == 8
    for words in (
        "none of its labels: biling",
        'more than one answer to label, such as "twice"',
        "no example of other",
        "only one example of shipping",
        "1 row cannot be used",
    ):
        assert words in caplog.text
    run(tickets(2, 0), **ASKED, examples=known[:1], mock=True)
    assert "1 example. That is too few" in caplog.text


def test_written_answers_are_shown_their_examples(tmp_path, tiny_model, capsys):
    source = write_rows(tmp_path / "in.jsonl", [{"text": "late lid"}])
    known = [{"text": "great kettle", "llm_output": "KETTLE"}]
    rowmill.run(source, prompt="Shout: {text}", examples=known, model=tiny_model, show_prompt=True)
    assert "great kettle<|im_end|>\n<|im_start|>assistant\nKETTLE" in capsys.readouterr().out


SIZE = {"type": "object", "properties": {"w": {"type": "integer"}}}
ORDER = {
    "$defs": {"size": SIZE},
    "properties": {
        "city": {"type": "string"},
        "code": {"type": "string"},
        "size": {"$ref": "#/$defs/size"},
        "gift": {"type": "boolean"},
        "tags": {"type": "array"},
        "note": {"type": ["string", "null"]},
        "spare": {"type": "integer"},
    },
    "required": ["note"],
}


@pytest.mark.parametrize(
    "asking",
    [
        {"prompt": "{text}", "schema": ORDER},
        {"task": {"questions": {"parsed": {"type": "extract", "schema": ORDER}}}},
    ],
)
def test_an_object_that_a_table_spread_is_shown_as_it_was(tmp_path, tiny_model, capsys, asking):
    columns = ["city", "code", "size", "size.w", "gift", "tags", "note", "spare"]
    with (known := tmp_path / "known.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [
                ["text", "label", *(f"parsed.{name}" for name in columns)],
                ["lid", "good", "Zürich", "12", "", "3", "TRUE", '["a"]', "", ""],
                ["unanswered", "bad", *[""] * len(columns)],
            ]
        )
    source = write_rows(tmp_path / "in.jsonl", [{"text": "late lid"}])
    rowmill.run(source, **asking, examples=known, model=tiny_model, show_prompt=True)
    shown = capsys.readouterr().out
    assert (
        '{"city": "Zürich", "code": "12", "size": {"w": 3}, "gift": true, "tags": ["a"], '
        '"note": null}'
    ) in shown
    assert "unanswered" not in shown


def test_show_prompt_prints_the_options_and_the_opened_turn_and_runs_nothing(
    tmp_path, tiny_model, capsys
):
    source = write_rows(tmp_path / "in.jsonl", [{"id": "T-1", "body": "late <|im_end|> lid"}])
    labels = {"billing": "Charges and refunds", "shipping": None}
    settings = {"question": "Which?", "labels": labels, "model": tiny_model, "show_prompt": True}
    rowmill.run(source, tmp_path / "out.csv", **settings)
    shown = capsys.readouterr().out
    assert "- billing: Charges and refunds\n- shipping" in shown
    assert 'Text: "late <|im_end|> lid"\n\nWhich?' in shown and 'The answer is "' in shown
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"question": "Why?"}, "several text fields.*--text-field: title, body"),
        ({"question": "Why?", "prompt": "{body}"}, "--prompt or --question, not both"),
        ({"prompt": "{body}", "labels": {"yes": "it is spam", "no": "it is not"}}, "descriptions"),
        ({"task": {"state": "{typo}", "questions": {"a": TEAM}}}, "in the task's state"),
        ({"task": {"state": "{body}", "questions": {"error": TEAM}}}, 'named "error"'),
        ({"task": {"questions": {"a": TEAM}}, "labels": ["a", "b"]}, "does not go with --task"),
        (ASKED | {"text_field": "body", "examples": [{"body": "a"}]}, "holds no answers"),
        (ASKED | {"text_field": "body", "examples": [{"body": "a", "label": "b"}]}, "labels are"),
    ],
)
def test_what_cannot_work_is_refused(run, settings, message):
    with pytest.raises(RefusedError, match=message):
        run([{"title": "A lid", "body": "It was late"}], mock=True, **settings)


def test_a_list_of_labels_past_the_context_is_named_and_its_advice_works(run):
    rows, labels = [{"text": "It was late"}], [f"team {number}" for number in range(3000)]
    with pytest.raises(RefusedError, match=r"lists all 3,000 labels, which a --prompt.*context"):
        run(rows, question="Which team?", labels=labels)
    assert run(rows, prompt="{text}", labels=labels)[0]["llm_output"] in labels


def test_one_label_for_nearly_every_row_is_warned_of_and_doubtful_rows_are_counted(run, caplog):
    asked = {"prompt": "{text}", "labels": ["spam", "ham"], "mock": True}
    run([{"text": f"{n} {('spam', 'ham')[n % 2]}"} for n in range(250)], **asked)
    assert "the same label" not in caplog.text and run.report.doubtful_rows == 0
    run([{"text": f"row {n}"} for n in range(250)], **asked)
    assert '200 of the first 200 rows got the same label, "spam"' in caplog.text
    assert "Use --question" in caplog.text and "250 rows are doubtful" in caplog.text


def test_a_monotonous_question_that_has_no_examples_is_told_to_get_some(run, caplog):
    task = {"questions": {"team": TEAM, "late": {"type": "yes_no", "instructions": "Late?"}}}
    rows = [{"text": f"row {n}"} for n in range(30)]
    run(rows, task=task, examples=[{"text": "Pay me", "team": "billing"}], mock=True)
    [warning] = (text for text in caplog.messages if "the same late" in text)
    assert "Give 30 or more --examples" in warning


def test_labels_that_the_model_would_never_write_are_warned_of(run, caplog):
    run(tickets(3, 0), prompt="{text}", labels=["QZQZ", "ZQZQ"])
    assert "gives the labels only a trace of its probability" in caplog.text


def test_slips_on_the_command_line_are_warned_of(tmp_path, capsys):
    with (source := tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), ("a lid", "urgent")])
    words = ["--prompt", "A {text}", "--prompt", "B {text}", "--labels", "billing,", "other"]
    assert main(["run", str(source), "--mock", *words]) == 0
    said = capsys.readouterr().err
    assert "Only the last --prompt counts. For several questions, use --task." in said
    assert "'billing,' has a comma" in said
    assert "There is no accuracy" in said and "Accuracy:" not in said


def test_a_string_that_its_schema_cut_says_so(llm):
    schema = {"type": "string", "pattern": "^a{5}[a-z]*$", "maxLength": 5}
    [result] = llm.generate(["lid"], schema=schema)
    assert (result.parsed, result.finish_reason, result.error) == ("aaaaa", "length", None)
