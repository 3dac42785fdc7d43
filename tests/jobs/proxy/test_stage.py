"""Jobs with --proxy. The model is the mock, under the name of a deep checkpoint."""

import json
import logging
import random
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module

import pytest
from support.checkpoints import write_model
from support.embedders import write_embedder
from support.jobs import read_rows, reviews, write_rows

import rowmill
from rowmill.cli.main import main
from rowmill.errors import RefusedError
from rowmill.jobs import route
from rowmill.jobs.proxy import sampling, stage
from rowmill.jobs.recorder import Recorder
from rowmill.planning.launch import open_loaded
from rowmill.tasks.questions.task import Excerpted

ROWS = 500
MOOD = {"type": "choice", "instructions": "Which mood?", "criteria": ["good", "bad"]}
QUESTIONS = {"mood": MOOD, "happy": {"type": "yes_no", "instructions": "Is it good?"}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    deep = write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=32)
    return deep, write_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def run(tmp_path, models, computed, monkeypatch):
    def mocked(options, settings, labels):
        return open_loaded(replace(options, mock=True), settings, labels=labels)

    def run(rows, **settings):
        computed.clear()
        usual = {"model": models[0], "proxy": models[1], "agreement": 0.9, "threads": 1}
        source = write_rows(tmp_path / "in.jsonl", rows)
        report = rowmill.run(source, output, devices=["cpu"], **usual | settings)
        return report, read_rows(output)

    output = run.output = tmp_path / "out.jsonl"
    monkeypatch.setattr(import_module("rowmill.jobs.run"), "open_pool", mocked)
    monkeypatch.setattr(sampling, "LEAST_FITTED", 100)
    return run


def sorted_reviews():
    """The proxy reads 22 characters, so it must guess at the last quarter of each label."""
    hidden = [
        f"{'.' * 25 * (n % 250 > 187)} {'awful' if n < 250 else 'great'}" for n in range(ROWS)
    ]
    return [{"review": f"{n * 7919 % 1009}{text}"} for n, text in enumerate(hidden)]


@pytest.mark.parametrize(
    ("settings", "fields"),
    [({}, ["predicted_label"]), ({"task": {"questions": QUESTIONS}}, ["mood", "happy"])],
)
def test_the_proxy_answers_the_rows_that_it_can_be_trusted_with(run, caplog, settings, fields):
    caplog.set_level(logging.INFO, "rowmill")
    rows = [*sorted_reviews(), {"review": " "}]
    _, plain = run(rows, proxy=None, agreement=None, **settings)
    report, output = run(rows, **settings)
    proxy, answerers = report.proxy, [row.pop("answered_by") for row in output]
    assert [list(row) for row in output] == [list(row) for row in plain]
    pairs = list(zip(output, plain, answerers, strict=True))
    assert all(own == other for own, other, by in pairs if by != "proxy")
    agreement = sum(all(own[f] == other[f] for f in fields) for own, other, _ in pairs) / len(rows)
    assert 1 > agreement >= proxy["agreement_bound"] >= 0.9
    assert proxy["rows"] == answerers.count("proxy") > ROWS / 2
    assert report.workers[0]["rows"] == answerers.count("model")
    assert answerers.count("model") > proxy["fitted_rows"] + proxy["tested_rows"]
    assert answerers[-1] is None
    assert f"The proxy answered {proxy['share']:.1%} of the rows" in caplog.text


def test_the_proxys_rows_of_a_folder_of_documents_have_every_field(tmp_path, computed, monkeypatch):
    monkeypatch.setattr(sampling, "LEAST_FITTED", 100)
    (folder := tmp_path / "reviews").mkdir()
    for row in reviews(ROWS):
        (folder / f"{row['id']}.txt").write_text(row["review"])
    output, task = tmp_path / "out.jsonl", {"questions": {"mood": MOOD}}
    rowmill.run(folder, output, mock=True, proxy="any", agreement=0.9, task=task)
    assert {(row["answered_by"], row.get("truncated")) for row in read_rows(output)} == {
        ("model", False),
        ("proxy", False),
    }


def test_the_proxy_is_tested_on_the_passages_that_it_will_read(run, monkeypatch):
    """The whole text shows the proxy the label, and the passages hide it."""

    def shorten(item):
        return Excerpted.of(item, {"mood": ("." * 25 + item[0],)}, {}, "words")

    rows = [{"review": f"{'awful' if n % 2 else 'great'} {n}"} for n in range(ROWS)]
    monkeypatch.setattr(route, "open_shortener", lambda *_: nullcontext(shorten))
    task = {"questions": {"mood": MOOD}}
    _, plain = run(rows, proxy=None, agreement=None, task=task)
    report, output = run(rows, task=task)
    agreement = sum(a["mood"] == b["mood"] for a, b in zip(output, plain, strict=True)) / ROWS
    assert agreement >= report.proxy["agreement_bound"] >= 0.9


