import csv
import json
import os
import signal
import sys

import pytest
from support.jobs import read_rows, start, wait_until, write_rows

MODEL = ("--model", "model", "--devices", "cpu", "--threads", 1)
REPORT = """rows failed_rows resumed_rows load_seconds inference_seconds rows_per_second
    prompt_tokens computed_prompt_tokens output_tokens output_tokens_per_second accuracy model
    backend workers"""
SIZES = "fits weights_bytes kv_bytes scratch_bytes runtime_bytes peak_bytes"


def assert_has(found, names):
    assert set(names.split()) - set(found) == set()


def assert_in_order(found, names):
    """Fields that a later release adds may stand anywhere."""
    assert [name for name in found if name in names.split()] == names.split()


def read_report(folder):
    report = json.loads((folder / "report.json").read_text("utf-8"))
    assert_has(report, REPORT)
    assert_has(report["workers"][0], "device rows load_seconds busy_seconds lost")
    return report


def test_the_built_in_task_labels_reviews_and_reports_its_accuracy(folder, command):
    done = command("run", "reviews.jsonl", "--mock", "-o", "out.csv", "--report", "report.json")
    assert done.status == 0
    with (folder / "out.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    added = (
        "llm_output predicted_label label_probs.positive label_probs.negative finish_reason error"
    )
    assert header == ["id", "review", "label", *added.split()]
    assert [row[0] for row in rows] == ["0", "1", "2", "3", "4"]
    report = read_report(folder)
    assert (report["rows"], report["failed_rows"], report["accuracy"]) == (5, 0, 1.0)
    assert report["confusion"]["positive"]["positive"] == 3


def test_bare_mock_writes_48_rows_to_standard_output(command):
    done = command("run", "--mock")
    assert done.status == 0
    assert len([json.loads(line) for line in done.out.splitlines()]) == 48


def test_every_added_field_keeps_its_place_and_a_bad_row_gives_status_3(folder, command):
    words = ["--prompt", "{review}", "--schema", "schema.json", "--max-input-tokens", 99]
    words += ["-n", 2, "--temperature", 1, "--output-prefix", "ai_", "-o", "out.jsonl"]
    assert command("run", "bad_rows.jsonl", "--mock", *words).status == 3
    good, *_, bad = read_rows(folder / "out.jsonl")
    added = ["llm_output", "parsed", "samples", "finish_reason", "truncated", "error"]
    assert list(good) == list(bad) == ["id", "review", *(f"ai_{name}" for name in added)]
    assert [list(s) for s in good["ai_samples"]] == [["text", "logprob", "finish_reason"]] * 2
    assert good["ai_parsed"] == json.loads(good["ai_llm_output"])
    assert (good["ai_finish_reason"], good["ai_truncated"], good["ai_error"]) == (
        "stop",
        False,
        None,
    )
    assert (bad["ai_finish_reason"], bad["ai_llm_output"]) == ("error", None) and bad["ai_error"]


def test_a_batch_file_gets_openais_batch_output(folder, command):
    assert command("run", "batch.jsonl", "--mock", "-o", "out.jsonl").status == 3
    good, *_, bad = read_rows(folder / "out.jsonl")
    assert list(good) == list(bad) == ["id", "custom_id", "response", "error"]
    assert (good["custom_id"], good["response"]["status_code"], good["error"]) == ("r0", 200, None)
    body = good["response"]["body"]
    assert_has(body, "id created model object choices usage")
    assert body["created"] % 86400 == 0 == body["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert body["choices"][0]["message"]["role"] == "assistant"
    assert bad["response"] is None
    assert_has(bad["error"], "code message")


@pytest.mark.parametrize(
    ("words", "scored"), [([], ""), (["--check"], "predicted_label label_probs")]
)
def test_ask_writes_its_fields_in_order(words, scored, folder, command):
    (folder / "notes.txt").write_text("The kettle is red.\fThe lid was late.", "utf-8")
    write_rows(folder / "q.jsonl", [{"id": 7, "question": "Is it red?"}])
    words = [*words, "--max-new-tokens", 2, "-o", "out.jsonl", "--report", "report.json"]
    done = command("ask", "notes.txt", "--questions", "q.jsonl", *MODEL, *words)
    assert done.status == 0, done.err
    [row] = read_rows(folder / "out.jsonl")
    fields = f"id question llm_output {scored} finish_reason truncated error pages passages"
    assert_in_order(row, fields)
    assert (row["id"], row["truncated"], row["error"]) == (7, False, None)
    assert not scored or list(row["label_probs"]) == ["yes", "no"]
    assert read_report(folder)["rows"] == 1


def test_plan_gives_its_keys_and_status_0_for_what_does_not_fit(folder, command):
    words = ["--model", "model", "--hardware", "0.1GB,1008GB/s,165TFLOP/s", "--context", 1000]
    done = command("plan", *words, "--json")
    assert done.status == 0, done.err
    plan = json.loads(done.out)
    assert_has(
        plan,
        f"""{SIZES} reason advice precisions seconds prefill_seconds decode_seconds bound prompts
        prompt_tokens computed_prompt_tokens output_tokens context model parameters backend
        precision workers hardware available_bytes limits notes""",
    )
    for precision in ("float32", "bfloat16", "int8"):
        assert_has(plan["precisions"][precision], SIZES)
    assert (plan["fits"], plan["prompt_tokens"], plan["output_tokens"]) == (False, 1000, 256)


def test_sweep_gives_its_keys(folder, command):
    done = command("sweep", *MODEL, "--prompt-tokens", 8, "--new-tokens", 2, "--json")
    assert done.status == 0, done.err
    sweep = json.loads(done.out)
    assert_has(sweep, "points verdict nearly_free_up_to limits notes")
    assert [point["n"] for point in sweep["points"]] == [1, 16, 32, 64]
    assert_has(
        sweep["points"][0],
        """n seconds ratio tokens_per_second prefill_seconds decode_seconds prompt_tokens
        computed_prompt_tokens output_tokens preemptions expected_seconds least_seconds bound
        decode_bound""",
    )


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["run", "absent.csv", "--mock"],
        ["run", "bad_rows.jsonl", "--mock", "--strict"],
        ["run", "reviews.jsonl", "--mock", "--prompt", "{review}", "-n", 2],
        ["ask", "absent.pdf", "-q", "Why?", *MODEL],
        ["serve", "--role", "decoder", *MODEL],
        ["plan", "--model", "model", "--context", 4096],
        ["sweep", "-n", 0, *MODEL],
    ],
)
def test_a_refusal_has_status_2_and_prints_no_rows(words, folder, command):
    done = command(*words)
    assert (done.status, done.out) == (2, "") and done.err


def test_the_version_is_printed(command):
    done = command("--version")
    assert done.status == 0 and done.out.startswith("rowmill ")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send Ctrl-C to one process")
def test_ctrl_c_gives_status_130(folder):
    with start("--mock", "--sample", 20_000, "-o", "out.jsonl") as job:
        wait_until((folder / "out.jsonl.journal").exists)
        job.send_signal(signal.SIGINT)
        job.communicate()
    assert job.returncode == 130


def test_a_job_that_cannot_write_fails_with_status_1():
    reading, writing = os.pipe()
    os.close(reading)
    with start("--mock", stdout=writing) as job:
        os.close(writing)
        job.communicate()
    assert job.returncode == 1
