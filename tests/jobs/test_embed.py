"""`rowmill embed`, and embedding models in other jobs."""

import base64

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.embedders import HIDDEN, write_embedder, write_modules
from support.jobs import read_rows, write_rows

import rowmill
from rowmill.cli.main import main
from rowmill.errors import RefusedError
from rowmill.jobs.sink import Sink

TEXTS = ["The kettle works", " ", "It leaks " * 9, "no way"]
GOOD = [0, 2, 3]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def expected(model):
    with rowmill.LLM(model, devices=["cpu"], threads=1) as llm:
        return np.array(llm.embed([TEXTS[index] for index in GOOD]), np.float32)


@pytest.fixture
def source(tmp_path):
    return write_rows(tmp_path / "in.jsonl", [{"id": i, "body": t} for i, t in enumerate(TEXTS)])


def embed(source, output, model, *flags):
    usual = [] if "--devices" in flags else ["--devices", "cpu"]
    words = ["embed", source, "-o", output, "--model", model, "--threads", 1, *usual, *flags]
    return main(list(map(str, words)))


def interrupt(*_):
    raise KeyboardInterrupt


def test_two_workers_give_each_row_the_bits_of_the_library(source, model, expected, capsys):
    output = source.with_name("out.jsonl")
    assert embed(source, output, model, "--devices", "cpu", "cpu") == 3
    rows = read_rows(output)
    assert list(rows[0]) == ["id", "body", "embedding", "truncated", "error"]
    assert (np.array([rows[i]["embedding"] for i in GOOD], np.float32) == expected).all()
    assert [row["truncated"] for row in rows] == [False, None, True, False]
    assert rows[1]["embedding"] is None and "empty" in rows[1]["error"]
    assert "Only the start of 1 long text was embedded" in capsys.readouterr().err


def test_a_job_resumes_only_with_the_same_prompt_and_modules(source, expected, tmp_path, capsys):
    model, output = write_embedder(tmp_path / "model"), tmp_path / "out.parquet"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sink, "finish", interrupt)
        assert embed(source, output, model, "--prompt", "{body}") == 130
    write_modules(model, after=(), prompts={"query": "q: "})
    assert embed(source, output, model, "--prompt", "{body}", "--prompt-name", "query") == 2
    said = capsys.readouterr().err
    assert "--prompt-name was not given" in said and "the model's files changed" in said
    write_modules(model, prompts={"query": "q: "})
    embed(source, output, model, "--prompt", "{body}")
    assert "4 of them came from the earlier run" in capsys.readouterr().err
    column = pq.read_table(output)["embedding"]
    assert column.type == pa.list_(pa.float32(), HIDDEN)
    assert (np.float32(column.to_pylist())[GOOD] == expected).all()


@pytest.mark.parametrize("asked", [{"prompt": "{body}"}, {"question": "?", "labels": ["a", "b"]}])
def test_an_encoder_is_refused_a_prompt_before_its_weights_are_needed(source, tmp_path, asked):
    (write_embedder(tmp_path / "model") / "model.safetensors").unlink()
    with pytest.raises(RefusedError, match=r"model is an embedding model.*--examples"):
        rowmill.run(source, tmp_path / "out.jsonl", model=tmp_path / "model", **asked)


def test_examples_let_an_embedding_model_label_rows(model, tmp_path, caplog):
    known = {"letters": ["abc", "bca", "cab", "aabb"], "digits": ["123", "231", "312", "1122"]}
    examples = [{"text": text, "label": label} for label in known for text in known[label]]
    source = write_rows(tmp_path / "in.jsonl", [{"text": "cba" * 9}, {"text": "3211"}])
    asked = {"question": "Which?", "labels": list(known), "examples": examples}
    rowmill.run(source, tmp_path / "out.jsonl", model=model, devices=["cpu"], threads=1, **asked)
    assert [row["predicted_label"] for row in read_rows(tmp_path / "out.jsonl")] == list(known)
    assert "reads only the first 24 tokens" in caplog.text


def test_a_batch_line_is_embedded_and_a_chat_line_fails_alone(model, expected, tmp_path):
    lines = [
        ("/v1/embeddings", {"input": [TEXTS[0], TEXTS[2]]}),
        ("/v1/embeddings", {"input": TEXTS[3], "encoding_format": "base64"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
    ]
    rows = [{"custom_id": u + str(b), "method": "POST", "url": u, "body": b} for u, b in lines]
    source, output = write_rows(tmp_path / "batch.jsonl", rows), tmp_path / "out.jsonl"
    rowmill.run(source, output, model=model, devices=["cpu"], threads=1)
    floats, packed, chat = (row["response"]["body"] for row in read_rows(output))
    assert [entry["embedding"] for entry in floats["data"]] == expected[:2].tolist()
    assert base64.b64decode(packed["data"][0]["embedding"]) == expected[2].tobytes()
    assert "is an embedding model" in chat["error"]["message"]
