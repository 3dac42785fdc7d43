import inspect
import json

import numpy as np
import pytest
from support.jobs import read_rows

import rowmill
from rowmill.cluster import (
    LLMClusterInfo,
    LLMEngine,
    LLMEngineStatus,
    LLMException,
    LLMModel,
    LLMReq,
    LLMRole,
    Status,
)

MODEL = {
    "devices": ["cpu"],
    "threads": 1,
    "cache_memory": "8MB",
    "precision": "int8",
    "backend": "cpu",
    "batch_size": 4,
}
GENERATION = {
    "max_new_tokens": 256,
    "min_new_tokens": 0,
    "temperature": 0,
    "top_p": 1,
    "top_k": 0,
    "repetition_penalty": 1,
    "stop": None,
    "seed": 0,
    "n": 1,
    "pick": "first",
}
SCHEMA = {"type": "boolean"}


@pytest.fixture(scope="module")
def llm(frozen_model):
    with rowmill.LLM(model=frozen_model, adapter=None, **MODEL) as llm:
        yield llm


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (rowmill.run, "input=None output=None"),
        (rowmill.LLM.generate, "self prompts"),
        (rowmill.LLM.classify, "self prompts labels"),
        (rowmill.LLM.close, "self"),
        (LLMEngine, "role cluster_id batch_mode='auto'"),
        (LLMEngine.add_model, "self model_paths options postprocess_model_path=None"),
        (LLMEngine.init, "self options=None"),
        (LLMEngine.finalize, "self"),
        (LLMEngine.link_clusters, "self clusters timeout=-1"),
        (LLMEngine.unlink_clusters, "self clusters timeout=-1"),
        (LLMEngine.complete_request, "self llm_req"),
        (LLMEngine.fetch_status, "self"),
        (LLMModel.predict, "self llm_req inputs"),
        (LLMModel.predict_batch, "self llm_reqs inputs"),
        (LLMReq, "prompt_cluster_id req_id prompt_length"),
        (LLMClusterInfo, "remote_role remote_cluster_id"),
    ],
)
def test_positional_parameters_keep_their_names_order_and_defaults(function, parameters):
    signature, wanted = inspect.signature(function), parameters.split()
    found = list(signature.parameters.values())[: len(wanted)]
    assert [p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in found] == wanted
    signature.bind(*wanted)
    signature.bind(**{p.name: None for p in found})


def test_generate_has_the_same_defaults(llm):
    others = {"system": None, "raw": False, "max_input_tokens": None, "logprobs": None}
    spelled = GENERATION | others | {"ignore_eos": False, "schema": None}
    for given in ({}, {"temperature": 1, "ignore_eos": True}):
        [usual] = llm.generate(["Name a river."], **given)
        assert llm.generate(["Name a river."], **(spelled | given)) == [usual]
    assert (len(usual.token_ids), usual.finish_reason, usual.logprobs) == (256, "length", None)


def test_generate_takes_each_kind_of_prompt_and_gives_each_field(llm):
    prompts = ["Hi", [{"role": "user", "content": "Hi"}], [70, 71], [10**6]]
    settings = {"temperature": 1, "n": 2, "logprobs": 2, "pick": lambda s: -len(s.text)}
    *good, bad = llm.generate(prompts, schema=SCHEMA, **settings)
    for result in good:
        assert result.parsed is json.loads(result.text)
        assert (result.finish_reason, result.truncated, result.error) == ("stop", False, None)
        picked = min(result.samples, key=lambda sample: len(sample.text))
        for name in ("text", "token_ids", "logprobs", "finish_reason"):
            assert getattr(picked, name) == getattr(result, name)
        first = result.logprobs[0]
        assert first.token == result.token_ids[0] and first.logprob < 0 and picked.logprob < 0
        assert [(type(a.token), type(a.logprob)) for a in first.alternatives] == [(int, float)] * 2
    assert bad.finish_reason == "error" and bad.error


def test_classify_gives_each_field(llm):
    prompts, labels = ["word " * 99], ["yes", "no"]
    [scored] = llm.classify(prompts, labels, system="Be brief.", raw=False, max_input_tokens=90)
    assert list(scored.label_probs) == labels
    assert sum(scored.label_probs.values()) == pytest.approx(1)
    assert scored.text == scored.predicted_label == max(labels, key=scored.label_probs.get)
    assert (scored.truncated, scored.error) == (True, None)
    [written] = llm.classify(prompts, labels=labels, label_mode="generate")
    assert (written.label_probs, written.predicted_label) == (None, None) and written.text
    assert "int8" in llm.backend


