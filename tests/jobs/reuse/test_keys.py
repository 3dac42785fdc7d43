"""A stored answer returns when nothing that could change it has, and only then."""

import datetime
import json
import shutil

import pytest
from support.checkpoints import CHAT_TEMPLATE, write_adapter, write_model
from support.embedders import write_embedder
from support.jobs import reviews, write_rows

import rowmill
from rowmill.cli.main import main
from rowmill.jobs import preparing
from rowmill.jobs.reuse.keys import model_key
from rowmill.options import Options
from rowmill.planning.launch import open_loaded

pytestmark = pytest.mark.usefixtures("computed")

CPU = {"devices": ["cpu"], "threads": 1}
WRITTEN, LABELS = {"prompt": "Sum up: {review}"}, {"labels": ["good", "bad"]}
ASKED = {"question": "Which?", **LABELS}
EXAMPLES = [{"review": f"it is {w} {n}", "label": w} for w in ("good", "bad") for n in range(4)]


def reused(folder, rows=None, **settings):
    source = write_rows(folder / "in.jsonl", rows or reviews(3))
    return rowmill.run(source, folder / "out.jsonl", reuse=folder / "a.db", **settings).reused_rows


@pytest.mark.parametrize(
    ("first", "change"),
    [
        (WRITTEN, {"prompt": "Tell: {review}"}),
        (WRITTEN, {"system": "Be brief."}),
        (WRITTEN, {"raw": True}),
        (WRITTEN, {"max_new_tokens": 5}),
        (WRITTEN, {"stop": "."}),
        (WRITTEN, {"repetition_penalty": 1.2}),
        (WRITTEN, {"max_input_tokens": 1}),
        (WRITTEN, {"thinking": "off"}),
        (WRITTEN, {"schema": {"type": "integer"}}),
        (WRITTEN, {"examples": EXAMPLES}),
        (WRITTEN | LABELS, {"labels": ["good", "awful"]}),
        (WRITTEN | LABELS, {"label_mode": "generate"}),
        (ASKED, {"question": "What?"}),
        (ASKED, {"labels": {"good": "it works", "bad": None}}),
        (ASKED, {"examples": EXAMPLES}),
    ],
)
def test_a_setting_that_can_change_an_answer_is_in_the_key(tmp_path, first, change):
    assert [reused(tmp_path, mock=True, **s) for s in (first, first | change, first)] == [0, 0, 3]


def test_names_and_idle_settings_are_not_in_the_key(tmp_path):
    reused(tmp_path, mock=True, **WRITTEN)
    rows = [{"body": row["review"], "more": 1} for row in reviews(3)]
    idle = {"seed": 5, "top_k": 3, "temperature": 0, "output_prefix": "x_", "batch_size": 2}
    assert reused(tmp_path, rows, mock=True, prompt="Sum up: {body}", **idle) == 3


def test_a_fit_is_kept_and_serves_longer_rows(tmp_path, tiny_model, monkeypatch):
    settings = {"model": tiny_model, **CPU, **ASKED}
    rows, fresh = reviews(4, at3="long " * 100), tmp_path / "fresh.jsonl"
    rowmill.run(write_rows(tmp_path / "all.jsonl", rows), fresh, examples=EXAMPLES, **settings)
    reused(tmp_path, examples=EXAMPLES, **settings)
    monkeypatch.setattr(preparing, "fit_question", None)
    assert reused(tmp_path, rows, examples=EXAMPLES[::-1], **settings) == 3
    assert (tmp_path / "out.jsonl").read_bytes() == fresh.read_bytes()


def key(model, day=1, **settings):
    options = Options.of({"model": model, **CPU, **settings})
    with open_loaded(options, options.engine_settings()) as executor:
        return model_key(options, executor, datetime.date(2030, 1, day))


def test_a_model_counts_by_its_content_and_its_arithmetic(tmp_path, tiny_model, monkeypatch):
    usual, copy = key(tiny_model), shutil.copytree(tiny_model, tmp_path / "copy")
    (copy / "notes.json").write_text("{}")
    assert key(copy, day=2, precision="int8", batch_size=3) == usual
    adapters = [write_adapter(tmp_path / f"adapter{seed}", copy, seed) for seed in (0, 1)]
    others = [key(copy, precision="float32"), *(key(copy, adapter=each) for each in adapters)]
    others.append(key(write_model(copy, seed=1)))
    monkeypatch.setattr("rowmill.backends.cpu.kernels.instruction_set", lambda: "portable")
    assert len({usual, *others, key(tiny_model)}) == 6


@pytest.mark.parametrize("name", ["config", "generation_config", "tokenizer_config"])
def test_each_file_of_settings_counts(tmp_path, tiny_model, name):
    path = shutil.copytree(tiny_model, tmp_path / "copy") / f"{name}.json"
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(before | {"rms_norm_eps": 0.1}))
    assert key(path.parent) != key(tiny_model)


def test_the_date_counts_where_the_chat_template_writes_it(tmp_path, tiny_model):
    dated = shutil.copytree(tiny_model, tmp_path / "dated")
    (dated / "chat_template.jinja").write_text("{{ strftime_now('%d %b') }}" + CHAT_TEMPLATE)
    assert key(dated) == key(dated) != key(dated, day=2)
    assert key(dated, raw=True) == key(dated, day=2, raw=True)


def test_embeddings_are_reused_for_the_same_prompt_name(tmp_path):
    source, report = write_rows(tmp_path / "in.jsonl", reviews(3)), tmp_path / "report.json"
    words = ["embed", source, "--model", write_embedder(tmp_path / "model"), "--devices", "cpu"]
    words += ["--reuse", tmp_path / "a.db", "--report", report, "-o", tmp_path / "out.jsonl"]

    def embed(*more):
        assert main([*map(str, words), *more]) == 0
        return json.loads(report.read_text())["reused_rows"], words[-1].read_bytes()

    _, output = embed()
    assert embed() == (3, output)
    assert embed("--prompt-name", "query")[0] == 0
