"""LLMEngine's arguments, and its order of use."""

import json
import shutil
import socket

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.split import HOST, OPTIONS, new_request, next_token, running

from rowmill import RowmillError
from rowmill.cluster import LLMClusterInfo, LLMEngine, LLMReq, LLMRole
from rowmill.cluster.options import sampling_from

REQ = LLMReq(1, 1, 2)
IDS = np.array([5, 6])


@pytest.fixture(scope="module")
def prompt_side(tiny_model):
    with running(LLMRole.Prompt, tiny_model) as both:
        yield both


def test_the_properties_are_read_only():
    engine = LLMEngine(LLMRole.Decoder, 7)
    assert (engine.role, engine.cluster_id, engine.batch_mode) == (LLMRole.Decoder, 7, "auto")
    for name in ("role", "cluster_id", "batch_mode"):
        with pytest.raises(AttributeError):
            setattr(engine, name, getattr(engine, name))


def test_request_ids_do_not_repeat():
    assert len({LLMReq.next_req_id() for _ in range(100)}) == 100


@pytest.mark.parametrize(
    "call",
    [
        lambda e, m: LLMEngine("Prompt", 1),
        lambda e, m: LLMEngine(LLMRole.Prompt, "1"),
        lambda e, m: LLMEngine(LLMRole.Prompt, True),
        lambda e, m: LLMEngine(LLMRole.Prompt, 1, None),
        lambda e, m: LLMReq(1, 1.0, 1),
        lambda e, m: LLMClusterInfo(0, 1),
        lambda e, m: LLMClusterInfo(LLMRole.Prompt, None),
        lambda e, m: LLMClusterInfo(LLMRole.Prompt, 1).append_remote_ip_info(f"{HOST}:1"),
        lambda e, m: LLMClusterInfo(LLMRole.Prompt, 1).append_local_ip_info((HOST, "1")),
        lambda e, m: e.add_model("folder", {}),
        lambda e, m: e.add_model([1], {}),
        lambda e, m: e.add_model(["folder"], None),
        lambda e, m: e.add_model(["folder"], {"threads": 1}),
        lambda e, m: e.add_model(["folder"], {1: "1"}),
        lambda e, m: e.add_model(["folder"], {}, 1),
        lambda e, m: e.init("listen"),
        lambda e, m: e.complete_request(1),
        lambda e, m: e.link_clusters(LLMClusterInfo(LLMRole.Decoder, 1)),
        lambda e, m: e.link_clusters([1]),
        lambda e, m: e.unlink_clusters([], "1"),
        lambda e, m: m.predict(1, [IDS]),
        lambda e, m: m.predict(REQ, IDS),
        lambda e, m: m.predict(REQ, [[5, 6]]),
        lambda e, m: m.predict(REQ, [IDS.astype(float)]),
        lambda e, m: m.predict_batch(REQ, [IDS]),
    ],
)
def test_an_argument_of_the_wrong_type_is_a_type_error(prompt_side, call):
    with pytest.raises(TypeError, match=r"must be|is a tuple"):
        call(*prompt_side)


@pytest.mark.parametrize(
    "call",
    [
        lambda: LLMEngine(LLMRole.Prompt, -1),
        lambda: LLMEngine(LLMRole.Prompt, 1, "eager"),
        lambda: LLMEngine(LLMRole.Prompt, 1).link_clusters([], 0),
        lambda: LLMClusterInfo(LLMRole.Prompt, 1).append_remote_ip_info((HOST, 70_000)),
    ],
)
def test_a_value_out_of_range_is_a_value_error(call):
    with pytest.raises(ValueError, match="must be"):
        call()


def test_calls_before_init_and_after_finalize_are_runtime_errors(tiny_model):
    engine = LLMEngine(LLMRole.Prompt, 1)
    with pytest.raises(RuntimeError, match="add_model first"):
        engine.init()
    model = engine.add_model((str(tiny_model),), OPTIONS)
    calls = [
        engine.fetch_status,
        lambda: engine.complete_request(REQ),
        lambda: engine.link_clusters([]),
        lambda: engine.unlink_clusters([]),
        lambda: model.predict(REQ, [IDS]),
    ]
    for change in (lambda: None, lambda: (engine.init(), engine.finalize(), engine.finalize())):
        change()
        for call in calls:
            with pytest.raises(RuntimeError, match="Call init first"):
                call()


