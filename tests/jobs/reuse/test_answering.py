"""Equal requests within a job, and --reuse between jobs."""

import json
import random

import pytest
from support.jobs import read_rows, reviews, write_rows

import rowmill
from rowmill.cli.main import main
from rowmill.errors import RefusedError
from rowmill.executors import answering
from rowmill.jobs.reuse import answering as reusing
from rowmill.jobs.reuse.repeats import Repeats

MOOD = {"type": "choice", "instructions": "Which mood?", "criteria": ["good", "bad"]}
LATE = {"type": "yes_no", "instructions": "Was it late?"}
GIST = {"type": "text", "instructions": "Sum it up."}


@pytest.fixture
def run(tmp_path, computed):
    """Gives the report, the output's bytes and the count of requests."""

    def run(rows, **settings):
        computed.clear()
        source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
        report = rowmill.run(source, output, mock=True, **settings)
        return report, output.read_bytes(), len(computed)

    return run


@pytest.fixture
def store(tmp_path):
    return tmp_path / "answers.db"


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(answering, "WINDOW_ITEMS", 16)
    for name, value in {"LOOKUP_ROWS": 8, "WINDOW_CHARACTERS": 9000}.items():
        monkeypatch.setattr(reusing, name, value)
    monkeypatch.setattr(reusing, "WAITING_CHARACTERS", 9000)


def task(**questions):
    return {"state": "{review}", "questions": questions}


@pytest.mark.parametrize("settings", [{}, {"task": task(mood=MOOD, gist=GIST)}])
def test_equal_rows_are_computed_once_however_far_apart(run, small_windows, settings):
    distinct = reviews(200)
    _, alone, requests = run(distinct, **settings)
    places = [*range(200), *random.Random(0).choices(range(200), k=300), *[7] * 100]
    report, output, again = run([distinct[place] for place in places], **settings)
    assert output.splitlines() == [alone.splitlines()[place] for place in places]
    assert (again, report.reused_rows) == (requests, 400)


def test_the_input_is_not_read_far_ahead_of_a_row_that_others_wait_for(
    run, small_windows, monkeypatch
):
    waiting, share = [], reusing.Reuser._share

    def noted(reuser, *answer):
        waiting.append(sum(map(len, reuser._waiting.values())))
        share(reuser, *answer)

    monkeypatch.setattr(reusing.Reuser, "_share", noted)
    assert run(reviews(1) * 500)[0].reused_rows == 499
    assert max(waiting) < 40


def test_only_the_questions_that_sample_are_computed_for_equal_rows(run, computed):
    run(reviews(1) * 5, prompt="{review}", temperature=1)
    assert [request.row for request in computed] == [0, 1, 2, 3, 4]
    settings = {"task": task(mood=MOOD, gist=GIST), "temperature": 1}
    _, _, requests = run(reviews(1), **settings)
    report, _, more = run(reviews(1) * 5, **settings)
    assert (more, report.reused_rows, report.partly_reused_rows) == (requests + 4, 0, 4)


def test_the_filter_misses_no_repeat_and_suspects_few_others():
    repeats, items = Repeats(), [(str(number),) for number in range(20_000)]
    note = repeats.noter()
    for item in items + items[:100]:
        note(item)
    assert all(item in repeats for item in items[:100])
    assert sum(item in repeats for item in items[100:]) < 50


def test_a_shuffled_file_with_new_rows_computes_only_those(run, store, small_windows):
    run(reviews(500), reuse=store)
    rows = reviews(505)
    random.Random(0).shuffle(rows)
    report, output, requests = run(rows, reuse=store)
    assert (requests, report.reused_rows, output) == (5, 500, run(rows)[1])


def test_one_more_question_costs_only_that_question(run, store):
    rows, first = reviews(20), {"question": "Which mood?", "labels": ["good", "bad"]}
    run(rows, reuse=store, **first)
    both = task(late=LATE, feeling=MOOD)
    report, output, requests = run(rows, reuse=store, task=both)
    assert (report.reused_rows, report.partly_reused_rows) == (0, 20)
    assert output == run(rows, task=both)[1]
    assert requests == run(rows, task=task(late=LATE), reuse=store.with_name("new.db"))[2]


def test_errors_are_not_kept(run, store):
    rows = reviews(3, at1="long " * 9000)
    for settings in ({}, {"task": task(gist=GIST)}):
        _, output, _ = run(rows, reuse=store, **settings)
        report, again, requests = run(rows, reuse=store, **settings)
        assert (report.failed_rows, requests, again) == (1, 1, output)


def test_a_row_that_kills_its_worker_fails_with_its_equals(tmp_path, faulty):
    source = write_rows(tmp_path / "in.jsonl", reviews(3, at1="poison", at2="poison"))
    rowmill.run(source, tmp_path / "out.jsonl", mock=True, task=task(gist=GIST), batch_size=1)
    errors = [row["error"] for row in read_rows(tmp_path / "out.jsonl")]
    assert errors[0] is None
    assert errors[1] == errors[2]
    assert errors[1].startswith("This row ended every worker")


def test_a_sample_is_reused_only_at_the_same_row_and_seed(run, store):
    rows, settings = reviews(4), {"prompt": "{review}", "temperature": 1, "reuse": store}
    run(rows, **settings)
    assert run([rows[1], rows[0], *rows[2:]], **settings)[0].reused_rows == 2
    assert run(rows, seed=1, **settings)[0].reused_rows == 0
    with pytest.raises(RefusedError, match="pick function"):
        run(rows, n=2, pick=lambda sample: 0, **settings)


def test_equal_lines_of_a_batch_file_keep_their_own_ids(run, store, monkeypatch):
    def lines(**body):
        body |= {"messages": [{"role": "user", "content": "good"}]}
        return [{"custom_id": f"c{n}", "url": "/v1/chat/completions", "body": body} for n in (1, 2)]

    assert run(lines())[2] == 2  # OpenAI's default is to sample
    _, output, requests = run(lines(temperature=0), reuse=store)
    monkeypatch.setattr("rowmill.openai.batch.BatchTask.parts", lambda _: ())
    assert (requests, output) == (1, run(lines(temperature=0))[1])


def test_eval_and_apply_take_what_run_has_kept(run, store, computed, tmp_path, capsys):
    rows = [row | {"label": "positive"} for row in reviews(10)]
    _, output, _ = run(rows, reuse=store)
    computed.clear()
    applied = rowmill.apply(rows, mock=True, reuse=store)
    assert applied == list(map(json.loads, output.splitlines()))
    assert main(["eval", str(tmp_path / "in.jsonl"), "--mock", "--json", f"--reuse={store}"]) == 0
    assert json.loads(capsys.readouterr().out)["models"][0]["reused_rows"] == 10
    assert not computed
