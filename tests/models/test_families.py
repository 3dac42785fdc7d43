"""Each family against Transformers, on every backend."""

import json
import logging
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support.checkpoints import write_adapter
from support.families import DECODERS, FAMILIES, PROMPTS, Family, load, make_family
from support.features import Feature, needed_features
from support.oracle import TOLERANCE, answer, open_engine, prompt
from support.scripted import results_of
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rowmill.backends.reference import ReferenceOps
from rowmill.backends.trace import Trace
from rowmill.backends.weights import Linear, Norm, Table
from rowmill.engine import budget
from rowmill.engine.plan import Budget
from rowmill.engine.pooling import unpack_states
from rowmill.engine.request import Pooling, Request, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError, UnsupportedModelError
from rowmill.executors import loader
from rowmill.models.adapter import load_adapter
from rowmill.models.architectures import ARCHITECTURES, build_network
from rowmill.models.checkpoint import Checkpoint
from rowmill.models.config import end_tokens, read_config

INT8_TOLERANCE = 0.3  # of the worst of 100 log-probabilities, where logits have a spread of 2


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    made = {}

    def get(name):
        if name not in made:
            made[name] = make_family(tmp_path_factory.mktemp("family"), name)
        return made[name]

    return get


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """So that prompts come in several chunks, beside other sequences' decoding."""
    monkeypatch.setattr(budget, "CPU", Budget(step_tokens=48, sequences=8))


def worst_distance(family, backend="reference", **settings):
    with open_engine(family.folder, backend, **settings) as engine:
        results = answer(engine, PROMPTS)
    assert results[-1].cached_prompt_tokens == 53
    return np.max([family.distance(r, ids) for r, ids in zip(results, PROMPTS, strict=True)])


@pytest.mark.parametrize("name", DECODERS)
def test_log_probabilities_match_transformers(name, backend_name, family):
    assert worst_distance(family(name), backend_name) < TOLERANCE


@pytest.mark.parametrize(("precision", "roundings"), [("w8a16", 1), ("int8", 2)])
@pytest.mark.parametrize("name", DECODERS)
def test_the_cpu_backend_stays_near_transformers_in_int8(name, family, precision, roundings):
    """The median, since rounding may send a token to another expert."""
    with open_engine(family(name).folder, "cpu", precision) as engine:
        results = answer(engine, PROMPTS, new_tokens=1)
    distances = [family(name).distance(r, ids) for r, ids in zip(results, PROMPTS, strict=True)]
    assert TOLERANCE < np.median(distances) < roundings * INT8_TOLERANCE


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_an_encoder_matches_transformers(name, backend_name, family):
    own, pooling = family(name), Pooling((2,))
    prompts = [prompt(5), *PROMPTS, prompt(510)]
    with open_engine(own.folder, backend_name) as engine:
        results = results_of(
            engine, [Request(i, p, pooling=pooling) for i, p in enumerate(prompts)]
        )
        assert "is an encoder" in results_of(engine, [Request(0, (5,), Sampling(1))])[0].error
    for result, ids in zip(results, prompts, strict=True):
        expected = [own.hidden(ids).mean(axis=0), own.hidden(ids)[-1]]
        assert np.abs(unpack_states(result.states, pooling)[0] - expected).max() < TOLERANCE


@pytest.mark.parametrize("name", ["gemma4_text", "granitemoehybrid"])
def test_pooled_states_match_those_of_transformers(name, backend_name, family):
    own, ids = family(name), PROMPTS[2]
    with torch.no_grad():
        states = own.model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    layers = range(1, len(states) - 1)  # the last has been through the final norm
    requests = [Request(layer, ids, pooling=Pooling((layer,), 40)) for layer in layers]
    with open_engine(own.folder, backend_name) as engine:
        for request, result in zip(requests, results_of(engine, requests), strict=True):
            mean = unpack_states(result.states, request.pooling)[0, 0]
            assert np.abs(mean - states[request.id][0, 40:].mean(0).numpy()).max() < TOLERANCE


def test_the_families_here_cover_every_model_type_and_feature():
    types = {config["model_type"] for config in FAMILIES.values()}
    assert types == ARCHITECTURES.keys() - {"llama", "qwen2", "qwen3", "gpt2"}
    assert {f for c in FAMILIES.values() for f in needed_features(build_network(c))} == set(Feature)


