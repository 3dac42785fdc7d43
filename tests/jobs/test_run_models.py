"""Whole jobs on a tiny model and the real engine."""

import shutil
from importlib import import_module

import pytest
from support.checkpoints import write_adapter, write_model
from support.jobs import EXAMPLE, read_rows, write_rows

import rowmill
from rowmill.errors import RefusedError
from rowmill.models.hub import locate


@pytest.fixture
def job(tmp_path, tiny_model):
    def run(source=EXAMPLE, **settings):
        output = tmp_path / "out.jsonl"
        settings = {"model": tiny_model, "devices": ["cpu"], "threads": 1} | settings
        run.report = rowmill.run(source, output, **settings)
        run.data = output.read_bytes()
        return read_rows(output)

    return run


def test_one_worker_and_two_give_identical_files(job):
    settings = {"prompt": "{review}", "temperature": 1, "n": 3, "max_new_tokens": 5, "limit": 16}
    rows = job(**settings, pick="logprob")
    alone = job.data
    job(**settings, pick="logprob", devices=["cpu", "cpu"], batch_size=2)
    assert job.data == alone
    assert job.report.output_tokens > 16 * 3
    for row in rows:
        assert len({sample["text"] for sample in row["samples"]}) > 1
        assert row["llm_output"] == max(row["samples"], key=lambda s: s["logprob"])["text"]


def test_equal_rows_draw_different_samples_and_a_lambda_can_pick(job, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"review": "same"}] * 2)
    rows = job(
        source, prompt="{review}", temperature=1, n=4, max_new_tokens=6, pick=lambda s: -s.logprob
    )
    assert rows[0]["samples"] != rows[1]["samples"]
    for row in rows:
        assert row["llm_output"] == min(row["samples"], key=lambda s: s["logprob"])["text"]


def test_a_long_row_is_an_error_row_unless_it_may_be_shortened(job, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"review": t} for t in ("a", "moss " * 2000, "c")])
    rows = job(source)
    assert [row["finish_reason"] for row in rows] == ["stop", "error", "stop"]
    assert "2,048" in rows[1]["error"]
    shortened = job(source, max_input_tokens=96)
    assert [row["truncated"] for row in shortened] == [False, True, False]
    assert sum(shortened[1]["label_probs"].values()) == pytest.approx(1)


def test_an_adapter_changes_the_scores(job, tmp_path, tiny_model):
    adapter = write_adapter(tmp_path / "lora", tiny_model)
    assert job(limit=1, adapter=adapter)[0]["label_probs"] != job(limit=1)[0]["label_probs"]


def test_a_schema_gives_parsed_or_says_that_the_json_was_cut(job):
    schema = {
        "type": "object",
        "properties": {"mood": {"enum": ["yes", "no"]}},
        "required": ["mood"],
        "additionalProperties": False,
    }
    rows = job(prompt="{review}", schema=schema, limit=2)
    assert all(row["parsed"]["mood"] in ("yes", "no") for row in rows)
    [row] = job(prompt="{review}", schema=schema, limit=1, max_new_tokens=2)
    assert (row["parsed"], row["finish_reason"]) == (None, "error")
    assert "cut off" in row["error"]


def test_what_only_a_worker_can_see_is_still_a_refusal(job, tmp_path):
    model = write_model(tmp_path / "model")
    (model / "tokenizer.json").write_text("{")
    with pytest.raises(RefusedError, match="tokenizer"):
        job(model=model)
    assert not list(tmp_path.glob("out*"))


def test_a_batch_file_gets_batch_output_with_each_lines_own_settings(job, tmp_path):
    def line(name, url="/v1/chat/completions", **body):
        return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "x", **body}}

    chat = [{"role": "user", "content": "Is it late?"}]
    lines = [
        line("short", messages=chat, max_tokens=2, ignore_eos=True),
        line("many", messages=chat, max_tokens=5, n=3, ignore_eos=True, logprobs=True),
        line("two", "/v1/completions", prompt=["The", "The lid"], max_tokens=1, echo=True),
        line("hot", messages=chat, temperature=9),
        line("long", "/v1/completions", prompt="moss " * 2000),
        line("other", "/v1/moderations", input="a"),
        "{broken",
    ]
    rows = job(write_rows(tmp_path / "in.jsonl", lines))
    names = ["short", "many", "two", "hot", "long", "other", None]
    assert [row["custom_id"] for row in rows] == names
    assert [row["error"] is None for row in rows] == [True] * 3 + [False, True, False, False]
    bodies = [row["response"]["body"] for row in rows[:3]]
    assert [body["usage"]["completion_tokens"] for body in bodies] == [2, 15, 2]
    assert bodies[2]["choices"][1]["text"].startswith("The lid")
    assert "temperature" in rows[3]["error"]["message"]
    assert rows[4]["response"]["status_code"] == 400
    assert rows[4]["response"]["body"]["error"]["code"] == "context_length_exceeded"
    assert rows[6]["input"] == {"raw": "{broken"}
    assert job.report.failed_rows == 4
    alone = job.data
    job(tmp_path / "in.jsonl", devices=["cpu", "cpu"])
    assert job.data == alone
    with pytest.raises(RefusedError, match="Leave out --temperature"):
        job(tmp_path / "in.jsonl", temperature=1)


@pytest.mark.parametrize("batch_size", [None, 4])
def test_shared_prefixes_are_computed_once(job, tmp_path, smol, shared_data, batch_size):
    """The real tokenizer and template on the least of models: the count needs no more."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = write_model(tmp_path / "model", vocab_size=49152, num_attention_heads=2, **sizes)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(locate(smol, weights=False) / name, model / name)
    job(shared_data / "reviews-1000.jsonl", model=model, batch_size=batch_size)
    assert job.report.prompt_tokens == 49_040
    assert 21_788 <= job.report.computed_prompt_tokens <= 23_000


@pytest.mark.parametrize(("has_kernels", "seconds"), [(False, 0), (False, 1e9), (True, 0)])
def test_without_kernels_a_long_job_says_how_long(
    tiny_model, tmp_path, monkeypatch, caplog, has_kernels, seconds
):
    monkeypatch.setattr("rowmill.backends.cpu.kernels.available", lambda: has_kernels)
    monkeypatch.setattr(import_module("rowmill.jobs.run"), "_LONG_SECONDS", seconds)
    rowmill.run(None, tmp_path / "out.jsonl", sample=3, model=tiny_model, backend="reference")
    warned = "Without the CPU kernels, 3 rows will take about" in caplog.text
    assert warned == (not has_kernels and not seconds)
