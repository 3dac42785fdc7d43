import pytest
import torch
from support.oracle import (
    CONFIGS,
    LLAMA3,
    SCALED_DOWN,
    TOLERANCE,
    open_engine,
    transformers_model,
    worst_distance,
    write,
)
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import rowmill
from rowmill.errors import RefusedError, UnsupportedModelError
from rowmill.models.architectures import build_network
from rowmill.models.hub import locate
from rowmill.models.shapes import KNOWN_CONFIGS, known_config
from rowmill.planning.subject import parameters

VARIANTS = {
    "llama3 in rope_scaling": CONFIGS["llama"] | {"rope_theta": 500.0, "rope_scaling": LLAMA3},
    "llama3 in rope_parameters": CONFIGS["llama"]
    | {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    "linear RoPE": CONFIGS["llama"] | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "YaRN": CONFIGS["llama"] | {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    "a head size of its own": CONFIGS["llama"] | {"head_dim": 24, "num_key_value_heads": 4},
    "qwen3 with biases": CONFIGS["qwen3"] | {"attention_bias": True, "rms_norm_eps": 0.01},
    "gpt2 scaled by depth": CONFIGS["gpt2"]
    | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "tie_word_embeddings": False},
}
EVERY = CONFIGS | SCALED_DOWN | VARIANTS


@pytest.mark.parametrize("name", EVERY)
def test_log_probabilities_match_transformers(name, backend_name, tmp_path):
    write(tmp_path, EVERY[name])
    oracle = transformers_model(tmp_path)
    assert worst_distance(tmp_path, oracle, backend_name, lengths=(1, 37, 200)) < TOLERANCE


@pytest.mark.parametrize("name", CONFIGS)
def test_the_comparison_notices_any_one_bias_or_gain_that_is_dropped(name, tmp_path):
    oracle = transformers_model(write(tmp_path, CONFIGS[name]))
    vectors = [(n, p) for n, p in oracle.named_parameters() if p.ndim == 1 and ".1." not in n]
    assert vectors
    for vector_name, vector in vectors:
        kept = vector.data
        vector.data = torch.full_like(kept, vector_name.endswith("weight"))
        assert worst_distance(tmp_path, oracle, lengths=(37,)) > 10 * TOLERANCE, vector_name
        vector.data = kept


@pytest.mark.parametrize("name", ["llama3 in rope_scaling", "Llama-3.1-8B"])
def test_the_comparison_notices_rope_scaling_that_is_ignored(name, tmp_path):
    oracle = transformers_model(write(tmp_path, EVERY[name]))
    unscaled = write(tmp_path / "unscaled", EVERY[name] | {"rope_scaling": None})
    assert worst_distance(unscaled, oracle, lengths=(200,)) > 10 * TOLERANCE


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_that_gives_only_sizes_has_the_defaults_of_transformers(name):
    config = CONFIGS[name].copy()
    for optional in ("max_position_embeddings", "n_positions", "head_dim", "tie_word_embeddings"):
        config.pop(optional, None)
    ours, theirs = build_network(config), AutoConfig.for_model(**config)
    assert ours.shape.context == theirs.max_position_embeddings
    assert (ours.head.tied is not None) == theirs.tie_word_embeddings
    with torch.device("meta"):
        assert parameters(ours) == AutoModelForCausalLM.from_config(theirs).num_parameters()


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen2.5-0.5B-Instruct", 0.49),
        ("Qwen2-7B", 7.62),
        ("Llama-3.1-8B", 8.03),
        ("Llama-3.1-70B", 70.55),
        ("gpt2-large", 0.77),
    ],
)
def test_a_known_shape_has_its_published_size(name, billions):
    assert round(parameters(build_network(KNOWN_CONFIGS[name])) / 1e9, 2) == billions


def test_a_known_shape_is_found_by_its_hub_id_or_its_instruct_twin():
    for name in ("meta-llama/Meta-Llama-3.1-70B-Instruct", "llama-3.1-70b"):
        assert known_config(name) is KNOWN_CONFIGS["Llama-3.1-70B"]
    assert known_config("someone/Llama-3.1-70B-pruned") is None


@pytest.mark.parametrize(
    ("base", "change", "named"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"model_type": "mamba"}, "mamba.*llama, qwen2, qwen3, gpt2"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
    ],
)
def test_arithmetic_that_the_engine_lacks_is_refused_by_name(base, change, named):
    with pytest.raises(UnsupportedModelError, match=f"{named}.*--backend transformers"):
        build_network(CONFIGS[base] | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "never runs remote code"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantised"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"hidden_size": "64"}, "hidden_size in config.json must be a whole number"),
        ({"num_hidden_layers": 10**9}, "from 1 to 1,024"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor.*missing"),
    ],
)
def test_a_config_that_cannot_run_is_refused_with_its_cause(change, message):
    with pytest.raises(RefusedError, match=message):
        build_network(CONFIGS["llama"] | change)


def test_an_unknown_kind_of_rope_is_refused_at_load(tmp_path):
    write(tmp_path, CONFIGS["llama"])
    text = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(text.replace("{", '{"rope_scaling": {"type": "x"},', 1))
    with pytest.raises(RefusedError, match=r'type in rope_scaling of config\.json is "x"'):
        open_engine(tmp_path)


def assert_greedy_text_matches(name, text, raw):
    folder = locate(name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if raw:
        ids = tokenizer(text, return_tensors="pt")
    else:
        messages = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(**ids, max_new_tokens=16, do_sample=False)[
        0, ids.input_ids.shape[1] :
    ]
    with rowmill.LLM(name, devices=["cpu"], precision="float32", threads=1) as llm:
        (ours,) = llm.generate([text], raw=raw, max_new_tokens=16)
    assert list(ours.token_ids) == expected.tolist()
    assert ours.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_greedy_text_of_smollm2_equals_that_of_transformers(smol):
    assert_greedy_text_matches(smol, "Why do rivers bend?", raw=False)


def test_greedy_text_of_gpt2_equals_that_of_transformers(gpt2):
    assert_greedy_text_matches(gpt2, "The old mill by the river", raw=True)