@pytest.mark.parametrize(
    ("name", "removed"),
    [
        ("mistral", {"window": 20}),
        ("ministral3", {"growth": None}),
        ("gemma2", {"cap": None}),
        ("gemma4_text", {"v_norm": None}),
        ("phi3 with LongRoPE", {"long_rope": None}),
        ("phi3 with LongRoPE", {"rope_gain": 1.0}),
        ("olmo3", {"k_norm": None}),
        ("gpt_oss", {"sinks": None}),
    ],
)
def test_the_comparison_notices_a_feature_of_attention_that_is_missing_or_wrong(
    name, removed, family, monkeypatch
):
    real = ReferenceOps.attend
    monkeypatch.setattr(
        ReferenceOps, "attend", lambda ops, x, a, **how: real(ops, x, replace(a, **removed), **how)
    )
    assert worst_distance(family(name)) > 10 * TOLERANCE


def described(folder):
    """All that a backend is given: the weights, the shape, and each attention's numbers."""
    network, trace = build_network(read_config(folder)), Trace()
    source = Checkpoint(folder, network)
    network.forward(trace)
    values = [repr(network.shape), repr(network.weights), repr(trace.attentions)]
    for weight in network.weights:
        if isinstance(weight, Table | Linear):
            count = weight.rows if isinstance(weight, Table) else weight.outputs
            values += [
                source.rows(weight, *ends).tolist()
                for ends in ((0, 1), (1, count))
                if ends[1] > ends[0]
            ]
        else:
            values.append(source.gain(weight).tolist())
        if weight.centred if isinstance(weight, Norm) else getattr(weight, "bias", False):
            values.append(source.bias(weight).tolist())
    return values


def assert_loads_alike(folder, original, caplog):
    assert described(folder) == described(original)
    assert not [record for record in caplog.records if record.name.startswith("rowmill")]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_checkpoint_that_transformers_saved_loads_alike(name, family, tmp_path, caplog):
    """Its config has the new spellings, and its tensors the published names and layout."""
    family(name).model.save_pretrained(tmp_path)
    assert_loads_alike(tmp_path, family(name).folder, caplog)


_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
}


@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        ("gemma3", "gemma3_text", _VISION | {"image_size": 32}),
        (
            "gemma4",
            "gemma4_text",
            _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
        ),
        (
            "mistral3",
            "ministral3",
            _VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 32},
        ),
        ("qwen3_5", "qwen3_5_text", _QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe_text", _QWEN_VISION),
    ],
)
def test_the_text_half_of_a_model_that_sees_loads_alike(
    kind, text, vision, family, tmp_path, caplog
):
    own = family(text)
    config = AutoConfig.for_model(
        kind,
        text_config=own.model.config.to_dict(),
        vision_config=vision,
        tie_word_embeddings=own.model.config.tie_word_embeddings,
    )
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(own.model.model.state_dict())
    whole.lm_head.load_state_dict(own.model.lm_head.state_dict())
    ids = PROMPTS[2]
    assert np.abs(Family(tmp_path, whole).logprobs(ids) - own.logprobs(ids)).max() < TOLERANCE
    for published in (True, False):
        whole.save_pretrained(tmp_path / str(published), save_original_format=published)
        assert_loads_alike(tmp_path / str(published), own.folder, caplog)
    assert 2 in end_tokens(tmp_path / "True")


def copy_with(source, folder, tensors, **options):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(read_config(source) | options))
    return folder


def test_the_first_names_of_bert_load_alike(family, tmp_path, caplog):
    source = family("bert").folder
    tensors = {"cls.predictions.bias": np.ones(3), "bert.pooler.dense.bias": np.ones(3)}
    for name, values in load_file(source / "model.safetensors").items():
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        tensors[f"bert.{name}"] = values
    copy_with(source, tmp_path, tensors, architectures=["BertForMaskedLM"])
    assert_loads_alike(tmp_path, source, caplog)


