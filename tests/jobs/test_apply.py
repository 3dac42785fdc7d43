"""`rowmill.apply`. Most tests lend it a loaded model, which saves starting a worker."""

import copy
import json
import sys
from types import SimpleNamespace

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.jobs import read_rows, write_rows

import rowmill
from rowmill.errors import RefusedError
from rowmill.jobs.frames import source_of
from rowmill.jobs.progress import ProgressBar

ROWS = [{"id": 3, "review": "great"}, {"id": 1, "review": None}, {"id": 2, "review": "awful"}]
KINDS = [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist]
SAMPLED = {"prompt": "{review}", "temperature": 1.0, "max_new_tokens": 4}


@pytest.fixture(scope="module")
def llm(tiny_model):
    with rowmill.LLM(tiny_model, devices=["cpu"], threads=1) as loaded:
        yield loaded


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_comes_back_as_its_own_kind_with_objects_as_columns(kind, llm):
    data = kind(ROWS)
    result = rowmill.apply(data, model=llm)
    assert type(result) is type(data)
    assert nw.from_native(data).columns == ["id", "review"]
    table = nw.from_native(result)
    assert table["id"].to_list() == [3, 1, 2]
    assert table["label_probs.positive"].dtype == nw.Float64
    assert table["label_probs.positive"].is_null().to_list() == [False, True, False]
    assert table["error"][1] == 'Bad input (row 1). Its field "review" is empty.'
    assert len(rowmill.apply(data[:0], model=llm)["predicted_label"]) == 0


def test_a_list_gets_the_answers_of_run_from_a_new_model_or_a_loaded_one(tmp_path, tiny_model, llm):
    rows = [{"review": "the same", "tags": {n}} for n in range(3)]
    before = copy.deepcopy(rows)
    source = write_rows(tmp_path / "in.jsonl", [{"review": "the same"}] * 3)
    rowmill.run(source, tmp_path / "out.jsonl", model=tiny_model, threads=1, **SAMPLED)
    expected = [row | new for row, new in zip(rows, read_rows(tmp_path / "out.jsonl"), strict=True)]
    assert len({row["llm_output"] for row in expected}) == 3
    assert rowmill.apply(rows, model=llm, **SAMPLED) == expected
    assert rowmill.apply(rows, model=llm, limit=2, **SAMPLED) == expected[:2]
    assert rows == before


def test_pandas_keeps_its_index_and_types():
    index = pd.MultiIndex.from_tuples([("b", 1), ("a", 1), ("a", 1)], names=["x", "y"])
    data = pd.DataFrame(
        {
            "review": pd.array(["great", pd.NA, "awful"], "string"),
            0: pd.Categorical(["u", "v", "u"]),
            "at": pd.to_datetime([1, None, 3], utc=True),
            "error": np.array([1, 2, 3], np.int8),
        },
        index,
    )
    data.attrs["from"] = "shop"
    before = data.copy()
    result = rowmill.apply(data, mock=True, output_prefix="new_")
    pd.testing.assert_frame_equal(result.iloc[:, :4], before)
    assert result["new_predicted_label"].fillna("").tolist() == ["positive", "", "negative"]
    result.iloc[0, 3] = 9
    pd.testing.assert_frame_equal(data, before)
    assert result.attrs == {"from": "shop"}


@pytest.mark.parametrize("kind", KINDS)
def test_answers_of_every_type_keep_their_nulls(kind):
    answers = [
        {"yes": False, "n": 2**60, "o": {"tags": ["a"], "any": 1, "items": [{"k": 1}]}},
        {"yes": None, "n": None, "o": None},
        {"yes": True, "n": 1, "o": {"tags": [], "any": "x", "items": []}},
    ]
    result = source_of(kind(ROWS)).with_answers(answers, ["yes", "n", "o"])
    columns = [list(row.fields.values())[2:] for row in source_of(result)]
    assert columns[0] == [False, 2**60, ["a"], "1", [{"k": 1}]]
    assert all(value is None or value != value for value in columns[1])
    assert columns[2] == [True, 1, [], "x", []]


def test_cells_reach_the_prompt_as_plain_values():
    data = pd.DataFrame({"f": np.float32([0.1]), "v": [np.arange(2000)], "t": [pd.NaT]})
    [row] = source_of(data)
    assert row.fields == {"f": 0.1, "v": list(range(2000)), "t": None}


def test_after_an_interrupt_the_same_call_loses_no_finished_row(tmp_path, monkeypatch, llm):
    monkeypatch.setenv("ROWMILL_CACHE_DIR", str(tmp_path))
    data, finished = pd.DataFrame({"review": [f"text {n}" for n in range(300)]}), []
    settings = {"model": llm, "report": tmp_path / "report.json", **SAMPLED}

    def interrupt(_, count, **__):
        finished.append(count)
        if sum(finished):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ProgressBar, "advance", interrupt)
        rowmill.apply(data, **settings)
    resumed = []
    for given in (data[::-1], data, data):
        result = rowmill.apply(given, **settings)
        resumed.append((json.loads(settings["report"].read_text())["resumed_rows"], result))
    assert [count for count, _ in resumed] == [0, sum(finished), 0]
    assert 0 < sum(finished) < 300
    pd.testing.assert_frame_equal(resumed[1][1], resumed[2][1])
    assert not list((tmp_path / "apply").iterdir())


def test_examples_may_be_a_table_and_the_text_field_is_found(llm, caplog):
    caplog.set_level("INFO")
    known = pl.DataFrame({"body": [f"text {n}" for n in range(8)], "label": ["a", "b"] * 4})
    result = rowmill.apply(known[:2], model=llm, question="?", labels=["a", "b"], examples=known)
    assert result["error"].is_null().all()
    assert "8 examples" in caplog.text


def test_a_notebook_shows_progress(monkeypatch, llm):
    shown = []

    def display(data, **_):
        shown.append(data["text/html"])
        return SimpleNamespace(update=display)

    kernel = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None))
    monkeypatch.setitem(sys.modules, "IPython", kernel)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    rowmill.apply(ROWS, model=llm)
    assert shown[-1].startswith('<progress value="3" max="3">')


@pytest.mark.parametrize(
    ("data", "settings", "words"),
    [
        (pd.Series(["a"]), {}, "to_frame"),
        (pl.LazyFrame(ROWS), {}, "collect"),
        (["a"], {}, "Row 0 of the list is a str"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "a name of its own"),
        (pd.DataFrame({"id": [1], "body": ["a"]}), {}, 'no column "review". It has: id, body'),
        ([{"review": "a", "error": 1}], {}, 'already has "error"'),
        (ROWS, {"strict": True}, "row 1"),
        (ROWS, {"sheet": "A"}, "reads none"),
        (ROWS, {"precision": "int8"}, "loaded already"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_out(data, settings, words, llm):
    with pytest.raises(RefusedError, match=words):
        rowmill.apply(data, model=llm, **settings)
