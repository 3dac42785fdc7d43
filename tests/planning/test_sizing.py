"""Each kind of family's figures, against loaded backends and against published sizes."""

from dataclasses import is_dataclass

import numpy as np
import pytest
import torch
from support.families import FAMILIES
from transformers import AutoConfig, AutoModelForCausalLM

from rowmill.backends.cpu.backend import CpuBackend
from rowmill.backends.reference import ReferenceBackend
from rowmill.backends.torch.backend import TorchBackend
from rowmill.engine.allotment import allot
from rowmill.engine.engine import Engine
from rowmill.engine.request import Request, Result, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.models.architectures import build_network
from rowmill.models.synthetic import RandomWeights
from rowmill.planning.capacity import named_site
from rowmill.planning.cost import CostModel
from rowmill.planning.hardware import GPUS
from rowmill.planning.plan import make_plan
from rowmill.planning.plan_text import describe
from rowmill.planning.sizing import Replica
from rowmill.planning.subject import active_parameters, parameters
from rowmill.planning.workload import PromptSpan, Workload

H200 = GPUS["H200"]
KINDS = ["mistral", "gemma4_text", "gpt_oss", "granitemoehybrid", "qwen3_5_moe_text", "bert"]


def sized(model_type, layers, hidden, inner, heads, kv_heads, vocabulary, **options):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 32_768,
    } | options


MIXTRAL = sized("mixtral", 32, 4096, 14_336, 32, 8, 32_000, num_local_experts=8)
MISTRAL = sized("mistral", 32, 4096, 14_336, 32, 8, 32_000, sliding_window=4096)
QWEN3 = sized("qwen3_moe", 48, 2048, 6144, 32, 4, 151_936, head_dim=128, num_experts=128)
QWEN3 |= {"moe_intermediate_size": 768}
GEMMA2 = sized("gemma2", 42, 3584, 14_336, 16, 8, 256_000, head_dim=256)
GPT_OSS = sized("gpt_oss", 24, 2880, 2880, 64, 8, 201_088, head_dim=64, num_local_experts=32)
MINILM = sized("bert", 6, 384, 1536, 12, 12, 30_522, max_position_embeddings=512)


def load(name, backend, precision="float32"):
    network = build_network(FAMILIES[name])
    if backend == "cpu":
        loaded = CpuBackend(precision, 1, on_disk=False)
    else:
        loaded = TorchBackend("cpu", precision, 1) if backend == "torch" else ReferenceBackend()
    loaded.load(network, RandomWeights(network))
    return loaded, Replica(network, EngineSettings(backend=backend, precision=precision))


def arrays_in(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return {id(value): value}
    inner = value.values() if isinstance(value, dict) else ()
    inner = vars(value).values() if is_dataclass(value) else inner
    return {key: array for each in inner for key, array in arrays_in(each).items()}


def phases(config, *spans):
    site = named_site(build_network(config), EngineSettings(), H200)
    return CostModel(site.replica, H200.rates, floor=True).of(site.waves(Workload(spans)))


def plan(config, *spans):
    return make_plan(build_network(config), EngineSettings(), Workload(spans), hardware=H200)


@pytest.mark.parametrize(
    ("config", "total", "active"),
    [
        (MIXTRAL, 46.7e9, 12.9e9),
        (QWEN3, 30.5e9, 3.35e9),
        (GEMMA2, 9.24e9, 9.24e9),
        (GPT_OSS, 20.91e9, 3.61e9 + 201_088 * 2880),  # its card's active count has no embedding
        (MINILM, 22.7e6 - 384 * 385, 22.7e6 - 384 * 385),  # without its unused pooler
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_parameters_are_as_published(config, total, active):
    network = build_network(config)
    counts = parameters(network), active_parameters(network)
    assert counts == pytest.approx((total, active), rel=0.003)


@pytest.mark.parametrize("name", ["gemma4_text with experts", "granitemoehybrid", "qwen3_5_text"])
def test_parameters_are_those_that_transformers_saves(name):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**FAMILIES[name]))
    saved = {id(t): t.numel() for t in model.state_dict(keep_vars=True).values()}
    assert parameters(build_network(FAMILIES[name])) == sum(saved.values())


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("backend", "precision"), [("reference", "float32"), ("torch", "float16"), ("torch", "int8")]
)
def test_weights_take_what_a_loaded_backend_holds(name, backend, precision):
    loaded, replica = load(name, backend, precision)
    held = arrays_in(vars(loaded._parameters) | {"frequencies": None})
    assert replica.weights_bytes == sum(array.nbytes for array in held.values())


