from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from support import oracle
from support.scripted import results_of

from rowmill.engine import budget
from rowmill.engine.plan import Budget
from rowmill.engine.pooling import unpack_states
from rowmill.engine.request import Pooling, Request, Sampling

CONFIG = oracle.CONFIGS["llama"] | {"num_hidden_layers": 3}
STEM = oracle.prompt(37)
LABELS = ((5,), (6, 7, 8), (6, 9))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return oracle.write(tmp_path_factory.mktemp("three-layers"), CONFIG)


@cache
def without_final_norm(folder):
    model = oracle.transformers_model(folder).model
    model.norm = torch.nn.Identity()
    return model


def expected(folder, request):
    with torch.no_grad():
        output = without_final_norm(folder)(
            torch.tensor([request.prompt]), output_hidden_states=True
        )
    states = [output.hidden_states[layer][0].numpy() for layer in request.pooling.layers]
    return np.array([[x[request.pooling.start :].mean(axis=0), x[-1]] for x in states])


def row(number, layers, length=9, **fields):
    prompt = STEM + oracle.prompt(length, seed=100 + number)
    return Request(number, prompt, pooling=layers and Pooling(layers, len(STEM)), **fields)


def mixed():
    """Shallow rows come first, so that the deep ones meet their pages."""
    return [
        row(0, (1,)),
        row(1, (2, 1), 40),
        row(2, (3,), 1),
        row(3, (1, 3), 30, labels=LABELS),
        row(4, None, sampling=Sampling(30, ignore_eos=True)),
        row(5, (2,), 20, labels=LABELS[1:]),
        replace(row(6, (1,)), pooling=Pooling((2,), 0)),
        row(7, None, labels=LABELS),
    ]


def outcomes(results):
    assert [result.error for result in results] == [None] * len(results)
    return [(result.states, result.label_probs, result.samples) for result in results]


def test_states_match_transformers_alone_and_in_a_mixed_batch(folder, backend_name, monkeypatch):
    monkeypatch.setattr(budget, "CPU", Budget(step_tokens=25, sequences=4))
    with oracle.open_engine(folder, backend_name, use="server") as engine:
        alone = [results_of(engine, [request])[0] for request in mixed()]
        engine.clear_cache()
        together = results_of(engine, mixed())
        (plain,) = results_of(engine, [replace(mixed()[3], pooling=None)])
    for results in (alone, together):
        for request, result in zip(mixed(), results, strict=True):
            if request.pooling:
                states = unpack_states(result.states, request.pooling)
                np.testing.assert_allclose(states, expected(folder, request), atol=2e-4, rtol=1e-4)
                assert result.samples == ()
        assert results[3].label_probs == pytest.approx(plain.label_probs, abs=1e-4)


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_on_cpu_no_batch_chunk_cache_or_preemption_changes_a_bit(folder, precision, monkeypatch):
    with oracle.open_engine(folder, "cpu", precision) as engine:
        alone = outcomes([results_of(engine, [request])[0] for request in mixed()])
        page_bytes = engine.backend.page_bytes
    for step_tokens, use in ((512, "job"), (7, "server"), (33, "server")):
        monkeypatch.setattr(budget, "CPU", Budget(step_tokens, sequences=5))
        with oracle.open_engine(folder, "cpu", precision, use=use) as engine:
            assert outcomes(results_of(engine, mixed())) == alone
            assert outcomes(results_of(engine, mixed()[::-1])) == alone

    monkeypatch.setattr(budget, "CPU", Budget(step_tokens=3, sequences=3))
    with oracle.open_engine(folder, "cpu", precision, cache_memory=6 * page_bytes) as engine:
        engine.add(row(9, None, 3, sampling=Sampling(40, ignore_eos=True)))
        preempted, _ = results_of(engine, [mixed()[1]])
        assert engine.stats().preemptions > 0
        assert outcomes([preempted]) == [alone[1]]


def test_shallow_rows_share_any_prefix_and_deep_rows_only_a_deep_one(folder):
    with oracle.open_engine(folder, "cpu", use="server") as engine:
        requests = [row(0, (1,)), row(1, (1,)), row(2, (3,)), row(3, (2,)), row(3, (2,))]
        cached = [results_of(engine, [request])[0].cached_prompt_tokens for request in requests]
    assert cached == [0, len(STEM), 0, len(STEM), len(STEM)]


def test_a_shallow_row_leaves_the_upper_layers_and_the_head_alone(folder, backend_name):
    with oracle.open_engine(folder, backend_name, use="server") as engine:
        blank = bytes(3 * engine.backend.page_bytes)
        written = []
        for layer in (1, 2, 3):
            engine.clear_cache()
            engine.backend.write_pages([0, 1, 2], blank)
            results_of(engine, [row(0, (layer,), 11)])
            written.append(
                np.count_nonzero(np.frombuffer(engine.backend.read_pages([0, 1, 2], 48), np.int32))
            )
        if backend_name == "cpu":
            assert engine.backend.seconds()["head"] == 0
    assert np.array(written) / written[0] == pytest.approx([1, 2, 3], rel=0.02)


@pytest.mark.parametrize(
    ("pooling", "message"),
    [
        (Pooling(()), "layers from 1 to 3"),
        (Pooling((0,)), "layers from 1 to 3"),
        (Pooling((4,)), "layers from 1 to 3"),
        (Pooling((2, 2)), "distinct"),
        (Pooling((1,), len(STEM)), "cannot start at token 37"),
    ],
)
def test_a_pooling_that_the_model_cannot_give_is_an_error(folder, pooling, message):
    with oracle.open_engine(folder) as engine:
        assert engine.layers == 3
        assert message in results_of(engine, [Request(0, STEM, pooling=pooling)])[0].error
