import json
import shutil
from statistics import fmean

import numpy as np
import pytest
import torch
from peft import LoraConfig, MontecloraConfig, PeftModel, get_peft_model
from safetensors.numpy import load_file, save_file
from support.checkpoints import write_adapter, write_model
from support.oracle import (
    CONFIGS,
    TOLERANCE,
    answer,
    distance,
    open_engine,
    prompt,
    transformers_model,
    worst_distance,
    write,
)

from rowmill.errors import RefusedError
from rowmill.models.adapter import adapter_key, load_adapter
from rowmill.models.architectures import build_network
from rowmill.models.config import read_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
INT8_TOLERANCE = 0.15  # of the mean difference; with the adapter left out, that is over 1


def peft_adapter(folder, model, seed=0, **options):
    """Saves an adapter as PEFT does, filled with noise, and returns it as PEFT loads it."""
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options
    adapted = get_peft_model(transformers_model(model), LoraConfig(**options))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name or ("lora_A" in name and not parameter.any()):
            torch.nn.init.normal_(parameter, std=0.4 * parameter.shape[-1] ** -0.5)
    adapted.save_pretrained(folder)
    return PeftModel.from_pretrained(transformers_model(model), folder).eval()


@pytest.fixture(scope="module", params=CONFIGS)
def family(request, tmp_path_factory):
    """A model, the folders of two adapters of it, and the oracle for each and for the base."""
    root = tmp_path_factory.mktemp(request.param)
    model = write(root / "model", CONFIGS[request.param])
    few = ["c_attn", "lm_head"] if request.param == "gpt2" else ["k_proj", "up_proj", "lm_head"]
    oracles = {
        None: transformers_model(model),
        "wide": peft_adapter(root / "wide", model, 1, r=64, lora_alpha=128),
        "few": peft_adapter(root / "few", model, 2, r=3, target_modules=few),
    }
    return model, {name: str(root / name) for name in ("wide", "few")}, oracles


def mixed_distances(family, backend, precision, summary=max):
    model, folders, oracles = family
    names = ["wide", None, "few", "wide", "few"]
    prompts = [prompt(21)] * 3 + [prompt(5, seed=1), prompt(1, seed=2)]
    with open_engine(model, backend, precision, adapters=folders) as engine:
        mixed = answer(engine, prompts, names)
        assert engine.stats().steps == 4  # they shared every step
        (alone,) = answer(engine, prompts[:1], names[:1])
    assert distance(alone, prompts[0], oracles[None], fmean) > 1
    cases = zip([*mixed, alone], [*prompts, prompts[0]], [*names, names[0]], strict=True)
    return [distance(result, ids, oracles[name], summary) for result, ids, name in cases]


def test_unmerged_adapters_match_peft_alone_and_mixed_in_one_step(family, backend_name):
    assert max(mixed_distances(family, backend_name, "float32")) < TOLERANCE


@pytest.mark.parametrize("name", ["wide", "few"])
def test_a_merged_adapter_matches_peft(family, name, backend_name):
    model, folders, oracles = family
    assert worst_distance(model, oracles[name], backend_name, adapter=folders[name]) < TOLERANCE


@pytest.mark.parametrize(
    ("backend", "precision", "roundings"),
    [("cpu", "w8a16", 1), ("cpu", "int8", 2), ("torch", "int8", 1)],
)
def test_adapters_over_int8_weights_stay_close_to_peft(family, backend, precision, roundings):
    """On a CPU, int8 may round the activations too."""
    model, folders, oracles = family
    merged = [
        worst_distance(model, oracles[n], backend, summary=fmean, precision=precision, adapter=path)
        for n, path in folders.items()
    ]
    distances = merged + mixed_distances(family, backend, precision, fmean)
    assert max(distances) < roundings * INT8_TOLERANCE


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "r": 9, "lora_alpha": 18},
        {"r": 130, "lora_alpha": 65.5},
        {"rank_pattern": {"q_proj": 2, "^model.layers.1.mlp.up_proj": 7}, "use_rslora": True},
        {"alpha_pattern": {"v_proj": 1, r"layers\.0\..*down_proj": 20}},
        {"target_modules": r".*\.(q|o)_proj"},
        {"target_modules": ["q_proj", "gate_proj"], "layers_to_transform": [1]},
        {"exclude_modules": ["v_proj"], "lora_dropout": 0.5, "task_type": "CAUSAL_LM"},
        {"init_lora_weights": "gaussian"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_changes_the_arithmetic_matches_peft(options, tiny_model, tmp_path):
    oracle = peft_adapter(tmp_path, tiny_model, **options)
    assert worst_distance(tiny_model, oracle, adapter=str(tmp_path)) < TOLERANCE


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
        {"init_lora_weights": "Gaussian"},
        {"velora_config": {"num_groups": 2}},
        {"monteclora_config": MontecloraConfig(buffer_size=2)},
        {"ensure_weight_tying": True},
        {"bias": "all"},  # the model has no biases
        {"modules_to_save": ["classifier", "score"]},  # nor these modules
    ],
    ids=lambda options: str(options)[:32],
)
def test_an_option_that_leaves_inference_plain_lora_matches_peft(options, tiny_model, tmp_path):
    oracle = peft_adapter(tmp_path, tiny_model, **options)
    assert worst_distance(tiny_model, oracle, adapter=str(tmp_path)) < TOLERANCE
    assert worst_distance(tiny_model, oracle) > 100 * TOLERANCE