@pytest.mark.parametrize("name", KINDS)
def test_a_cache_is_divided_as_a_loaded_backend_divides_it(name, backend_name):
    loaded, replica = load(name, backend_name)
    assert replica.cache.page_bytes == loaded.page_bytes
    for limit in (10**6, 10**8):
        room = allot(loaded, replica.network.shape, limit, replica.budget, movable=False)
        assert replica.cache.allotment(limit) == room


@pytest.mark.parametrize("name", ["mistral", "gemma4_text", "granitemoehybrid"])
def test_the_least_cache_runs_the_sequence_and_a_page_less_does_not(name):
    loaded, replica = load(name, "reference")

    def runs(limit):
        settings = EngineSettings(cache_memory=limit)
        try:
            engine = Engine(loaded, replica.network.shape, end_tokens=[2], settings=settings)
        except RefusedError:
            return False
        engine.add(Request(0, (5,) * 200, Sampling(1)))
        events = []
        while engine.busy:
            events += engine.step()
        return not next(event for event in events if isinstance(event, Result)).error

    least = replica.cache.least_bytes(200)
    assert runs(least)
    assert not runs(least - replica.cache.page_bytes)


def test_one_sample_reads_its_active_experts_and_a_batch_reads_them_all():
    embedding = 32_000 * 4096
    one, many = (phases(MIXTRAL, PromptSpan(16, 2, samples)).decode for samples in (1, 64))
    assert one.bytes == pytest.approx(2 * (12.88e9 - embedding), rel=0.01)
    assert many.bytes == pytest.approx(2 * (46.7e9 - embedding), rel=0.01)
    assert many.ops == pytest.approx(64 * 2 * (12.88e9 - embedding), rel=0.01)


def test_a_window_bounds_the_cache_and_what_a_token_attends_to():
    whole, span, token_bytes = MISTRAL | {"sliding_window": None}, PromptSpan(30_000, 2), 2**17
    held = [plan(config, span).to_json()["kv_bytes"] / token_bytes for config in (MISTRAL, whole)]
    assert held == pytest.approx([4096 + 8192, 30_000], rel=0.01)
    windowed, full = phases(MISTRAL, span), phases(whole, span)
    unseen = 30_000 - 4096
    assert full.decode.bytes - windowed.decode.bytes == pytest.approx(unseen * token_bytes, 0.01)
    spared = 31 * 4 * 4096 * unseen**2 / 2
    assert full.prefill.ops - windowed.prefill.ops == pytest.approx(spared, rel=0.01)


def test_layers_that_borrow_a_cache_cost_a_prompt_nothing_but_its_last_token():
    own = FAMILIES["gemma4_text"] | {"hidden_size_per_layer_input": 0}
    owning = own | {"num_hidden_layers": 2, "num_kv_shared_layers": 0}
    owning["layer_types"] = own["layer_types"][:2]
    both, half = (phases(config, PromptSpan(500, 2)) for config in (own, owning))
    assert both.prefill.ops < 1.02 * half.prefill.ops
    assert both.decode.ops > 1.8 * half.decode.ops


def test_each_sample_has_a_state_that_every_step_reads_and_writes():
    config = FAMILIES["qwen3_5_text"]
    replica = named_site(build_network(config), EngineSettings(), H200).replica
    state, page = replica.network.shape.state_bytes, replica.cache.page_bytes
    one, many = PromptSpan(1, 2), PromptSpan(1, 2, samples=101)
    assert plan(config, many).to_json()["kv_bytes"] == 101 * (state + page)
    added = phases(config, many).decode.bytes - phases(config, one).decode.bytes
    assert added == pytest.approx(100 * 2 * state, rel=0.05)


def test_an_encoder_shares_nothing_and_has_no_head():
    spans = PromptSpan(200, 50), PromptSpan(200, 50, shared=150)
    found = plan(MINILM, *spans)
    layer = 2 * 12 * 384**2 + 4 * 384 * 200
    assert found.timing.phases.whole.ops == pytest.approx(400 * 6 * layer)
    assert found.to_json()["kv_bytes"] == 2 * 208 * 2 * 384 * 2
    assert "Tokens: 400 in 2 prompts.\n" in describe(found)


def test_a_plan_names_the_active_parameters():
    found = plan(MIXTRAL, PromptSpan(16, 2))
    assert "(46.7 billion parameters, 12.9 billion active)" in describe(found)
    assert found.to_json()["weights_bytes"] == pytest.approx(2 * 46.7e9, rel=0.001)