def test_experts_in_mxfp4_are_read_as_transformers_unpacks_them(family, tmp_path_factory, caplog):
    source, random = family("gpt_oss").folder, np.random.default_rng(0)
    plain = load_file(source / "model.safetensors")
    packed = dict(plain)
    for name in [name for name in plain if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = random.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = random.integers(118, 126, blocks.shape[:-1], np.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
        plain[name] = unpacked.float().numpy()
    quantised = {"quantization_config": {"quant_method": "mxfp4"}}
    assert_loads_alike(
        copy_with(source, tmp_path_factory.mktemp("packed"), packed, **quantised),
        copy_with(source, tmp_path_factory.mktemp("plain"), plain),
        caplog,
    )


@pytest.mark.parametrize("name", DECODERS)
def test_options_that_a_config_leaves_out_have_the_defaults_of_transformers(name):
    needed = re.compile(r"model_type|_size$|experts$|layers$|attention_heads|layer_types|_input$")
    config = {option: value for option, value in FAMILIES[name].items() if needed.search(option)}
    config |= {"num_attention_heads": 8, "num_hidden_layers": 12, "pad_token_id": 0}
    config |= {option: 16 for option in config if option.endswith("experts")}
    if "layer_types" in config:
        config["layer_types"] = (config["layer_types"] * 6)[:12]
    networks = [build_network(c) for c in (config, AutoConfig.for_model(**config).to_dict())]
    traces = [Trace(), Trace()]
    for network, trace in zip(networks, traces, strict=True):
        network.forward(trace)
    ours, theirs = (
        repr([n.shape, n.weights, n.head.limit, t.attentions, t.recurrences, t.mixtures])
        for n, t in zip(networks, traces, strict=True)
    )
    assert ours.split(", ") == theirs.split(", ")


@pytest.mark.parametrize("merged", [False, True])
def test_an_adapter_is_scaled_with_the_matrix_that_it_adapts(merged, family, tmp_path):
    from peft import PeftModel

    base = family("granite").folder
    adapter = write_adapter(tmp_path, base, targets=("q_proj", "o_proj", "down_proj"))
    adapted = Family(base, PeftModel.from_pretrained(load(base), adapter))
    settings = {"adapter": str(adapter)} if merged else {"adapters": {"a": str(adapter)}}
    with open_engine(base, **settings) as engine:
        (result,) = answer(engine, PROMPTS[1:2], None if merged else ["a"])
    assert adapted.distance(result, PROMPTS[1]) < TOLERANCE


def test_an_adapter_of_a_router_is_refused(family, tmp_path):
    adapter = write_adapter(tmp_path, family("mixtral").folder, targets=("gate",))
    with pytest.raises(RefusedError, match="adapts an expert or its router"):
        load_adapter(adapter, build_network(FAMILIES["mixtral"]))


def test_the_key_of_a_checkpoint_follows_the_scales_that_are_folded_into_it(family):
    configs = (FAMILIES["granite"] | {"residual_multiplier": scale} for scale in (0.5, 0.6))
    assert len({Checkpoint(family("granite").folder, build_network(c)).key for c in configs}) == 2


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "vocab_size_per_layer_input", 100),
        ("gemma2", "hidden_activation", "relu"),
        ("olmo3", "layer_types", ["chunked_attention", "full_attention"]),
        ("gpt_oss", "swiglu_alpha", 1.0),
        ("granitemoehybrid", "time_step_limit", [0.0, 0.1]),
        ("granitemoehybrid", "layer_types", ["mamba"] * 3),
        ("mistral", "is_causal", False),
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "is_decoder", True),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_its_name(name, option, value):
    with pytest.raises(UnsupportedModelError, match=f"^{option} in config.json"):
        build_network(FAMILIES[name] | {option: value})


def test_such_an_option_sends_the_model_to_transformers_with_a_warning(family, tmp_path, caplog):
    folder = shutil.copytree(family("mistral").folder, tmp_path / "model")
    config = read_config(folder) | {"hidden_act": "relu"}
    (folder / "config.json").write_text(json.dumps(config))
    with caplog.at_level(logging.WARNING):
        engine = loader.load_engine(EngineSettings(str(folder), threads=1))
    engine.close()
    assert engine.description.startswith("transformers")
    assert "hidden_act" in caplog.text
    assert "Running on the slower transformers backend." in caplog.text
