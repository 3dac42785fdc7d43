"""Embeddings against Transformers' hidden states, pooled here by hand."""

import json
from functools import cache

import numpy as np
import pytest
from support.checkpoints import write_model, write_tokenizer
from support.embedders import (
    CLS,
    HIDDEN,
    SEP,
    write_dense,
    write_embedder,
    write_encoder,
    write_json,
    write_modules,
)
from support.families import FAMILIES
from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers, processors

import rowmill
from rowmill.errors import RefusedError, RowmillError
from rowmill.models.sentence_config import read_sentence_config
from rowmill.models.synthetic import write_random_checkpoint
from rowmill.text.framing import Framer
from rowmill.text.tokenizer import Tokenizer

TEXTS = ["The Kettle works.", "no", "It leaks, 2 days in"]
GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 384}


def states_of(folder):
    """From a text to its tokens' last hidden states."""
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = Backend.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(24)

    @cache
    def states(text):
        with torch.no_grad():
            return model(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state[0].numpy()

    return states


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    return states_of(write_encoder(tmp_path_factory.mktemp("bert")))


@pytest.fixture
def folder(tmp_path):
    return write_encoder(tmp_path)


def embed(folder, texts=TEXTS, backend="reference", **settings):
    with rowmill.LLM(folder, devices=["cpu"], backend=backend, precision="float32") as llm:
        return llm.embed(texts, **settings)


def assert_close(found, expected):
    np.testing.assert_allclose(np.array(found), np.array(expected), atol=2e-4)


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda x: x.mean(0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ({"pooling_mode": ["mean_sqrt_len_tokens"]}, lambda x: x.sum(0) / len(x) ** 0.5),
    ],
)
def test_an_encoder_is_pooled_as_its_files_say(folder, states, backend_name, pooling, pool):
    write_modules(folder, pooling, after=())
    assert_close(embed(folder, backend=backend_name), [pool(states(text)) for text in TEXTS])


def test_dense_and_normalize_modules_apply_in_their_order(folder, states):
    write_modules(folder, after=("Dense", "Normalize", "Dense"), truncate_dim=5)
    first, first_bias = write_dense(folder / "2_Dense", HIDDEN, 12)
    second, second_bias = write_dense(folder / "4_Dense", 12, 7, "linear.Identity")
    inner = [unit(np.tanh(first @ states(text).mean(0) + first_bias)) for text in TEXTS]
    assert_close(embed(folder), [(second @ x + second_bias)[:5] for x in inner])


@pytest.mark.parametrize("family", ["gpt2", "granite", "gemma3_text"])
def test_a_decoder_gives_its_last_token_after_the_final_norm(tmp_path, family):
    write_random_checkpoint(tmp_path, FAMILIES.get(family, GPT2))
    write_tokenizer(tmp_path)
    write_modules(tmp_path, {"pooling_mode_lasttoken": True}, after=())
    states = states_of(tmp_path)
    assert_close(embed(tmp_path), [states(text)[-1] for text in TEXTS])


def test_a_model_without_modules_is_pooled_by_the_mean_with_a_warning(folder, states, caplog):
    assert_close(embed(folder), [states(text).mean(0) for text in TEXTS])
    assert "has no modules.json" in caplog.text


def test_a_long_text_is_cut_before_its_end_mark_and_says_so(folder, states):
    texts = ["a" * 22, "a" * 23, "word " * 100_000]
    found = embed(write_modules(folder), texts)
    assert [each.truncated for each in found] == [False, True, True]
    assert_close(found, [unit(states(text[:200]).mean(0)) for text in texts])
    [short] = embed(folder, ["abcdef"], max_input_tokens=5)
    assert short.truncated
    assert_close(short, unit(states("abc").mean(0)))
    with pytest.raises(RefusedError, match="adds 2 tokens"):
        embed(folder, max_input_tokens=2)


def test_a_text_is_lower_cased_if_the_model_asks(folder, states):
    write_modules(folder, transformer={"do_lower_case": True})
    assert_close(embed(folder), [unit(states(text.lower()).mean(0)) for text in TEXTS])


def test_a_prompt_is_the_default_or_the_one_named_or_none(folder, states):
    write_modules(folder, prompts={"query": "q: ", "passage": "p: "}, default_prompt_name="passage")
    for name, prompt in ((None, "p: "), ("query", "q: "), ("", "")):
        assert_close(embed(folder, ["no"], prompt_name=name), [unit(states(prompt + "no").mean(0))])
    with pytest.raises(RefusedError, match=r"no prompt named 'title'\. It has: query, passage"):
        embed(folder, prompt_name="title")


def test_a_prompt_is_left_out_of_the_mean_if_the_model_asks(folder, states):
    write_modules(folder, {"include_prompt": False}, after=(), prompts={"query": "q: "})
    assert_close(embed(folder, ["no"], prompt_name="query"), [states("q: no")[3:].mean(0)])


