"""A row's result is the same to the bit, whatever else the engine does."""

from functools import cache

import numpy as np
import pytest
from support.kernels import loaded
from support.scripted import results_of

from rowmill.backends.weights import LowRank
from rowmill.engine.engine import Engine
from rowmill.engine.request import Request, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.models.architectures import build_network

NETWORK = build_network(
    {
        "model_type": "qwen2",
        "hidden_size": 288,
        "intermediate_size": 300,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 64,  # which an 8-bit cache takes
        "vocab_size": 211,
    }
)


@cache
def requests():
    random = np.random.default_rng(0)
    stem = random.integers(211, size=150).tolist()
    prompts = [random.integers(211, size=n).tolist() for n in (1, 15, 16, 17, 130, 600)]
    prompts += [stem[:n] + random.integers(211, size=3).tolist() for n in (5, 64, 70, 128, 150)]
    sampling = Sampling(5, temperature=0.9, top_p=0.9, n=2, logprobs=3)
    return [
        Request(
            index,
            tuple(prompt),
            sampling,
            labels=((1,), (200, 3), (200, 4)) if index % 4 == 3 else (),
            row=index,
            adapter="tuned" if index % 3 == 2 else None,
        )
        for index, prompt in enumerate(prompts * 2)
    ]


def engine_with(precision, threads, **settings):
    random = np.random.default_rng(1)
    term = LowRank(*(random.normal(0, 0.1, s).astype(np.float32) for s in ((5, 288), (300, 5))))
    backend = loaded(
        NETWORK, precision, threads, adapters=[{}, {"model.layers.0.mlp.up_proj": term}]
    )
    if pages := settings.pop("pages", None):
        settings["cache_memory"] = pages * backend.page_bytes
    return Engine(
        backend,
        NETWORK.shape,
        end_tokens=[],
        settings=EngineSettings(**settings),
        adapters=["tuned"],
    )


def answers(engine, some):
    results = results_of(engine, some)
    assert all(result.error is None for result in results)
    return {result.id: (result.samples, result.label_probs) for result in results}


def test_neighbours_order_threads_and_cache_change_nothing(isa, precision):
    engine, alone = engine_with(precision, 1), {}
    for request in requests():
        alone |= answers(engine, [request])
        engine.clear_cache()

    assert answers(engine_with(precision, 2), requests()) == alone
    assert answers(engine_with(precision, 5, batch_size=3), requests()[::-1]) == alone

    server = engine_with(precision, 3, use="server")
    assert answers(server, requests()) == alone
    computed = server.stats().computed_prompt_tokens
    assert answers(server, requests()) == alone
    assert server.stats().computed_prompt_tokens < 1.2 * computed


def test_preemption_changes_nothing(isa, precision):
    sampling = Sampling(70, temperature=1, logprobs=1)
    some = [Request(i, (1, 2, 3, i), sampling, row=i) for i in range(5)]
    tight = engine_with(precision, 2, pages=9)
    assert answers(tight, some) == answers(engine_with(precision, 2), some)
    assert tight.stats().preemptions > 0


@pytest.mark.parametrize("samples", [3, 70])
def test_a_sample_is_the_same_however_many_share_its_prompt(isa, samples):
    def first_two(n):
        request = Request(0, tuple(range(140)), Sampling(4, temperature=1, n=n, logprobs=0))
        return answers(engine_with("int8", 2), [request])[0][0][:2]

    assert first_two(samples) == first_two(2)