def test_an_unknown_keyword_raises_a_rowmill_error(llm, frozen_model):
    for call in (
        lambda: rowmill.LLM(frozen_model, colour=1),
        lambda: rowmill.run(mock=True, colour=1),
        lambda: llm.generate(["Hi"], colour=1),
        lambda: llm.classify(["Hi"], ["a", "b"], colour=1),
    ):
        with pytest.raises(rowmill.RowmillError, match="colour"):
            call()


def test_run_takes_every_flag_as_a_keyword_and_answers_as_the_llm_does(folder, llm, frozen_model):
    unused = """sample sheet output_prefix prompt_file system text_field labels label_mode
        label_field schema max_input_tokens adapter ray workers"""
    report = rowmill.run(
        "semicolons.csv",
        folder / "out.jsonl",
        **(MODEL | GENERATION | {"temperature": 1} | dict.fromkeys(unused.split())),
        format="csv",
        encoding="cp1252",
        delimiter=";",
        header_row=1,
        limit=2,
        strict=True,
        raw=False,
        mock=False,
        restart=True,
        timeout=600,
        model=frozen_model,
        prompt="{review}",
        report="report.json",
    )
    assert (report.rows, report["rows"], report.failed_rows) == (2, 2, 0)
    assert json.loads((folder / "report.json").read_text("utf-8")) == dict(report)
    rows = read_rows(folder / "out.jsonl")
    results = llm.generate([row["review"] for row in rows], temperature=1)
    assert [row["llm_output"] for row in rows] == [result.text for result in results]


def test_a_predictor_adds_a_jobs_fields_to_a_batch():
    arrow = pytest.importorskip("pyarrow")
    pytest.importorskip("ray")
    from rowmill.ray import Predictor

    predictor = Predictor(index_field="id", mock=True, prompt="{review}", labels=["yes", "no"])
    table = predictor(arrow.table({"id": [0], "review": ["Great"]}))
    added = ["llm_output", "predicted_label", "label_probs", "finish_reason", "error"]
    assert table.column_names == ["id", "review", *added]
    assert [field.name for field in table["label_probs"].type] == ["yes", "no"]


def test_a_cluster_takes_every_option_and_generates_as_one_engine_does(release_files):
    path, adapter = str(release_files / "model"), str(release_files / "adapter")
    sampling = {"temperature": 0.9, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.1}
    sampling |= {"min_new_tokens": 4, "seed": 3}
    given = MODEL | sampling | {"devices": "cpu", "adapter": adapter}
    options = {name: str(value) for name, value in given.items()}
    link = {"link_secret": "s" * 32, "link_timeout": "15", "expire_seconds": "300"}
    dashed = {name.replace("_", "-"): value for name, value in (options | link).items()}
    with LLMEngine(LLMRole.Prompt, 0) as prompt, LLMEngine(LLMRole.Decoder, 1, "manual") as decoder:
        assert (decoder.role, decoder.cluster_id) == (LLMRole.Decoder, 1)
        assert (prompt.batch_mode, decoder.batch_mode) == ("auto", "manual")
        with pytest.raises(LLMException) as early:
            prompt.fetch_status()
        assert isinstance(early.value, RuntimeError)
        assert isinstance(early.value, rowmill.RowmillError)
        prefill, decode = prompt.add_model([path], options), decoder.add_model([path], dashed)
        prompt.init({"listen": "127.0.0.1:0", **link})
        decoder.init()
        cluster = LLMClusterInfo(LLMRole.Prompt, 0)
        cluster.append_remote_ip_info(prompt.address)
        cluster.append_local_ip_info(("127.0.0.1", 0))
        status, (each,) = decoder.link_clusters([cluster], timeout=60)
        assert isinstance(each, Status) and status.IsOk(), status.ToString()

        request = LLMReq(0, 0, 3)
        tokens = prefill.predict(request, [np.array([[70, 71, 72]])])
        for _ in range(3):
            tokens += decode.predict_batch([request], [tokens[-1]])
        decoder.complete_request(request)
        figures = decoder.fetch_status()
        assert decoder.unlink_clusters([cluster])[0].IsOk()
    assert isinstance(figures, LLMEngineStatus) and LLMReq.next_req_id() != LLMReq.next_req_id()
    assert (figures.block_size, figures.computed_prompt_tokens) == (16, 0)
    assert figures.num_free_blocks == figures.num_total_blocks
    assert figures.moved_bytes > 0 and figures.empty_max_prompt_kv > 0
    with rowmill.LLM(path, adapter=adapter, **MODEL) as llm:
        [alone] = llm.generate([[70, 71, 72]], max_new_tokens=4, **sampling)
    assert np.concatenate(tokens).tolist() == list(alone.token_ids)
