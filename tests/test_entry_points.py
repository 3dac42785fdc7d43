"""One table of cases, through every entry point that can express them, with equal results."""

import json
import signal
import sys
from contextlib import ExitStack

import pytest
from support.jobs import read_rows, reviews, start, write_rows
from support.reading import finding_everything
from support.serving import running_server
from support.stand_ins import loading_with, poisonable

import rowmill
from rowmill.cli.main import main
from rowmill.jobs.sink import Sink
from rowmill.planning import launch
from rowmill.ray import Predictor

pandas = pytest.importorskip("pandas")

# `ask` writes its own prompt, so the others are given the same one.
DOCUMENT = "The kettle is great."
PROMPT = f"Context: {DOCUMENT}\n\nQuestion: {{text}}"
TEXTS = ["Was the lid late?", "Is it great?", "Who said <|im_end|>?", "What is {text}?"]
LABELS = ["late", "late fee", "lost"]
MOOD = {"enum": ["no", "a mood that takes more tokens than are allowed"]}
DRAWN = {"temperature": 1.0, "seed": 5, "max_new_tokens": 8}

CASES = {
    "greedy": {"max_new_tokens": 6},
    "stop": {"max_new_tokens": 30, "stop": ["e", "a"]},
    "penalised": {"max_new_tokens": 9, "min_new_tokens": 9, "repetition_penalty": 1.5},
    "system": {"max_new_tokens": 6, "system": "Be brief."},
    "sampled": DRAWN | {"top_p": 0.9, "top_k": 40},
    "vote": DRAWN | {"n": 4, "pick": "vote"},
    "picked by a function": DRAWN | {"n": 4, "pick": lambda sample: sum(sample.token_ids)},
    "schema": {"schema": MOOD, "max_new_tokens": 60},
    "likeliest sample cut off": DRAWN | {"schema": MOOD, "n": 48, "pick": "logprob"},
    "scored labels": {"labels": LABELS},
    "generated labels": {"labels": LABELS, "label_mode": "generate"},
    "too long": {"max_new_tokens": 2, "texts": ["Why?", "moss " * 3000]},
    "blank": {"labels": LABELS, "texts": ["Why?", None, " ", ""]},
    "nan": {"labels": LABELS, "texts": [0.5, float("nan")]},
}


def through_run(world, texts, settings):
    source = write_rows(world.folder / "in.jsonl", [{"text": text} for text in texts])
    rowmill.run(source, world.folder / "out.jsonl", prompt=PROMPT, **world.loading, **settings)
    return read_rows(world.folder / "out.jsonl")


def through_predictor(world, texts, settings):
    predictor = Predictor(prompt=PROMPT, index_field="at", **world.loading, **settings)
    arrow = pytest.importorskip("pyarrow")
    rows = predictor(arrow.table({"text": texts, "at": range(len(texts))})).to_pylist()
    return [row | {"parsed": json.loads(row.get("parsed") or "null")} for row in rows]


def through_llm(world, texts, settings, llm=None):
    llm, prompts = llm or world.llm, [PROMPT.replace("{text}", text) for text in texts]
    results = (llm.classify if "labels" in settings else llm.generate)(prompts, **settings)
    return [vars(result) | {"llm_output": result.text} for result in results]


def through_llm_on_two_devices(world, texts, settings):
    return through_llm(world, texts, settings, world.two)


def chat_body(text, settings):
    names = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
    body = {"temperature": 0} | {names.get(name, name): v for name, v in settings.items()}
    if schema := body.pop("schema", None):
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    system = [{"role": "system", "content": body.pop("system")}] if "system" in body else []
    return body | {"messages": [*system, {"role": "user", "content": PROMPT.format(text=text)}]}


def chat_fields(body):
    if "error" in body:
        return {"error": body["error"]["message"]}
    [choice] = body["choices"]
    text, reason = choice["message"]["content"], choice["finish_reason"]
    return {"llm_output": text, "finish_reason": reason, "error": None}


def through_server(world, texts, settings):
    if "labels" in settings:
        body = settings | {"input": [PROMPT.format(text=text) for text in texts]}
        return [row | {"error": None} for row in world.server.post("/v1/classify", body)[1]["data"]]
    bodies = (chat_body(text, settings) for text in texts)
    return [chat_fields(world.server.post("/v1/chat/completions", body)[1]) for body in bodies]


def through_batch_file(world, texts, settings):
    lines = [{"custom_id": text[:40], "body": chat_body(text, settings)} for text in texts]
    source = write_rows(world.folder / "batch.jsonl", lines)
    rowmill.run(source, world.folder / "out.jsonl", **world.loading)
    return [chat_fields(row["response"]["body"]) for row in read_rows(world.folder / "out.jsonl")]


