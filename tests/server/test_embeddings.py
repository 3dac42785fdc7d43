import numpy as np
import openai
import pytest
from support.embedders import CLS, HIDDEN, SEP, write_embedder
from support.serving import running_server

import rowmill
from rowmill.text.tokenizer import Tokenizer

PATH = "/v1/embeddings"
TEXTS = ["The kettle works", "It leaks " * 9]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with running_server(write_embedder(tmp_path_factory.mktemp("embedder"))) as running:
        yield running
    assert "Traceback" not in running.log


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])  # the client asks for base64
def test_the_openai_client_gets_the_embeddings_of_the_library(embedder, form):
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="unused") as client:
        reply = client.embeddings.create(
            model=embedder.model, input=TEXTS, extra_body={"prompt_name": "query"}, **form
        )
    with rowmill.LLM(embedder.model, devices=["cpu"], threads=1) as llm:
        expected = llm.embed(TEXTS, prompt_name="query")
    assert [entry.embedding for entry in reply.data] == [each.embedding for each in expected]
    assert [(entry.index, entry.truncated) for entry in reply.data] == [(0, False), (1, True)]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == 18 + 24


def test_the_models_own_tokens_are_embedded_as_their_text_is(embedder):
    ids = [[CLS, *Tokenizer(embedder.model).encode(text), SEP] for text in TEXTS]
    status, reply = embedder.post(PATH, {"input": ids, "dimensions": HIDDEN})
    assert (status, reply) == (200, embedder.post(PATH, {"input": TEXTS})[1])


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": []}, "input", "0 inputs"),
        ({"input": ["a"] * 1025}, "input", "1,025 inputs"),
        ({"input": ["a", " "]}, "input", "Input 1 is empty"),
        ({"input": [[9, 10]]}, "input", "check_embedding_ctx_length"),
        ({"input": [CLS, 9999, SEP]}, None, "holds token 9999"),
        ({"input": "a", "dimensions": 8}, "dimensions", "have 64 dimensions"),
        ({"input": "a", "prompt_name": "title"}, "prompt_name", "It has: query"),
    ],
)
def test_a_bad_request_is_refused_by_its_parameter(embedder, body, param, words):
    status, reply = embedder.post(PATH, body)
    assert (status, reply["error"]["param"]) == (400, param) and words in reply["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/classify", {"input": "a", "labels": ["x", "y"]}),
        (
            "/v1/systemone",
            {"state": "a", "questions": {"q": {"type": "noul", "instructions": "?"}}},
        ),
    ],
)
def test_the_other_routes_say_what_an_embedding_model_can_do(embedder, path, body):
    status, reply = embedder.post(path, body)
    assert status == 400 and "/v1/embeddings" in reply["error"]["message"]


def test_a_language_model_embeds_with_the_adapter_that_is_named(server):
    base, adapted = (
        server.post(PATH, {"input": "The kettle", "model": name})[1]["data"][0]["embedding"]
        for name in (None, "a")
    )
    assert len(base) == 64 and not np.allclose(base, adapted, atol=0.01)