def test_a_blank_text_gets_an_error_and_costs_the_others_nothing(folder):
    *blank, good = embed(write_modules(folder), [" ", None, float("nan"), "no"])
    assert [(each.embedding, "empty" in each.error) for each in blank] == [(None, True)] * 3
    assert len(good) == HIDDEN and list(good) == good.embedding and good.error is None
    with pytest.raises(RowmillError, match="no embedding"):
        list(blank[0])


def test_a_text_that_spells_a_mark_stays_text(folder):
    framer = Framer(Tokenizer(folder))
    spelled, _ = framer.frame("a [SEP] [MASK] [UNK]", 64)
    assert spelled == framer.frame("a [ SEP ] [ MASK ] [ UNK ]", 64)[0]
    assert (spelled[0], spelled[-1], min(spelled[1:-1]) > 4) == (CLS, SEP, True)


def test_a_text_that_is_normalised_to_a_mark_stays_text(tmp_path):
    pieces = ["<s>", "</s>", "<unk>", *"<>/sa"]
    backend = Backend(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    backend.normalizer = normalizers.NFKC()
    backend.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    backend.add_special_tokens(pieces[:3])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert 1 in backend.encode("a＜/s＞", add_special_tokens=False).ids
    for text in ("a</s>", "a＜/s＞"):
        ids, _ = Framer(Tokenizer(tmp_path)).frame(text, 64)
        assert [pieces[token] for token in ids] == ["<s>", *"a</s>", "</s>"]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"pooling": {"pooling_mode_max_tokens": True}}, "pools by max"),
        ({"pooling": {"pooling_mode": ["cls", "mean"]}}, r"pools by cls \+ mean"),
        ({"after": ["LayerNorm"]}, "lists Transformer, Pooling, LayerNorm"),
        ({"transformer": {"transformer_task": "fill-mask"}}, "sets transformer_task"),
        ({"transformer": {"modality_config": {"message": {}}}}, "chat template"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, layout, message):
    with pytest.raises(RefusedError, match=message):
        read_sentence_config(write_modules(folder, **layout))


def test_a_dense_module_is_refused_for_its_activation_or_a_pickle(folder):
    write_modules(folder, after=["Dense"])
    write_dense(folder / "2_Dense", HIDDEN, 8, "activation.GELU")
    with pytest.raises(RefusedError, match="GELU"):
        read_sentence_config(folder)
    write_dense(folder / "2_Dense", HIDDEN, 8)
    (folder / "2_Dense/model.safetensors").unlink()
    with pytest.raises(RefusedError, match="no pickle"):
        read_sentence_config(folder)


def test_the_mean_of_a_decoder_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="pools a decoder only by lasttoken"):
        read_sentence_config(write_modules(write_model(tmp_path)))


def test_a_module_outside_the_folder_is_refused(folder):
    modules = json.loads((write_modules(folder) / "modules.json").read_text())
    write_json(folder / "modules.json", [modules[0], modules[1] | {"path": "../other"}])
    with pytest.raises(RefusedError, match="outside the model's folder"):
        read_sentence_config(folder)


def test_an_encoder_that_is_asked_to_write_or_score_says_what_it_can_do(tmp_path):
    question = {"good": {"type": "yes_no", "instructions": "Is it good?"}}
    with rowmill.LLM(write_embedder(tmp_path), backend="reference") as llm:
        for call in (
            lambda: llm.generate(["a"]),
            lambda: llm.classify(["a"], ["x", "y"]),
            lambda: llm.decide(["a"], question),
        ):
            with pytest.raises(RefusedError, match=r"can make embeddings.*--examples"):
                call()
    with pytest.raises(RefusedError, match="transformers backend runs none"):
        rowmill.LLM(tmp_path, backend="transformers")


def test_with_examples_a_head_on_the_embedding_answers_each_question(tmp_path):
    random = np.random.default_rng(0)

    def row(letters, length):
        state = "".join(random.choice(list(letters), length))
        return {"state": state, "kind": "digits" if "1" in letters else "word", "long": length > 9}

    rows = [row(letters, n) for letters in ("abc", "123") for n in (4, 20) for _ in range(10)]
    examples, tests = [r for i, r in enumerate(rows) if i % 5], rows[::5]
    questions = {
        "kind": {"type": "choice", "instructions": "Which?", "criteria": ["word", "digits"]},
        "long": {"type": "yes_no", "instructions": "Is it long?"},
    }
    with rowmill.LLM(write_embedder(tmp_path), backend="reference") as llm:
        found = llm.decide([r["state"] for r in tests], questions, examples)
        with pytest.raises(RefusedError, match="at least 6"):
            llm.decide(["a"], questions, examples[:3])
    assert [each["kind"]["choice"] for each in found] == [r["kind"] for r in tests]
    assert [each["long"]["noul"] > 0.5 for each in found] == [r["long"] for r in tests]
