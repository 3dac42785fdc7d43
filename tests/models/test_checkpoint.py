import json
import os
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support.checkpoints import write_tokenizer
from support.oracle import CONFIGS, TOLERANCE, transformers_model, worst_distance, write
from transformers import AutoModelForCausalLM

from rowmill.errors import RefusedError
from rowmill.models import digest
from rowmill.models.architectures import build_network
from rowmill.models.checkpoint import Checkpoint
from rowmill.models.config import end_tokens, read_config
from rowmill.models.hub import locate
from rowmill.models.synthetic import RandomWeights

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def open_checkpoint(folder):
    network = build_network(read_config(locate(folder)))
    return Checkpoint(folder, network), network


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, metadata={"format": "pt"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_shards_that_transformers_saved_are_read_in_each_type(name, dtype, tmp_path):
    saved = tmp_path / "saved"
    model = transformers_model(write(tmp_path / "source", CONFIGS[name]))
    model.to(dtype).save_pretrained(saved, max_shard_size="60KB")
    write_tokenizer(saved)
    assert len(list(saved.glob("*.safetensors"))) > 2
    assert worst_distance(saved, transformers_model(saved)) < TOLERANCE


@pytest.mark.parametrize("head", ["absent", "a copy", "in place of the embedding", "different"])
def test_a_tied_head_matches_transformers_however_it_is_stored(head, backend_name, tmp_path):
    def change(tensors):
        table = tensors.pop(EMBEDDING) if head.startswith("in place") else tensors[EMBEDDING]
        if head == "absent":
            return tensors
        return tensors | {HEAD: (table[::-1] if head == "different" else table).copy()}

    rewrite(write(tmp_path, CONFIGS["qwen2"]), change)
    if head == "different":
        with pytest.raises(RefusedError, match=f"{HEAD}.*tie_word_embeddings"):
            worst_distance(tmp_path, None, backend_name)
    else:
        assert worst_distance(tmp_path, transformers_model(tmp_path), backend_name) < TOLERANCE


def test_an_untied_model_without_its_head_is_refused_naming_the_tensor(tmp_path):
    rewrite(write(tmp_path, CONFIGS["llama"]), lambda t: {n: t[n] for n in t if n != HEAD})
    with pytest.raises(RefusedError, match=f"has no tensor {HEAD}"):
        open_checkpoint(tmp_path)


def test_a_checkpoint_of_the_bare_model_with_old_buffers_loads_quietly(tmp_path, caplog):
    def bare(tensors):
        mask = {"h.0.attn.bias": np.ones((1, 1, 8, 8), np.uint8)}
        return {name.removeprefix("transformer."): t for name, t in tensors.items()} | mask

    rewrite(write(tmp_path, CONFIGS["gpt2"]), bare)
    assert worst_distance(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path)) < TOLERANCE
    assert not [record for record in caplog.records if record.name.startswith("rowmill")]


def test_tensors_that_the_config_leaves_out_are_reported(tmp_path, caplog):
    write(tmp_path, CONFIGS["llama"])
    Checkpoint(tmp_path, build_network(CONFIGS["llama"] | {"num_hidden_layers": 1}))
    assert "no use for 16 of the tensors" in caplog.text


def test_any_range_of_a_stacked_matrix_is_read_without_the_rest(tmp_path):
    write(tmp_path, CONFIGS["llama"] | {"intermediate_size": 8192})
    checkpoint, network = open_checkpoint(tmp_path)
    up = network.layers[0].mlp.up
    tracemalloc.start()
    rows = checkpoint.rows(up, 8190, 8200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(rows, RandomWeights(network).rows(up, 8190, 8200))
    assert peak < up.outputs * up.inputs * 4 / 20


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "no whole safetensors header"),
        (lambda data: b"<html>Sign in</html>" * 9, "no whole safetensors header"),
        (lambda data: data[:-100], "cut off"),
        (lambda data: data[:8] + b"[" + data[9:], "header cannot be understood"),
        (lambda data: data.replace(b'"F32"', b'"I32"'), "stored as I32"),
        (lambda data: data[:-4] + np.float32("nan").tobytes(), "NaN or infinity"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_weights_are_refused_with_the_cause(damage, message, tmp_path):
    path = write(tmp_path, CONFIGS["llama"]) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(RefusedError, match=message):
        worst_distance(tmp_path, None)


def test_weights_of_another_shape_are_refused(tmp_path):
    write(tmp_path, CONFIGS["llama"])
    with pytest.raises(RefusedError, match=r"has shape \[384, 64\].*calls for \[400, 64\]"):
        Checkpoint(tmp_path, build_network(CONFIGS["llama"] | {"vocab_size": 400}))


@pytest.mark.parametrize(
    ("shard", "message"),
    [("part-2.safetensors", "lacks 1 of its 1 shards"), ("../a.safetensors", "not a safetensors")],
)
def test_an_index_that_names_a_missing_or_outside_shard_is_refused(shard, message, tmp_path):
    (write(tmp_path, CONFIGS["llama"]) / "model.safetensors").unlink()
    index = json.dumps({"weight_map": {HEAD: shard}})
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(RefusedError, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_was_saved_on_windows_is_read(encoding, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama"], indent=1), encoding)
    assert read_config(tmp_path) == CONFIGS["llama"]


def test_end_tokens_come_from_both_configs(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 2}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 9]}')
    assert end_tokens(tmp_path) == (2, 9)


def test_the_key_follows_the_weights_and_not_the_folder(tmp_path):
    first = write(tmp_path / "first", CONFIGS["llama"])
    key = open_checkpoint(first)[0].key
    assert open_checkpoint(shutil.copytree(first, tmp_path / "copy"))[0].key == key
    assert open_checkpoint(write(first, CONFIGS["llama"], seed=1))[0].key != key


def test_a_large_file_is_hashed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    hashed, real = [], digest._hash
    monkeypatch.setattr(digest, "_CACHE_FROM_BYTES", 1)
    monkeypatch.setattr(digest, "_hash", lambda path: hashed.append(path) or real(path))
    path = tmp_path / "weights"
    path.write_bytes(b"old")
    os.utime(path, (1000, 1000))
    old = digest.file_digest(path)
    assert (digest.file_digest(path), len(hashed)) == (old, 1)
    path.write_bytes(b"new")
    assert digest.file_digest(path) != old
