import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pydantic
import pytest

import rowmill
from rowmill.engine.table import RequestTable

PROMPTS = ["The lid was late.", "Is it great?", "The kettle works well.", "The lid was great."]
LABELS = ["late", "late fee", "lost"]


@pytest.fixture(scope="module")
def llm(tiny_model):
    with rowmill.LLM(tiny_model, threads=1) as llm:
        yield llm


def ids(completions):
    return [completion.token_ids for completion in completions]


def test_results_come_in_the_order_of_the_prompts(llm):
    together = ids(llm.generate(iter(PROMPTS), max_new_tokens=6))
    assert together == [llm.generate([p], max_new_tokens=6)[0].token_ids for p in PROMPTS]
    assert len(set(together)) > 1
    assert llm.generate([]) == []


def test_a_string_is_one_user_message(llm):
    messages = [{"role": "system", "content": "no"}, {"role": "user", "content": "yes"}]
    assert ids(llm.generate(["yes"], system="no", max_new_tokens=6)) == ids(
        llm.generate([messages], max_new_tokens=6)
    )


def test_token_ids_go_in_and_logprobs_come_out(llm):
    a, b = llm.generate([[70, 71], np.array([70, 71])], raw=True, logprobs=5, max_new_tokens=3)
    assert a.token_ids == b.token_ids == tuple(choice.token for choice in a.logprobs)
    assert [len(choice.alternatives) for choice in a.logprobs] == [5] * 3


def test_a_prompt_that_fails_has_an_error_and_shifts_nothing(llm):
    prompts = ["Rain", "", "moss " * 20_000, None, [10**30], "Snow"]
    rain, *bad, snow = llm.generate(prompts, raw=True, max_new_tokens=4)
    assert ids([rain, snow]) == ids(llm.generate(["Rain", "Snow"], raw=True, max_new_tokens=4))
    assert [completion.finish_reason for completion in bad] == ["error"] * 4
    assert "empty" in bad[0].error
    assert "tokens and the model's context is 2,048" in bad[1].error


@pytest.mark.parametrize("dtype", [object, "string"])
def test_a_gap_in_a_pandas_column_is_an_error_for_that_row_alone(llm, dtype):
    column = pytest.importorskip("pandas").Series(["The lid", np.nan], dtype=dtype)
    assert list(map(bool, llm.embed(column))) == [True, False]
    answers = llm.decide(column, {"late": {"type": "noul", "instructions": "Is it late?"}})
    assert ["error" in each["late"] for each in answers] == [False, True]


def test_a_prompt_that_was_shortened_says_so(llm):
    results = llm.generate(["moss " * 20_000, "moss"], max_input_tokens=40, max_new_tokens=1)
    assert [(result.truncated, result.error) for result in results] == [(True, None), (False, None)]


def test_a_function_can_pick_among_samples_that_repeat_on_a_rerun(llm):
    def run():
        settings = {"n": 6, "seed": 31, "temperature": 1, "max_new_tokens": 8}
        return llm.generate(["yes"], pick=lambda sample: sum(sample.token_ids), **settings)[0]

    samples = ids(run().samples)
    assert len(set(samples)) == 6
    assert run().token_ids == max(samples, key=sum)


class Verdict(pydantic.BaseModel, extra="forbid"):
    mood: Literal["glad", "cross", "a mood that takes more tokens than are allowed"]
    again: bool


def test_a_schema_gives_a_parsed_value_or_an_error(llm):
    Verdict.model_validate(llm.generate(["yes"], schema=Verdict)[0].parsed)
    (cut,) = llm.generate(["yes"], schema=Verdict.model_json_schema(), max_new_tokens=5)
    assert (cut.parsed, cut.finish_reason) == (None, "error")
    assert "cut off" in cut.error


def test_labels_that_begin_alike_are_told_apart_cold_and_cached(llm):
    cold, cached = (llm.classify(["Where is my parcel?"], labels=LABELS)[0] for _ in range(2))
    assert list(cold.label_probs) == LABELS
    assert len(set(cold.label_probs.values())) == 3
    assert sum(cold.label_probs.values()) == pytest.approx(1)
    assert cached.label_probs == pytest.approx(cold.label_probs, rel=1e-4)
    assert cold.predicted_label == max(LABELS, key=cold.label_probs.get)


def test_labels_may_be_any_collection(llm):
    result = llm.classify(["yes"], np.array(LABELS))[0]
    assert list(result.label_probs) == LABELS
    assert type(result.predicted_label) is str


def test_a_setting_may_be_one_of_numpys_numbers(llm):
    plain = llm.generate(["lid"], max_new_tokens=3, temperature=0.5)
    assert llm.generate(["lid"], max_new_tokens=np.int64(3), temperature=np.float32(0.5)) == plain


def test_generated_text_that_is_no_label_gives_none(llm):
    (result,) = llm.classify(["yes"], LABELS, label_mode="generate")
    assert (result.predicted_label, result.label_probs, result.error) == (None, None, None)
    assert result.text == llm.generate(["yes"], max_new_tokens=8)[0].text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("yes"), r"\[prompt\]"),
        (lambda llm: llm.generate([{"role": "user", "content": "a"}]), r"\[messages\]"),
        (lambda llm: llm.generate(["a"], max_tokens=1), "Did you mean max_new_tokens"),
        (lambda llm: llm.generate(["a"], n=2), "temperature 0"),
        (lambda llm: llm.generate(["a"], pick="best"), "no pick"),
        (lambda llm: llm.generate(["a"], stop=7), "stop"),
        (lambda llm: llm.generate(["a"], system=7), "system"),
        (lambda llm: llm.classify(["a"], "yes"), "list"),
        (lambda llm: llm.classify(["a"], None), "list"),
        (lambda llm: llm.classify(["a"], LABELS, label_mode="guess"), "label_mode"),
        (lambda llm: llm.classify(["a"], LABELS, temperature=1), "no argument 'temperature'"),
        (lambda llm: rowmill.LLM(device="cpu"), "Did you mean devices"),
        (lambda llm: rowmill.LLM(None), "model"),
    ],
)
def test_a_mistake_in_the_call_raises_and_says_what_to_write(llm, call, message):
    with pytest.raises(rowmill.RowmillError, match=message):
        call(llm)


def test_calls_from_several_threads_take_turns(llm):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda prompt: llm.generate([prompt], max_new_tokens=6)[0], PROMPTS)
    assert ids(results) == ids(llm.generate(PROMPTS, max_new_tokens=6))


def test_the_model_is_usable_after_ctrl_c(llm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    expected = ids(llm.generate(PROMPTS, max_new_tokens=6))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RequestTable, "accept", interrupt)
        llm.generate(["no", "yes"])
    assert ids(llm.generate(PROMPTS, max_new_tokens=6)) == expected


def test_two_workers_give_the_results_of_one_and_a_closed_model_says_so(llm, tiny_model):
    settings = {"max_new_tokens": 6, "temperature": 1}
    with rowmill.LLM(tiny_model, devices=["cpu", "cpu"], threads=1) as two:
        assert ids(two.generate(PROMPTS, **settings)) == ids(llm.generate(PROMPTS, **settings))
    with pytest.raises(rowmill.RowmillError, match="closed"):
        two.generate(PROMPTS)


def test_the_cpu_path_imports_neither_torch_nor_transformers(tiny_model):
    script = (
        "import sys, rowmill\n"
        "rowmill.LLM(sys.argv[1], devices=['cpu'], threads=1).classify(['a'], ['yes', 'no'])\n"
        "assert not {'torch', 'transformers', 'llguidance'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tiny_model], check=True, timeout=120)
