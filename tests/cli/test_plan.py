import json
import shutil
import sys

import pytest
from support.reading import finding_everything

import rowmill
from rowmill.backends.cpu.limits import Rates
from rowmill.cli.main import main
from rowmill.errors import RefusedError
from rowmill.jobs import forecast
from rowmill.planning import capacity, plan

LARGE = ("--model", "meta-llama/Llama-3.1-70B", "--context", 24_000)


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """A machine of fixed size and speed, with no way to the Hub."""
    monkeypatch.setitem(sys.modules, "rowmill.models.download", None)
    monkeypatch.setattr(capacity, "free_bytes", lambda device: 24 * 10**9)
    monkeypatch.setattr(plan, "measure_rates", lambda settings: Rates(20e9, 2e11, 1e11, 3e11))


@pytest.fixture
def planned(capsys):
    def run(*words):
        devices = [] if {"--hardware", "--devices"} & set(words) else ["--devices", "cpu"]
        assert main(["plan", *map(str, words), "--json", *devices]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def write_rows(path, texts):
    path.write_text("".join(json.dumps({"review": text}) + "\n" for text in texts))
    return path


def test_a_gated_model_is_planned_by_its_name(planned):
    found = planned(*LARGE)
    precisions = found["precisions"]
    assert precisions["bfloat16"]["weights_bytes"] == pytest.approx(141e9, rel=0.01)
    assert precisions["int8"]["weights_bytes"] == pytest.approx(71e9, rel=0.015)
    assert precisions["bfloat16"]["kv_bytes"] == pytest.approx(24_256 * 80 * 2 * 1024 * 2)
    assert found["fits"] is False and found["advice"]
    assert found["peak_bytes"] > found["weights_bytes"] + found["kv_bytes"]
    assert found["seconds"] > 3600


def test_the_text_has_each_precision_the_time_and_the_way_out(capsys):
    assert main(["plan", *map(str, LARGE), "--hardware", "H200"]) == 0
    text = capsys.readouterr().out
    for part in ("> bfloat16   141 GB", "float32", "at least", "not fit", "Use --precision int8"):
        assert part in text


def test_more_gpus_share_the_rows_but_never_their_memory(planned):
    four = ("--devices", "cuda:0", "cuda:1", "cuda:2", "cuda:3")
    assert planned(*LARGE, "--hardware", "H100", *four)["fits"] is False
    one_prompt = ("--model", "Qwen2-7B", "--hardware", "A40")
    assert planned(*one_prompt, *four)["seconds"] == planned(*one_prompt)["seconds"]


def test_a_named_gpu_has_its_own_precision_and_limits(planned):
    slow, fast = (planned("--model", "gpt2-large", "--hardware", name) for name in ("T4", "H100"))
    assert (slow["precision"], fast["precision"]) == ("float16", "bfloat16")
    assert slow["decode_seconds"] / fast["decode_seconds"] == pytest.approx(3350 / 320)
    own = planned("--model", "gpt2-large", "--hardware", "1GB,320GB/s,65TFLOP/s")
    assert (slow["fits"], own["fits"]) == (True, False)


def test_an_input_gives_the_tokens_that_its_run_computes_without_weights(
    planned, tiny_model, tmp_path
):
    texts = [f"The {thing} is {how}." for thing in ("kettle", "lid") for how in ("great", "late")]
    path = write_rows(tmp_path / "rows.jsonl", texts)
    ignore = shutil.ignore_patterns("*.safetensors")
    bare = shutil.copytree(tiny_model, tmp_path / "bare", ignore=ignore)
    found = planned(path, "--model", bare)
    report = rowmill.run(path, tmp_path / "out.jsonl", model=tiny_model, threads=1)
    assert found["prompt_tokens"] == report.prompt_tokens
    assert found["computed_prompt_tokens"] == report.computed_prompt_tokens
    assert (found["fits"], found["decode_seconds"]) == (True, 0)


def test_rows_are_divided_among_workers(planned, tiny_model):
    job = ("--sample", 40, "--model", tiny_model, "--hardware", "T4")
    both = planned(*job, "--devices", "cuda:0", "cuda:1")
    assert both["seconds"] == pytest.approx(planned(*job)["seconds"] / 2)


def test_a_large_input_is_sampled_but_its_longest_row_counts(
    planned, tiny_model, tmp_path, monkeypatch
):
    texts = [f"{index} is great" for index in range(1024)]
    texts[130] = "moss " * 200
    job = (write_rows(tmp_path / "rows.jsonl", texts), "--model", tiny_model)
    exact = planned(*job)
    monkeypatch.setattr(forecast, "WINDOW_ITEMS", 256)
    sampled = planned(*job)
    assert sampled["notes"] == ["The counts are scaled up from 256 of the 1,024 rows."]
    assert (sampled["prompts"], sampled["context"]) == (1024, exact["context"])
    assert sampled["prompt_tokens"] == pytest.approx(exact["prompt_tokens"], rel=0.05)


def test_rows_that_overflow_the_context_are_counted(planned, tiny_model, tmp_path):
    job = (write_rows(tmp_path / "rows.jsonl", ["a", "moss " * 3000]), "--model", tiny_model)
    assert "1 of the rows would be error rows" in planned(*job)["notes"][0]
    assert planned(*job, "--max-input-tokens", 500)["notes"] == []


def test_without_a_tokenizer_tokens_are_estimated_and_it_says_so(planned, tmp_path, monkeypatch):
    def gated(*_, **__):
        raise RefusedError("It is gated.")

    monkeypatch.setattr(forecast, "locate", gated)
    path = write_rows(tmp_path / "rows.jsonl", ["a" * 400, "b" * 400])
    found = planned(path, "--model", "Llama-3.1-8B", "--prompt", "x" * 800 + "{review}")
    assert (found["prompt_tokens"], found["computed_prompt_tokens"]) == (600, 400)
    assert "estimated at 4 characters" in found["notes"][0]


def test_a_document_is_counted_once_for_all_its_questions(planned, tiny_model, tmp_path, capsys):
    (path := tmp_path / "notes.txt").write_text("The kettle is great and it works well. " * 40)
    words = [str(path), "-q", "Is it late?", "-q", "What works?", "--max-new-tokens", "2"]
    words += ["--model", str(tiny_model), "--threads", "1"]
    found = planned(*words)
    words += ["--embedding-model", "none", "--report", str(tmp_path / "report.json")]
    with finding_everything():
        assert main(["ask", *words]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    for name in ("prompt_tokens", "computed_prompt_tokens"):
        assert found[name] == report[name]
    assert found["computed_prompt_tokens"] < 0.6 * found["prompt_tokens"]


def test_a_document_beyond_the_context_is_planned_by_passages(planned, tiny_model, tmp_path):
    (path := tmp_path / "notes.md").write_text("The kettle is great and it works well.\n" * 900)
    found = planned(path, "--model", tiny_model, "--max-input-tokens", 400)
    assert 200 < found["prompt_tokens"] < 1000  # with the solved cases before a sentence is judged
    assert "passages" in found["notes"][-1]


def test_each_line_of_an_openai_batch_file_brings_its_own_settings(planned, tiny_model, tmp_path):
    lines = [
        {"custom_id": str(n), "url": "/v1/completions", "method": "POST"}
        | {"body": {"prompt": "Rain", "n": n, "max_tokens": 10 * n}}
        for n in (1, 3)
    ]
    (path := tmp_path / "batch.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert planned(path, "--model", tiny_model)["output_tokens"] == 100


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--context", "0"], "--context must be"),
        (["--context", "5000"], "can attend to 1,024"),
        (["--hardware", "T4", "--precision", "bfloat16"], "has no bfloat16"),
        (["--hardware", "T4", "--backend", "cpu"], "cannot run on a GPU"),
        (["--hardware", "B9"], "There is no hardware"),
        (["--prompt", "{a}"], "needs an input"),
        (["missing.csv"], "missing.csv"),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(words, message, capsys):
    assert main(["plan", "--model", "gpt2-large", *words]) == 2
    assert message in capsys.readouterr().err


def test_w8a16_is_planned_on_a_cpu_and_refused_on_a_gpu(planned, capsys):
    found = planned(*LARGE, "--precision", "w8a16")
    assert found["precisions"]["w8a16"]["weights_bytes"] == pytest.approx(71e9, rel=0.02)
    assert main(["plan", "--precision", "w8a16", "--hardware", "A100"]) == 2
    assert "Only the cpu backend has w8a16" in capsys.readouterr().err
