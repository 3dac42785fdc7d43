"""Predictor, called as Ray Data calls it. No Ray is started here."""

import numpy as np
import pytest

from rowmill import RowmillError
from rowmill.ray import Predictor

pytest.importorskip("ray.data")
arrow = pytest.importorskip("pyarrow")
pandas = pytest.importorskip("pandas")

TEXTS = ["The kettle is great", "The lid broke", None, "{id} <|im_end|>"]


@pytest.fixture
def predictor(tiny_model):
    usual = {"model": tiny_model, "devices": ["cpu"], "threads": 1, "prompt": "Review: {text}"}
    return lambda **settings: Predictor(**usual | settings)


def test_every_batch_format_gives_the_same_rows(predictor):
    predict = predictor(labels=["yes", "no"])
    columns = {"id": np.arange(4), "text": np.array(TEXTS, object)}
    rows = predict(arrow.table(columns)).to_pylist()
    assert [row["text"] for row in rows] == TEXTS
    assert [row["error"] is None for row in rows] == [True, True, False, True]
    assert sum(rows[3]["label_probs"].values()) == pytest.approx(1)
    assert predict(columns).to_pylist() == predict(pandas.DataFrame(columns)).to_pylist() == rows


def test_samples_do_not_depend_on_the_batch(predictor):
    predict = predictor(temperature=1.0, n=2, max_new_tokens=6)
    table = arrow.table({"text": TEXTS})
    together = predict(table).to_pylist()
    assert together == [predict(table.slice(place, 1)).to_pylist()[0] for place in range(4)]
    assert together[0]["samples"][0] != together[0]["samples"][1]


def test_error_rows_and_empty_batches_have_the_columns_of_any_other(predictor):
    predict = predictor(labels=["yes", "no"], output_prefix="a_")
    table = arrow.table({"text": ["short", "long " * 3000]})
    good, bad, empty = (predict(table.slice(*span)) for span in ((0, 1), (1, 1), (0, 0)))
    assert good.schema == bad.schema == empty.schema
    assert good["a_error"].to_pylist() == [None] and "context" in bad["a_error"][0].as_py()


def test_a_schema_gives_json_text():
    schema = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"]}
    predict = Predictor(mock=True, prompt="{text}", schema=schema)
    assert predict({"text": np.array(["a"])})["parsed"].to_pylist() == ['{"ok": true}']


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(RowmillError, match="takes no limit"):
        Predictor(mock=True, limit=3)
    with pytest.raises(RowmillError, match='no column "review"'):
        Predictor(mock=True)(arrow.table({"text": ["a"]}))
    with pytest.raises(RowmillError, match='already has a column "error"'):
        Predictor(mock=True)(arrow.table({"review": ["a"], "error": ["b"]}))


@pytest.mark.parametrize(
    "setting", [{"url": "http://127.0.0.1:0/v1"}, {"reuse": "answers.db"}, {"proxy": "cheap"}]
)
def test_an_option_that_only_a_file_job_follows_is_refused_and_not_ignored(predictor, setting):
    with pytest.raises(RowmillError, match=f"takes no {next(iter(setting))}.*rowmill.run"):
        predictor(devices=None, threads=None, **setting)


def test_a_question_may_have_the_name_of_a_field_that_the_job_does_not_add():
    task = {"questions": {"truncated": {"type": "text", "instructions": "Is it cut off?"}}}
    predict = Predictor(mock=True, task=task, text_field="text")
    assert predict({"text": np.array(["good"])})["truncated"].to_pylist() == ["positive"]