def test_a_smaller_language_model_is_fitted_by_its_hidden_states(run, tiny_model):
    report, output = run(reviews(ROWS), proxy=tiny_model)
    assert report.proxy["share"] > 0.5
    wrong = [row for row in output if ("great" in row["review"]) != ("pos" in row["llm_output"])]
    assert len(wrong) < 0.1 * ROWS


def test_a_job_resumed_in_each_step_gives_the_same_bytes(run, monkeypatch):
    rows, record, recorded, fits = sorted_reviews(), Recorder.record, [], []
    expected, _ = run(rows)
    unbroken, stops = run.output.read_bytes(), [470, 300, 50]
    run.output.unlink()

    def interrupted(recorder, outcomes, answerer):
        for outcome in outcomes:
            record(recorder, [outcome], answerer)
            recorded.append(outcome)
            if stops and len(recorded) == stops[-1]:
                stops.pop()
                raise KeyboardInterrupt

    imitate = stage.imitate
    monkeypatch.setattr(stage, "imitate", lambda *given: fits.append(1) or imitate(*given))
    monkeypatch.setattr(Recorder, "record", interrupted)
    while stops:
        with pytest.raises(KeyboardInterrupt):
            run(rows)
    with pytest.raises(RefusedError, match=r"--agreement was 0\.9 and is now 0\.8"):
        run(rows, agreement=0.8)
    with pytest.raises(RefusedError, match=r"--proxy was .* and is now not given\. Undo"):
        run(rows, proxy=None, agreement=None)
    assert run(rows)[0].proxy == expected.proxy
    assert (run.output.read_bytes(), fits) == (unbroken, [1])


def unreadable_reviews():
    choose = random.Random(0).choice
    return [{"review": f"{n} {'.' * 25} {choose(['great', 'awful'])}"} for n in range(ROWS)]


@pytest.mark.parametrize(
    ("rows", "settings", "reason"),
    [
        (reviews(100), {}, "only 100 distinct rows"),
        (reviews(5) * 100, {}, "only 5 distinct rows"),
        (unreadable_reviews(), {"agreement": 0.95}, "can be trusted with only"),
        (reviews(5), {"proxy": "the model"}, "would cost the proxy 75%"),
        (
            reviews(5),
            {"task": {"questions": {"mood": MOOD, "gist": {"type": "text", "instructions": "?"}}}},
            "to write gist",
        ),
    ],
)
def test_a_proxy_that_cannot_pay_is_left_out_with_a_word(
    run, models, caplog, rows, settings, reason
):
    report, output = run(rows, **settings | ({"proxy": models[0]} if "proxy" in settings else {}))
    assert reason in report.proxy["unused"]
    assert reason in caplog.text
    assert {row["answered_by"] for row in output} == {"model"}


def test_a_rare_label_that_the_proxy_misses_is_named(run, caplog):
    rows = [{"review": f"{n} {'.' * 25} {'great' if n % 8 else 'awful'}"} for n in range(1000)]
    random.Random(0).shuffle(rows)
    run(rows, agreement=0.7)
    assert 'tested rows whose label is "negative"' in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": "Sum up: {review}"}, "answers scored questions"),
        ({"label_mode": "generate"}, "answers scored questions"),
        ({"task": {"questions": {"answered_by": MOOD}}}, "Rename that question"),
        ({"proxy": "./nowhere"}, "nowhere"),
        ({"proxy": None}, "--agreement needs --proxy"),
        ({"agreement": 95}, r"from 0\.5 to 0\.9999"),
    ],
)
def test_what_cannot_have_a_proxy_is_refused_before_any_work(run, computed, settings, message):
    with pytest.raises(RefusedError, match=message):
        run(reviews(3), **settings)
    assert not computed


def test_apply_eval_and_reuse_go_with_a_proxy(tmp_path, computed, capsys):
    rows = [row | {"label": "positive"} for row in reviews(1000)]
    settings = {"mock": True, "proxy": "any", "reuse": tmp_path / "a.db", "output_prefix": "x_"}
    first = rowmill.apply(rows, **settings)
    answered = sum(row["x_answered_by"] == "proxy" for row in first)
    computed.clear()
    assert rowmill.apply(rows[::-1], **settings) == first[::-1]
    assert len(computed) < 300 < answered  # only the proxy's test is repeated
    words = ["eval", str(write_rows(tmp_path / "in.jsonl", rows)), "--mock", "--proxy", "any"]
    assert main([*words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["models"][0]["proxy"]["rows"] == answered
