"""What the newer families need, on the paths that only a GPU takes: graphs and Triton's kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.families import FAMILIES
from support.torch_backend import (
    DEVICE,
    VOCABULARY,
    WAITING_CALLS,
    Calls,
    PretendGpu,
    finish,
    loaded,
    logits,
    make_engine,
    make_step,
    need_triton,
    pair,
    queued_device,
)

from rowmill.backends.formulas import activate
from rowmill.backends.reference import ReferenceBackend
from rowmill.backends.step import Span, States
from rowmill.backends.torch import layout
from rowmill.backends.torch.backend import TorchBackend
from rowmill.backends.torch.parameters import StackedMatrices
from rowmill.backends.torch.plain import PlainKernels
from rowmill.backends.weights import Linear, Norm, Part
from rowmill.engine.request import Request, Sampling
from rowmill.models.architectures import build_network
from rowmill.models.synthetic import RandomWeights

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


def config(name, **options):
    own = FAMILIES[name] | {"vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY}
    return own | options


def tokens(count):
    return np.random.default_rng(count).integers(3, VOCABULARY, count).tolist()


def step_for(backend, chunks, **options):
    """If there are states, each sequence has that of its own number."""
    own = np.arange(len(chunks), dtype=np.int32)
    states = States(own, own) if backend._network.shape.states else None
    return replace(make_step(chunks, **options), states=states)


def assert_alike(backends, chunks, **options):
    step = step_for(backends[0], chunks, **options)
    np.testing.assert_allclose(*(logits(backend, step) for backend in backends), atol=5e-4)


@pytest.mark.parametrize(
    "name", ["gemma4_text", "phi3 with LongRoPE", "lfm2", "qwen3_5_text", "granitemoehybrid"]
)
def test_an_engine_that_plans_ahead_in_fixed_memory_gives_the_reference_answers(name):
    document = tuple(tokens(70))
    prompts = [document, (*document[:53], 4, 5), (9,), document[:35]]
    requests = [
        Request(i, ids, Sampling(7, logprobs=1, ignore_eos=True), adapter="a" if i == 2 else None)
        for i, ids in enumerate(prompts)
    ]
    backend = TorchBackend(queued_device(), "float32", 1, triton=False)
    engine = make_engine(backend, config(name), batch_size=4)
    with backend._device.active():  # what a page held before must not reach the result
        for layer in backend._cache.layers:
            layer.fill_(torch.nan)
    got, expected = (
        [[c.logprob for c in result.samples[0].logprobs] for result in finish(own, requests)]
        for own in (engine, make_engine(ReferenceBackend(), config(name)))
    )
    np.testing.assert_allclose(got, expected, atol=5e-4)


@pytest.mark.parametrize(
    ("name", "options", "kernels"),
    [
        ("gemma4_text", {"sliding_window": 2}, "Triton with plain gates"),
        ("gpt_oss", {"sliding_window": 2, "num_hidden_layers": 1}, "Triton"),
        ("olmo3", {"num_hidden_layers": 1, "layer_types": None}, "Triton with plain QK norms"),
        (
            "qwen3_5_text",
            {"num_hidden_layers": 2},
            "Triton with plain gates and recurrent layers",
        ),
        (
            "mistral",
            {"num_hidden_layers": 1, "head_dim": 264},
            "Triton with plain attention for the widest heads",
        ),
    ],
)
def test_triton_matches_the_reference_and_names_what_it_leaves_plain(name, options, kernels):
    need_triton()
    backends = pair(config(name, **options), triton=True)
    assert backends[0].description.startswith(f"torch ({kernels}, ")
    assert_alike(backends, [(tokens(3), 0, [1]), (tokens(1), 0, [0])], quiet=[1])


def test_an_encoder_warms_up_and_matches_the_reference(triton):
    device = DEVICE if triton else queued_device()
    ours, reference = pair(config("bert", num_hidden_layers=1), triton=triton, device=device)
    sums = np.zeros((1, 64))
    step = make_step([(tokens(3), 0, [1]), (tokens(2), 0, [0])], quiet=[0, 1])
    step = replace(step, spans=(Span(0, 3, (1,), sums), Span(3, 5, (1,), sums)))
    for got, expected in zip(ours.run(step)(), reference.run(step)(), strict=True):
        np.testing.assert_allclose(got.sums, expected.sums, atol=5e-4)


@pytest.mark.parametrize("name", ["gelu", "sigmoid", "soft_cap", "geglu", "clamped_swiglu"])
def test_each_activation_of_triton_matches_its_formula(name):
    need_triton()
    from rowmill.backends.torch.fused import rowwise

    y = np.random.default_rng(0).normal(0, 3, (2, 40)).astype(np.float32)
    expected = activate(y, Linear((Part("up", 40),), 1, activation=name, limit=2.0))
    got = rowwise.activate(torch.from_numpy(y).to(DEVICE), name, 2.0)
    np.testing.assert_allclose(got.cpu(), expected, atol=1e-5)


@pytest.mark.parametrize("counts", [[0, 17, 1, 0, 16], [70, 0, 3]])
def test_the_grouped_product_gives_each_row_its_own_expert(counts):
    need_triton()
    from rowmill.backends.torch.fused import products

    torch.manual_seed(0)
    values = torch.randint(-127, 128, (len(counts), 70, 40), dtype=torch.int8, device=DEVICE)
    scales, bias = torch.rand(2, len(counts), 70, device=DEVICE)
    x = torch.randn(sum(counts), 40, device=DEVICE) / 100
    bounds = torch.tensor([0, *counts], device=DEVICE).cumsum(0)
    arguments = x, StackedMatrices(values, scales, bias), bounds, torch.float32
    expected = PlainKernels(None, 16).grouped(*arguments)
    torch.testing.assert_close(products.grouped(*arguments), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["granitemoehybrid", "qwen3_5_text"])
def test_chunks_of_several_blocks_carry_their_states_on(name, monkeypatch):
    monkeypatch.setattr(layout, "_SCAN_STATE_VALUES", 1)
    backends, tables = pair(config(name)), np.arange(30).reshape(3, 10)
    assert_alike(backends, [(tokens(n), 0, t) for n, t in zip((140, 3, 4), tables, strict=True)])
    assert_alike(backends, [(tokens(2), n, t) for n, t in zip((140, 3, 0), tables, strict=True)])


@pytest.mark.parametrize("name", ["gemma4_text", "qwen3_5_moe_text", "granitemoehybrid", "gpt_oss"])
def test_a_decode_step_that_is_captured_never_waits_for_the_device(name, monkeypatch):
    need_triton()
    from triton.runtime.jit import KernelInterface

    # Only the calls around the kernels matter here, and the interpreter makes its own.
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *args, **options: None)
    device = PretendGpu()
    ours, _ = pair(config(name), triton=True, device=device)
    step = step_for(ours, [([5], 30, [row, 3 + row]) for row in range(3)])
    ours.run(step)
    device.replays = 0
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    with Calls() as calls:
        ours.run(step)
    assert device.replays == 1
    assert not calls.names & WAITING_CALLS


def test_plain_experts_run_without_graphs_and_say_so(caplog):
    device = PretendGpu()
    backends = pair(config("mixtral"), device=device)
    assert_alike(backends, [([5], 0, [0])])
    assert device.captures == 0
    assert backends[0].description == "torch (plain, no graphs, float32)"
    assert "experts run without CUDA graphs" in caplog.text


def test_experts_in_int8_stay_near_the_reference():
    """Every expert is active, so that rounding cannot change which are chosen."""
    ours, reference = pair(config("gpt_oss", num_experts_per_tok=5), "int8")
    step = make_step([(tokens(9), 0, [0])])
    got, expected = logits(ours, step), logits(reference, step)
    assert 1e-5 < np.linalg.norm(got - expected) / np.linalg.norm(expected) < 0.06


def test_a_residual_stream_beyond_float16_does_not_overflow():
    class Loud(RandomWeights):
        def gain(self, norm):
            loud = isinstance(norm, Norm) and "post_feedforward" in norm.name
            return super().gain(norm) * (1e6 if loud else 1)

    network, step = build_network(config("gemma3_text")), make_step([(tokens(9), 0, [0])])
    backends = TorchBackend(DEVICE, "float16", 1, triton=False), ReferenceBackend()
    for backend in backends:
        backend.load(network, Loud(network))
        backend.open_cache(2**20, 2, 1)
    got, expected = (logits(backend, step) for backend in backends)
    assert np.linalg.norm(got - expected) / np.linalg.norm(expected) < 0.01


def test_layers_with_a_window_take_only_the_memory_that_windows_need():
    backend = TorchBackend(PretendGpu(), "float32", 1)
    loaded(backend, config("gemma2"))
    limit = 100 * backend.page_bytes
    split = backend.open_split_cache(limit, 16, 2)
    assert (split.windowed_pages, split.pages) == (13, 187)
    assert sum(layer.nbytes for layer in backend._cache.layers) == limit + backend.page_bytes


def test_pages_of_layers_that_differ_move_to_another_replica():
    (sender, reference), (receiver, _) = pair(config("gemma4_text")), pair(config("gemma4_text"))
    assert_alike((sender, reference), [(tokens(20), 0, [4, 2])])
    receiver.write_pages([4, 2], sender.read_pages([4, 2], 20))
    assert_alike((receiver, reference), [([8], 20, [4, 2])])