@pytest.mark.parametrize(
    ("paths", "options", "words"),
    [
        ([], {}, "is empty"),
        (["./no/such/folder"], {}, "no folder"),
        (["./a.safetensors", "./b.safetensors"], {}, "not a file"),
        (None, {"treads": "1"}, "no option 'treads'"),
        (None, {"--threads": "many"}, "a whole number"),
        (None, {"precision": "int3"}, "no precision"),
        (None, {"top-p": "2"}, "top_p must be"),
        (None, {"devices": "cpu cpu"}, "one device"),
    ],
)
def test_a_model_that_cannot_be_added_is_a_runtime_error(tiny_model, paths, options, words):
    with pytest.raises(RuntimeError, match=words) as caught:
        LLMEngine(LLMRole.Prompt, 1).add_model(
            [str(tiny_model)] if paths is None else paths, options
        )
    assert isinstance(caught.value, RowmillError)


def test_init_can_be_tried_again_and_finalize_frees_its_port(tiny_model):
    with LLMEngine(LLMRole.Prompt, 1) as engine, socket.create_server((HOST, 0)) as taken:
        engine.add_model([str(tiny_model)], OPTIONS)
        with pytest.raises(RuntimeError, match="Cannot listen"):
            engine.init({"listen": f"{HOST}:{taken.getsockname()[1]}"})
        with pytest.raises(RuntimeError, match="HOST:PORT"):
            engine.init({"listen": "8001"})
        engine.init({"listen": f"{HOST}:0"})
        address = engine.address
    socket.create_server(address).close()


def test_a_checkpoint_can_be_given_as_all_of_its_shards(tiny_model, tmp_path, prompt_side):
    folder = shutil.copytree(tiny_model, tmp_path / "m", ignore=lambda *_: ["model.safetensors"])
    tensors = load_file(tiny_model / "model.safetensors")
    homes = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    for shard in set(homes.values()):
        save_file({n: t for n, t in tensors.items() if homes[n] == shard}, folder / shard)
    shards = [str(path) for path in folder.glob("part-*")]
    with LLMEngine(LLMRole.Prompt, 1) as engine:
        with pytest.raises(RuntimeError, match="Give exactly those"):
            engine.add_model(shards[:1], OPTIONS)
        model = engine.add_model(shards, OPTIONS)
        engine.init()
        req = new_request(1, IDS)
        assert next_token(model, req, IDS) == next_token(prompt_side[1], req, IDS)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m: m.predict(LLMReq(1, 1, 3), [IDS]), "prompt_length 3"),
        (lambda m: m.predict(LLMReq(2, 1, 2), [IDS]), "is cluster 1"),
        (lambda m: m.predict(LLMReq(1, 1, 0), [IDS[:0]]), "empty"),
        (lambda m: m.predict(LLMReq(1, 1, 5000), [np.ones(5000, int)]), "context"),
        (lambda m: m.predict(REQ, [np.ones((2, 2), int)]), "shape"),
        (lambda m: m.predict(REQ, [IDS, IDS]), "one array a request"),
        (lambda m: m.predict_batch([REQ], [IDS]), '"manual"'),
    ],
)
def test_a_bad_input_is_refused_and_takes_no_page(prompt_side, call, words):
    engine, model = prompt_side
    before = engine.fetch_status()
    with pytest.raises(RuntimeError, match=words):
        call(model)
    assert engine.fetch_status() == before


def test_the_status_counts_blocks(tiny_model):
    with running(LLMRole.Prompt, tiny_model) as (engine, model):
        empty = engine.fetch_status()
        assert empty.num_free_blocks == empty.num_total_blocks
        assert empty.empty_max_prompt_kv == empty.num_total_blocks * empty.block_size // 2048
        next_token(model, LLMReq(1, 1, 2047), np.ones(2047, np.int64))
        status = engine.fetch_status()
    assert status.num_free_blocks == empty.num_free_blocks - 2048 // status.block_size
    assert status.empty_max_prompt_kv == empty.empty_max_prompt_kv - 1
    assert status.computed_prompt_tokens == 2047


def test_a_generation_config_reads_as_in_transformers(tmp_path, caplog):
    def read(config, **given):
        (path := tmp_path / "generation_config.json").write_text(json.dumps(config))
        return sampling_from(str(path), given)

    sampled = read({"do_sample": True, "top_p": 0.8, "num_beams": 1, "max_length": 20})
    assert (sampled.temperature, sampled.top_k, sampled.top_p) == (1.0, 50, 0.8)
    assert read({"do_sample": True, "temperature": 0.7}, temperature=0.2).temperature == 0.2
    assert read({"temperature": 0.7}).temperature == 0
    assert "temperature is not used" in caplog.text
    with pytest.raises(RowmillError, match="num_beams"):
        read({"num_beams": 4})
