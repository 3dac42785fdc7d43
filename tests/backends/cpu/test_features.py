"""What later families add to a Llama, on every instruction set, at sizes that fill no vector."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support.features import Feature, needed_features
from support.kernels import Bench, ints, loaded, step_of
from support.scripted import results_of

from rowmill.backends.cpu import footprint
from rowmill.backends.cpu.packing import W16A16, pack_whole
from rowmill.backends.reference import ReferenceBackend
from rowmill.backends.step import Draw, Paging, Probe, Span, States
from rowmill.backends.weights import Linear, Part
from rowmill.engine.engine import Engine
from rowmill.engine.request import Pooling, Request, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.models.architectures import build_network
from rowmill.models.synthetic import RandomWeights

# The median row's error, as a share of its spread. In a few rows, rounding changes the experts.
TOLERANCE = {"float32": 2e-5, "w8a16": 0.015, "int8": 0.03}
SLIDING, FULL = "sliding_attention", "full_attention"
ODD = {
    "hidden_size": 60,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 45,
    "max_position_embeddings": 1024,
}
WINDOW = {"sliding_window": 70}  # it starts inside a block, and leaves whole blocks behind
EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
CONFIGS = {
    "gemma2": WINDOW | {"head_dim": 34, "attn_logit_softcapping": 2, "final_logit_softcapping": 3},
    "gemma4_text": WINDOW
    | EXPERTS
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "head_dim": 4,
        "global_head_dim": 8,
        "hidden_size_per_layer_input": 5,
        "vocab_size_per_layer_input": 45,
        "enable_moe_block": True,
        "top_k_experts": 3,
        "tie_word_embeddings": False,  # so that its table rounds exactly
    },
    "olmo3": WINDOW | {"layer_types": [SLIDING, FULL]},
    "phi3": WINDOW
    | {
        "partial_rotary_factor": 0.4,
        "original_max_position_embeddings": 100,
        "rope_scaling": {"type": "longrope", "short_factor": [1, 2], "long_factor": [3, 9]},
    },
    "ministral3": {
        "head_dim": 10,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 32,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "gpt_oss": WINDOW | EXPERTS | {"head_dim": 18, "swiglu_limit": 1.5},
    "qwen3_moe": EXPERTS | {"hidden_size": 270, "head_dim": 6},  # two groups of inputs
    "granitemoehybrid": EXPERTS
    | {
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "attention_multiplier": 0.2,
        "shared_intermediate_size": 19,
        "mamba_n_heads": 6,
        "mamba_n_groups": 2,
        "mamba_d_state": 5,
    },
    "lfm2": {"full_attn_idxs": [0], "conv_bias": True, "block_auto_adjust_ff_dim": False},
    "qwen3_5_moe_text": EXPERTS
    | {
        "full_attention_interval": 2,
        "head_dim": 24,
        "shared_expert_intermediate_size": 19,
        "linear_key_head_dim": 7,
        "linear_value_head_dim": 35,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "bert": {"intermediate_size": 300},
}
NETWORKS = {name: build_network(ODD | own | {"model_type": name}) for name, own in CONFIGS.items()}


class Signs(RandomWeights):
    """All but a head's round exactly. Sharp attention would magnify other weights' errors."""

    size = 2

    def rows(self, weight, start, stop):
        rows = super().rows(weight, start, stop)
        return np.sign(rows) * np.float32(self.size * rows.shape[1] ** -0.5)


class SmallSigns(Signs):
    """Once rotated, no weights round exactly. These give softer attention."""

    size = 0.5


def sequence_step(start, count, queries=()):
    step = step_of([p * p % 43 for p in range(start, start + count)], queries, start)
    return replace(step, states=States(ints([1]), ints([1])), long=np.array([True]))


def results(backend, shape):
    """Each token's log-probabilities, or an encoder's states."""
    if not shape.causal:
        spans = [Span(at, at + 1, (2,), np.zeros((1, shape.hidden))) for at in range(150)]
        step = replace(sequence_step(0, 150), spans=tuple(spans))
        return np.array([pooled.last[0] for pooled in backend.run(step)()])
    probe, rows, start = Probe(tuple(range(shape.vocabulary)), normalised=True), [], 0
    for count in (1, 2, 14, 200, 1, 30):
        answers = backend.run(sequence_step(start, count, [probe] * min(count, 150)))()
        rows += [answer.logits for answer in answers]
        start += count
    return np.array(rows)


@cache
def expected_results(name, weights):
    reference = ReferenceBackend()
    reference.load(NETWORKS[name], weights(NETWORKS[name]))
    return results(reference, NETWORKS[name].shape)


def test_the_networks_here_have_every_feature():
    assert {f for network in NETWORKS.values() for f in needed_features(network)} == set(Feature)


@pytest.mark.parametrize("name", NETWORKS)
def test_results_match_the_reference(isa, precision, name):
    weights = SmallSigns if precision == "int8" else Signs
    network, expected = NETWORKS[name], expected_results(name, weights)
    found = results(loaded(network, precision, source=weights(network)), network.shape)
    errors = np.sqrt(((found - expected) ** 2).mean(axis=1)) / expected.std(axis=1)
    if (precision, name) == ("int8", "gemma4_text"):  # its norms keep its attention sharp
        errors /= 4
    assert np.median(errors) < TOLERANCE[precision]
    assert np.quantile(errors, 1 if precision == "float32" else 0.9) < 10 * TOLERANCE[precision]


def answers(name, backend, some, **settings):
    engine = Engine(
        backend, NETWORKS[name].shape, end_tokens=[], settings=EngineSettings(**settings)
    )
    found = results_of(engine, some)
    assert all(result.error is None for result in found)
    return {result.id: (result.samples, result.label_probs, result.states) for result in found}


@pytest.mark.parametrize(
    "name", ["gemma4_text", "gpt_oss", "granitemoehybrid", "lfm2", "qwen3_5_moe_text", "bert"]
)
def test_neighbours_chunks_threads_and_cache_change_nothing(isa, precision, name):
    network, random = NETWORKS[name], np.random.default_rng(0)
    stem = random.integers(45, size=150).tolist()
    prompts = [random.integers(45, size=n).tolist() for n in (1, 2, 17, 400)]
    prompts += [stem[:n] + random.integers(45, size=3).tolist() for n in (5, 70, 149, 150)]
    asked = [{"sampling": Sampling(3, temperature=1, n=2, logprobs=3)}, {"labels": ((1,), (2, 3))}]
    if not network.shape.causal:
        asked = [{"pooling": Pooling((2,))}] * 2
    some = [Request(i, tuple(p), row=i, **asked[i % 3 == 2]) for i, p in enumerate(prompts)]

    backend, alone = loaded(network, precision, 1), {}
    for request in some:
        alone |= answers(name, backend, [request])
    assert answers(name, backend, some) == alone
    assert answers(name, loaded(network, precision, 3), some[::-1], batch_size=3) == alone


def test_pages_behind_a_window_are_never_read(isa, precision):
    network, probe = NETWORKS["phi3"], [Probe((1, 2, 3))]
    whole, split = (loaded(network, precision) for _ in range(2))
    for start, count in ((0, 200), (200, 3)):
        step = sequence_step(start, count, probe)
        tables = np.arange(1, step.page_tables.size + 1, dtype=np.int32)[None]
        tables[0, : max(0, start - 69) // 16] = 0
        windowed = replace(step, windowed=Paging(tables, ints([]), ints([])))
        assert split.run(windowed)() == whole.run(step)()
    assert split.read_pages([1], 16) == whole.read_pages([0], 16)


def test_a_cap_gives_draws_and_probes_the_same_logits(isa):
    backend = loaded(NETWORKS["gemma2"], "float32")
    (drawn,), (few,), (raw,) = (
        backend.run(sequence_step(0, 9, [query]))()
        for query in (Draw(alternatives=45), Probe((40, 3), normalised=True), Probe((40, 3)))
    )
    logprobs = {candidate.token: candidate.logprob for candidate in drawn.alternatives}
    assert few.logits == pytest.approx((logprobs[40], logprobs[3]), abs=1e-5)
    assert raw.logits[0] - raw.logits[1] == pytest.approx(logprobs[40] - logprobs[3], abs=1e-5)


def test_an_encoder_keeps_more_than_8_bits_of_its_matrices():
    class ExactTable(RandomWeights):
        def rows(self, weight, start, stop):
            rows = super().rows(weight, start, stop)
            return np.sign(rows) if weight is network.tokens else rows

    network = NETWORKS["bert"]
    rounded, exact = (loaded(network, p, source=ExactTable(network)) for p in ("w8a16", "float32"))
    assert rounded.description.endswith("w8a16 with 16-bit matrices)")
    assert (results(rounded, network.shape) - results(exact, network.shape)).std() < 3e-3


@pytest.mark.parametrize("weights", [[1.0] * 256, [1.0] + [0.0] * 255, [3.0, -1.1] * 128])
def test_a_wide_group_times_any_input_fits_an_int32(weights):
    blocks = pack_whole(np.array([weights], np.float32), W16A16).blocks
    scale, steps = blocks[0, :4].view(np.float32), blocks[0, 128:].view(np.int16)
    assert 2**29 < np.abs(steps.astype(np.int64)).sum() * 32767 < 2**31
    assert steps.reshape(-1, 32, 2)[:, 0].ravel() * scale == pytest.approx(weights, rel=0.005)


@pytest.mark.parametrize("name", ["gemma4_text", "granitemoehybrid", "lfm2", "bert"])
def test_the_footprint_is_what_the_backend_takes(precision, name):
    backend, shape = loaded(NETWORKS[name], precision), NETWORKS[name].shape
    assert footprint.page_bytes(shape, precision) == backend.page_bytes
    if size := footprint.state_bytes(shape):
        assert [backend.open_states(1000 * size + more, 2000) for more in (-1, 0)] == [999, 1000]


@pytest.mark.parametrize(
    "damage",
    [
        {"states": None},
        {"states": States(ints([0]), ints([-1]))},
        {"states": States(ints([-1]), ints([0]))},
        {"states": States(ints([0, 1]), ints([0, 1]))},
        {"positions": ints([9, 0])},
        {"long": np.array([True, False])},
        {"windowed": Paging(ints([[-1]]), ints([]), ints([]))},
    ],
    ids=lambda damage: next(iter(damage)),
)
def test_a_step_that_points_outside_memory_is_an_error(damage):
    with pytest.raises(ValueError, match=r"state|consecutive|agree|out of range"):
        loaded(NETWORKS["lfm2"], "int8").run(replace(sequence_step(3, 2), **damage))


def test_an_encoder_refuses_to_draw():
    with pytest.raises(ValueError, match="an encoder has no logits"):
        loaded(NETWORKS["bert"], "int8").run(sequence_step(0, 2, [Draw()]))


def test_an_activation_that_only_the_head_may_have_is_an_error_elsewhere():
    weight = Linear((Part("up", 8),), 8, activation="soft_cap")
    with pytest.raises(ValueError, match="the kernels have no soft_cap"):
        loaded(Bench(8, lambda ops, x: ops.linear(x, weight), [weight]), "int8")