@pytest.mark.parametrize(
    "options",
    [
        {"bias": "all"},
        {"modules_to_save": ["ln_f"]},
        {"ensure_weight_tying": True, "target_modules": ["lm_head"]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_such_an_option_is_refused_where_it_does_more(options, tmp_path):
    model = write(tmp_path / "model", CONFIGS["gpt2"])
    write_adapter(tmp_path / "a", model, targets=["c_attn", "lm_head"], **options)
    path = tmp_path / "a" / "adapter_model.safetensors"
    whole = {"base_model.model.transformer.ln_f.bias": np.ones(4, np.float32)}
    save_file(load_file(path) | whole, path)
    with pytest.raises(RefusedError, match=f"^{next(iter(options))} in .*merge_and_unload"):
        load(tmp_path / "a", model)


def load(adapter, model):
    return load_adapter(adapter, build_network(read_config(model)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("peft_type", "IA3"),
        ("use_dora", True),
        ("lora_bias", True),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("trainable_token_indices", [0]),
        ("alora_invocation_tokens", [5, 6]),
        ("target_parameters", ["mlp.up_proj.weight"]),
        ("use_qalora", True),
        ("an_option_of_a_later_peft", 3),
    ],
)
def test_any_other_option_is_refused_by_name(name, value, tiny_model, tmp_path):
    write_adapter(tmp_path, tiny_model, **{name: value})
    with pytest.raises(RefusedError, match=f"^{name} in .*merge_and_unload"):
        load(tmp_path, tiny_model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {n.replace("layers", "blocks"): v for n, v in t.items()}, "matches no linear"),
        (lambda t: {}, "would change nothing"),
        (lambda t: {n: v for n, v in t.items() if "lora_B" not in n}, "only one of"),
        (lambda t: {n: v[:, :3].copy() for n, v in t.items()}, "at rank 4 calls for"),
        (lambda t: {n.replace("v_proj", "k_proj"): v for n, v in t.items()}, "leave out"),
        (lambda t: {n: v for n, v in t.items() if "v_proj" not in n}, None),
        (lambda t: {n: v.astype(np.float16) for n, v in t.items()}, None),
    ],
)
def test_every_tensor_of_an_adapter_is_used_or_it_is_refused(change, message, tiny_model, tmp_path):
    path = write_adapter(tmp_path, tiny_model) / "adapter_model.safetensors"
    tensors = change(load_file(path))
    save_file(tensors, path)
    if message is None:
        assert 2 * len(load(tmp_path, tiny_model).terms) == len(tensors)
    else:
        with pytest.raises(RefusedError, match=message):
            load(tmp_path, tiny_model)


def test_an_adapter_that_was_never_trained_is_reported(tiny_model, tmp_path, caplog):
    fresh = get_peft_model(transformers_model(tiny_model), LoraConfig(target_modules=["q_proj"]))
    fresh.save_pretrained(tmp_path)
    load(tmp_path, tiny_model)
    assert "changes nothing" in caplog.text


def test_an_adapter_of_an_embedding_is_refused(tiny_model, tmp_path):
    peft_adapter(tmp_path, tiny_model, target_modules=["embed_tokens", "q_proj"])
    with pytest.raises(RefusedError, match="adapts an embedding"):
        load(tmp_path, tiny_model)


def test_an_adapter_that_carries_another_models_head_is_refused(tiny_model, tmp_path):
    other = write_model(tmp_path / "other", seed=5)
    peft_adapter(tmp_path / "adapter", other, target_modules=["lm_head"])
    with pytest.raises(RefusedError, match="differs from the model's lm_head"):
        open_engine(tiny_model, adapter=str(tmp_path / "adapter"))


def test_adapters_never_share_cached_prefixes(tiny_model, backend_name, tmp_path):
    folders = {n: str(write_adapter(tmp_path / n, tiny_model, seed=ord(n))) for n in "AB"}
    ids = prompt(40)

    def chosen(order):
        with open_engine(tiny_model, backend_name, adapters=folders, use="server") as engine:
            results = [answer(engine, [ids], [name])[0] for name in order]
        logprobs = [[choice.logprob for choice in r.samples[0].logprobs] for r in results]
        return np.array(logprobs), [result.cached_prompt_tokens for result in results]

    order = [None, "A", "B", "A"]
    warm, cached = chosen(order)
    assert cached == [0, 0, 0, 39]
    assert np.allclose(warm, [chosen([name])[0][0] for name in order], atol=1e-4)

    write_adapter(tmp_path / "A", tiny_model, seed=ord("B"))
    assert np.allclose(chosen(["A"])[0][0], warm[2], atol=1e-4)
    assert not np.allclose(warm[1], warm[2], atol=0.01)


def test_engines_exchange_pages_only_if_their_adapters_hold_the_same(tiny_model, tmp_path):
    def fingerprint(folder):
        with open_engine(tiny_model, adapters={"A": str(folder)}) as engine:
            return engine.fingerprint

    first = write_adapter(tmp_path / "first", tiny_model)
    before = fingerprint(first)
    assert fingerprint(shutil.copytree(first, tmp_path / "copy")) == before
    assert fingerprint(write_adapter(first, tiny_model, seed=1)) != before


def test_the_key_of_an_adapter_changes_with_its_options(tiny_model, tmp_path):
    before = adapter_key(write_adapter(tmp_path, tiny_model))
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 3}))
    assert adapter_key(tmp_path) != before


def test_packed_weights_follow_the_content_of_a_merged_adapter(tiny_model, tmp_path):
    def samples(adapter):
        with open_engine(tiny_model, "cpu", "int8", adapter=adapter and str(adapter)) as engine:
            return answer(engine, [prompt(9)])[0].samples

    base = samples(None)
    first = samples(write_adapter(tmp_path / "A", tiny_model, seed=1))
    second = samples(write_adapter(tmp_path / "B", tiny_model, seed=2))
    assert len({base, first, second}) == 3
    assert samples(write_adapter(tmp_path / "A", tiny_model, seed=2)) == second
    assert samples(None) == base