def through_ask(world, texts, settings):
    (document := world.folder / "document.txt").write_text(DOCUMENT)
    questions = write_rows(world.folder / "questions.jsonl", [{"question": t} for t in texts])
    words = ["ask", document, "--questions", questions, "-o", world.folder / "out.jsonl"]
    for name, value in (world.loading | settings).items():
        words += [f"--{name.replace('_', '-')}", *(value if isinstance(value, list) else [value])]
    with finding_everything():
        assert main([*map(str, words), "--embedding-model", "none"]) in (0, 3)
    return read_rows(world.folder / "out.jsonl")


# A whole prompt has no field that could be blank. Over HTTP and in `ask`, all draw as row 0.
WHOLE = [name for name in CASES if name not in ("blank", "nan")]
PLAIN = ["greedy", "stop", "penalised", "too long"]
ENTRY_POINTS = {
    through_predictor: list(CASES),
    through_llm: WHOLE,
    through_llm_on_two_devices: WHOLE,
    through_server: [*PLAIN, "system", "schema", "scored labels"],
    through_batch_file: [*PLAIN, "system", "schema"],
    through_ask: PLAIN,
}
COMPARED = ("llm_output", "predicted_label", "label_probs", "parsed", "finish_reason")


@pytest.fixture(scope="module")
def world(tiny_model, tmp_path_factory):
    class World:
        folder = tmp_path_factory.mktemp("entry-points")
        loading = {"model": str(tiny_model), "threads": 1}  # noqa: RUF012

    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "WorkerSpec", loading_with(poisonable))
        World.llm = stack.enter_context(rowmill.LLM(**World.loading))
        World.two = stack.enter_context(rowmill.LLM(**World.loading, devices=["cpu", "cpu"]))
        World.server = stack.enter_context(running_server(tiny_model))
        yield World


def assert_equal(rows, expected, where):
    for row, other in zip(rows, expected, strict=True):
        assert bool(row["error"]) == bool(other["error"]), (where, row, other)
        if not row["error"]:
            names = [name for name in COMPARED if name in row and name in other]
            assert names and [row[n] for n in names] == [other[n] for n in names], where


@pytest.mark.parametrize("case", CASES)
def test_every_entry_point_gives_the_rows_of_a_job(world, case):
    settings = dict(CASES[case])
    texts = settings.pop("texts", TEXTS)
    expected = through_run(world, texts, settings)
    failures = len(texts) - 1 if "texts" in CASES[case] else 0
    assert sum(bool(row["error"]) for row in expected) == failures
    if case == "likeliest sample cut off":
        likeliest = [max(row["samples"], key=lambda s: s["logprob"]) for row in expected]
        assert "length" in {sample["finish_reason"] for sample in likeliest}
    for through, cases in ENTRY_POINTS.items():
        if case in cases:
            assert_equal(through(world, texts, settings), expected, through.__name__)


def test_of_forty_prompts_only_the_one_that_kills_its_worker_fails(world):
    texts = [f"Why {number}?" if number != 17 else "Is it poison?" for number in range(40)]
    expected = through_run(world, texts, CASES["greedy"])
    assert [at for at, row in enumerate(expected) if row["error"]] == [17]
    for through in (through_llm_on_two_devices, through_ask):
        assert_equal(through(world, texts, CASES["greedy"]), expected, through.__name__)


def test_a_table_in_place_of_a_list_of_prompts_is_refused(world):
    frame = pandas.DataFrame({"text": TEXTS[:3]})
    with pytest.raises(rowmill.RowmillError, match=r'frame\["text"\]'):
        world.llm.generate(frame[["text"]])
    assert len(world.llm.generate(frame["text"], max_new_tokens=1)) == 3


@pytest.mark.parametrize("spelled_first", [False, True])
def test_a_default_that_is_spelled_out_is_no_change(world, tmp_path, monkeypatch, spelled_first):
    files = write_rows(tmp_path / "in.jsonl", reviews(2)), tmp_path / "out.jsonl"
    spelled = {"precision": "int8", "backend": "cpu", "temperature": 0, "text_field": "review"}
    first, second = (spelled, {}) if spelled_first else ({}, spelled)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Sink, "finish", lambda *_: 1 / 0)
        rowmill.run(*files, **world.loading, **first)
    with pytest.raises(rowmill.RowmillError, match="--precision was"):
        rowmill.run(*files, **world.loading, precision="float32")
    assert rowmill.run(*files, **world.loading, **second).resumed_rows == 2


@pytest.mark.skipif(sys.platform == "win32", reason="it expects the status of a SIGKILL")
def test_a_job_killed_while_it_writes_leaves_nothing_but_its_output(tmp_path):
    source, output = write_rows(tmp_path / "in.jsonl", reviews(50)), tmp_path / "out.csv"
    with start(source, "-o", output, "--mock", module="support.killed_writing") as job:
        assert job.wait() == -signal.SIGKILL
    assert rowmill.run(source, output, mock=True).resumed_rows == 50
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.csv"]
