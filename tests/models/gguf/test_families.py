"""Each family as llama.cpp's converter writes it. The fixture holds what the real one wrote."""

import json
import shutil
from dataclasses import replace
from functools import cache

import gguf
import numpy as np
import pytest
from support.checkpoints import write_adapter, write_tokenizer
from support.embedders import write_modules
from support.fuzzing import ODD_VALUES, fuzz
from support.gguf_families import CONVERTIBLE
from support.gguf_files import RECORD, byte_level_keys, convert, fingerprint, write_gguf
from support.oracle import answer, open_engine, prompt
from support.scripted import results_of

import rowmill
from rowmill.backends.stored import stored_rows
from rowmill.backends.weights import Linear, Table
from rowmill.engine.pooling import unpack_states
from rowmill.engine.request import Pooling, Request
from rowmill.errors import RefusedError
from rowmill.models.architectures import ARCHITECTURES, build_network
from rowmill.models.checkpoint import Checkpoint
from rowmill.models.config import read_config
from rowmill.models.gguf import model as model_module
from rowmill.models.gguf.header import read_header
from rowmill.models.gguf.index import Origin
from rowmill.models.gguf.translation import translate
from rowmill.models.hub import locate
from rowmill.models.synthetic import write_random_checkpoint

RECORDED = json.loads(RECORD.read_text())


@pytest.fixture(scope="module")
def converted(tmp_path_factory, tiny_model):
    """Gives a family's original, and the keys and tensors that the converter makes of it."""

    @cache
    def make(name):
        folder, record = tmp_path_factory.mktemp("original"), RECORDED[name]
        write_random_checkpoint(folder, CONVERTIBLE[name])
        write_tokenizer(folder)
        tensors = convert(folder, record["keys"]["general.architecture"], record["shapes"])
        assert fingerprint(tensors) == pytest.approx(record["fingerprint"], abs=1e-3)
        tensors |= {name: np.float32(values) for name, values in record["ropes"].items()}
        return folder, record["keys"] | byte_level_keys(tiny_model), tensors

    return make


def outputs(model, **settings):
    """Of a prompt that is longer than the windows, and than LongRoPE's short context."""
    ids = prompt(45)
    with open_engine(model, **settings) as engine:
        if engine.shape.causal:
            (choice,) = answer(engine, [ids], new_tokens=1)[0].samples[0].logprobs
            return [one.logprob for one in choice.alternatives] + [choice.token]
        (result,) = results_of(engine, [Request(0, ids, pooling=Pooling((2,)))])
        return unpack_states(result.states, Pooling((2,))).ravel().tolist()


def test_every_architecture_has_been_through_the_converter():
    assert set(RECORDED) == set(CONVERTIBLE)
    assert {config["model_type"] for config in CONVERTIBLE.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_a_file_answers_as_its_original(converted, tmp_path, name):
    folder, keys, tensors = converted(name)
    path = write_gguf(tmp_path / "model.gguf", keys, tensors)
    assert outputs(path) == pytest.approx(outputs(folder), abs=2e-4)


def renamed(entries, *pairs):
    for old, new in pairs:
        entries = {name.replace(old, new): value for name, value in entries.items()}
    return entries


def test_ollamas_own_gpt_oss_answers_alike(converted, tmp_path):
    folder, keys, tensors = converted("gpt_oss")
    keys = renamed(keys, ("gpt-oss.", "gptoss."), ("yarn_beta", "beta"))
    keys |= {"general.architecture": "gptoss", "gptoss.rope.scaling.type": None}
    names = ("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_", "ffn_")
    path = write_gguf(tmp_path / "model.gguf", keys, renamed(tensors, *names))
    assert outputs(path) == pytest.approx(outputs(folder), abs=2e-4)


def test_ollamas_own_gemma_3_gets_the_scaling_that_it_leaves_out(converted, tmp_path):
    folder, keys, tensors = converted("gemma3_text")
    keys = renamed(keys, ("rope.freq_base_swa", "rope.local.freq_base"))
    keys |= {"gemma3.rope.scaling.type": None, "gemma3.rope.scaling.factor": None}
    seeing = dict.fromkeys(("v.patch_embedding.bias", "mm.norm.weight"), np.ones(4, np.float32))
    path = write_gguf(tmp_path / "model.gguf", keys, tensors | seeing)
    assert outputs(path) == pytest.approx(outputs(folder), abs=2e-4)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q5_1", "MXFP4"])
def test_rows_and_blocks_are_the_files_own_in_the_originals_order(changed, tiny_model, kind):
    network, own = build_network(read_config(tiny_model)), gguf.GGMLQuantizationType[kind]
    path = changed(types=lambda _, values: kind if values.ndim == 2 else "F32")
    original, source = Checkpoint(tiny_model, network), Checkpoint(locate(path), network)
    for weight in (w for w in network.weights if isinstance(w, Linear | Table)):
        count = weight.rows if isinstance(weight, Table) else weight.outputs
        blocks = gguf.quantize(original.rows(weight, 0, count), own)
        assert np.array_equal(source.rows(weight, 5, count), gguf.dequantize(blocks, own)[5:])
        runs = stored_rows(source, weight)
        assert {(run.type, run.scale) for run in runs} == {(kind, 1)}
        assert b"".join(run.read(0, run.rows).tobytes() for run in runs) == blocks.tobytes()


def test_an_adapter_for_the_original_fits_the_file(tiny_gguf, tiny_model, tmp_path):
    adapter = str(write_adapter(tmp_path, tiny_model))
    adapted = outputs(tiny_gguf, adapter=adapter)
    assert adapted == pytest.approx(outputs(tiny_model, adapter=adapter), abs=2e-4)
    assert adapted != pytest.approx(outputs(tiny_gguf), abs=0.1)


def test_an_encoder_embeds_with_the_files_pooling(converted, tmp_path):
    folder, keys, tensors = converted("bert")
    original = shutil.copytree(folder, tmp_path / "original")
    write_modules(original, {"pooling_mode_cls_token": True})
    path = write_gguf(tmp_path / "model.gguf", keys | {"bert.pooling_type": 2}, tensors)
    vectors = []
    for model in (original, path):
        with rowmill.LLM(model, backend="reference", devices=["cpu"], threads=1) as llm:
            vectors.append(llm.embed(["The lid was late."]))
    assert np.allclose(*vectors, atol=1e-5)


def test_any_odd_key_or_shape_is_read_or_refused(converted, tmp_path, monkeypatch):
    @cache
    def written(name):
        path = write_gguf(tmp_path / f"{name}.gguf", *converted(name)[1:])
        with path.open("rb") as file:
            return path, read_header(file, name)

    def attempt(draw):
        name = draw.choice(sorted(set(CONVERTIBLE) - {"gemma2 at the depth of 27B"}))
        path, whole = written(name)
        keys, tensors = dict(whole.metadata), dict(whole.tensors)
        if draw.random() < 0.8:
            keys[draw.choice(list(keys))] = draw.choice(ODD_VALUES)
        else:
            shape = tuple(draw.choices([1, 2, 64, 384], k=draw.randint(1, 4)))
            tensors[one] = replace(tensors[one := draw.choice(list(tensors))], shape=shape)
        header = replace(whole, metadata=keys, tensors=tensors)
        monkeypatch.setattr(model_module, "read_header", lambda *_: header)
        try:
            translate(Origin(name, (path,)), None)
        except RefusedError as error:
            assert name in str(error)
            return "refused"
        return "read"

    assert fuzz(attempt, 40) == {"read", "refused"}
