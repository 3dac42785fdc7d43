"""Generation that is split between engines gives a single engine's tokens."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from support.checkpoints import write_adapter
from support.serving import eventually
from support.split import (
    PromptProcess,
    Relay,
    cut_pages_short,
    decode,
    held_pages,
    new_request,
    next_token,
    prompt_cluster,
    running,
)

from rowmill.cluster import LLMReq, LLMRole
from rowmill.engine.request import Request, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import load_native

NEW_TOKENS = 20
PROMPTS = [
    np.random.default_rng(length).integers(3, 384, length).tolist()
    for length in (1, 15, 16, 17, 130, 600)
]
PROMPT = PROMPTS[4]


def alone(model, prompt, row=0, adapter=None, **sampling):
    settings = EngineSettings(str(model), threads=1, cache_memory=2**26, adapter=adapter)
    with closing(load_native(settings)) as engine:
        how = Sampling(NEW_TOKENS, ignore_eos=True, **sampling)
        engine.add(Request(0, tuple(prompt), how, row=row))
        while not (events := engine.step()):
            pass
        return events[0].samples[0].token_ids


@pytest.fixture
def pair(tiny_model):
    """A Prompt engine, a relay to it, and a Decoder that is linked through the relay."""
    with (
        running(LLMRole.Prompt, tiny_model) as prompt,
        running(LLMRole.Decoder, tiny_model, 2) as decoder,
        Relay(prompt[0].address.port) as relay,
    ):
        assert decoder[0].link_clusters([prompt_cluster(1, relay.port)])[0].IsOk()
        yield *prompt, relay, *decoder


def test_two_prompt_processes_and_a_decoder_match_one_engine_and_leak_nothing(tiny_model):
    secret = {"link_secret": "shared by all three"}
    with (
        PromptProcess(tiny_model, 1, secret) as one,
        PromptProcess(tiny_model, 2, secret) as two,
        running(LLMRole.Decoder, tiny_model, 3, **secret) as (decoder, model),
    ):
        infos = [prompt_cluster(p.cluster_id, p.ask()["port"]) for p in (one, two)]
        overall, each = decoder.link_clusters(infos)
        assert overall.IsOk() and [status.IsOk() for status in each] == [True, True]
        started = []
        for process, prompt in zip([one, two] * 3, PROMPTS, strict=True):
            req = new_request(process.cluster_id, prompt)
            started.append((req, process.ask(req, prompt)["token"]))
        assert one.ask()["held"] > 0 and two.ask()["held"] > 0

        with ThreadPoolExecutor(len(started)) as threads:
            outputs = list(threads.map(lambda args: decode(model, *args, NEW_TOKENS), started))

        assert outputs == [alone(tiny_model, prompt) for prompt in PROMPTS]
        status = decoder.fetch_status()
        assert status.computed_prompt_tokens == 0
        assert status.moved_bytes > 0 and held_pages(decoder) > 0
        for req, _ in started:
            decoder.complete_request(req)
        assert (held_pages(decoder), one.ask()["held"], two.ask()["held"]) == (0, 0, 0)


def test_a_real_model_splits_without_a_change(smol):
    prompt = [504, 3575, 282, 4649, 314]
    with (
        running(LLMRole.Prompt, smol, cache_memory="64MB") as (first, prompt_model),
        running(LLMRole.Decoder, smol, 2, cache_memory="64MB") as (second, model),
    ):
        assert second.link_clusters([prompt_cluster(1, first.address.port)])[0].IsOk()
        req = new_request(1, prompt)
        tokens = decode(model, req, next_token(prompt_model, req, prompt), NEW_TOKENS)
    assert tokens == alone(smol, prompt)


def test_sampling_and_an_adapter_match_one_engine(tiny_model, tmp_path):
    sampling = {"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.3, "min_new_tokens": 5}
    config = tmp_path / "generation_config.json"
    config.write_text(json.dumps(sampling | {"do_sample": True}))
    adapter = str(write_adapter(tmp_path / "adapter", tiny_model))
    options = {"config": str(config), "seed": "7", "adapter": adapter}
    with (
        running(LLMRole.Prompt, tiny_model, **options) as (first, prompt_model),
        running(LLMRole.Decoder, tiny_model, 2, **options) as (second, model),
    ):
        second.link_clusters([prompt_cluster(1, first.address.port)])
        req = LLMReq(1, 41, len(PROMPT))
        tokens = decode(model, req, next_token(prompt_model, req, PROMPT), NEW_TOKENS)
    assert tokens == alone(tiny_model, PROMPT, 41, adapter, seed=7, top_k=50, **sampling)
    assert tokens != alone(tiny_model, PROMPT, 41, adapter)


def test_a_manual_batch_is_one_step_and_fails_as_one(tiny_model):
    with (
        running(LLMRole.Prompt, tiny_model, 1, "manual") as (first, prompt_model),
        running(LLMRole.Decoder, tiny_model, 2, "manual") as (second, model),
    ):
        second.link_clusters([prompt_cluster(1, first.address.port)])
        reqs = [new_request(1, prompt) for prompt in PROMPTS[:3]]
        inputs = [np.array([prompt]) for prompt in PROMPTS[:3]]
        with pytest.raises(RuntimeError, match="holds token 9999"):
            prompt_model.predict_batch(reqs, [np.array([9999]), *inputs[1:]])
        assert held_pages(first) == 0
        steps = [prompt_model.predict_batch(reqs, inputs)]
        with pytest.raises(RuntimeError, match="holds token 9999"):
            model.predict_batch(reqs, [*steps[0][:2], np.array([9999])])
        before = second._loaded.driver.stats.steps
        while len(steps) < NEW_TOKENS:
            steps.append(model.predict_batch(reqs, steps[-1]))
        assert second._loaded.driver.stats.steps - before == NEW_TOKENS - 1
        for req in reqs:
            second.complete_request(req)
        assert held_pages(first) == held_pages(second) == 0
    outputs = [tuple(row) for row in np.array(steps)[:, :, 0].T.tolist()]
    assert outputs == [alone(tiny_model, prompt) for prompt in PROMPTS[:3]]


def test_concurrent_calls_share_a_step(pair):
    prompt_engine, model, *_ = pair
    driver = prompt_engine._loaded.driver
    store = prompt_engine._running.role._store
    driver.call(lambda _: eventually(lambda: len(store) == 4))  # as if a step were running
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda p: next_token(model, new_request(1, p), p), PROMPTS[:4]))
    assert driver.stats.steps == 1


def test_a_decoder_goes_on_from_whichever_token_it_is_given(pair, tiny_model):
    _, prompt_model, _, _, model = pair
    req = new_request(1, PROMPT)
    other = (next_token(prompt_model, req, PROMPT) + 1) % 384
    assert decode(model, req, other, NEW_TOKENS + 1)[1:] == alone(tiny_model, [*PROMPT, other])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (cut_pages_short, "cut short"),
        (lambda reply: reply[:-5000] + b"\x01" * 5000, "damaged"),
        (lambda reply: b"", "cannot be reached"),
    ],
)
def test_a_spoiled_transfer_takes_no_page_and_can_be_tried_again(pair, tiny_model, spoil, words):
    prompt_engine, prompt_model, relay, decoder, model = pair
    req = new_request(1, PROMPT)
    first = next_token(prompt_model, req, PROMPT)
    relay.spoil = spoil
    with pytest.raises(RuntimeError, match=words):
        next_token(model, req, [first])
    assert held_pages(decoder) == 0
    relay.spoil = lambda reply: reply
    assert decode(model, req, first, NEW_TOKENS) == alone(tiny_model, PROMPT)
    decoder.complete_request(req)
    assert held_pages(prompt_engine) == held_pages(decoder) == 0


def test_more_bytes_than_the_prompt_length_allows_are_refused(pair):
    _, prompt_model, _, decoder, model = pair
    req = new_request(1, PROMPT)
    first = next_token(prompt_model, req, PROMPT)
    with pytest.raises(RuntimeError, match="more than a prompt of this length takes"):
        next_token(model, LLMReq(1, req.req_id, 16), [first])
    with pytest.raises(RuntimeError, match="130 tokens, not 131"):
        next_token(model, LLMReq(1, req.req_id, 131), [first])
    assert decoder.fetch_status().moved_bytes == held_pages(decoder) == 0


def test_a_completed_request_cannot_be_pulled(pair):
    prompt_engine, prompt_model, _, _, model = pair
    req = new_request(1, PROMPT)
    first = next_token(prompt_model, req, PROMPT)
    assert held_pages(prompt_engine) == 9
    with pytest.raises(RuntimeError, match="already on the Prompt engine"):
        next_token(prompt_model, req, PROMPT)
    prompt_engine.complete_request(req)
    assert held_pages(prompt_engine) == 0
    with pytest.raises(RuntimeError, match="holds no request"):
        next_token(model, req, [first])


def test_after_unlinking_pulled_requests_go_on_and_new_ones_are_refused(pair):
    _, prompt_model, relay, decoder, model = pair
    old, new = new_request(1, PROMPT), new_request(1, PROMPT)
    first = next_token(prompt_model, old, PROMPT)
    next_token(prompt_model, new, PROMPT)
    second = next_token(model, old, [first])
    overall, each = decoder.unlink_clusters([prompt_cluster(1, relay.port), prompt_cluster(5, 0)])
    assert not overall.IsOk() and [status.IsOk() for status in each] == [True, False]
    next_token(model, old, [second])
    with pytest.raises(RuntimeError, match="not linked"):
        next_token(model, new, [first])


def test_pages_that_nobody_pulls_expire(tiny_model, caplog):
    with running(LLMRole.Prompt, tiny_model, expire_seconds="0.2") as (engine, model):
        started = time.monotonic()
        next_token(model, new_request(1, PROMPT), PROMPT)
        eventually(lambda: held_pages(engine) == 0)
        assert time.monotonic() - started > 0.2
        eventually(lambda: "nobody pulled" in caplog.text)


def test_a_full_decoder_refuses_a_pull_and_takes_it_once_there_is_room(tiny_model):
    with running(LLMRole.Prompt, tiny_model) as (first, prompt_model):
        room = str(14 * first._loaded.identity.page_bytes)
        with running(LLMRole.Decoder, tiny_model, 2, cache_memory=room) as (second, model):
            second.link_clusters([prompt_cluster(1, first.address.port)])
            one, two = new_request(1, PROMPT), new_request(1, PROMPT)
            next_token(model, one, [next_token(prompt_model, one, PROMPT)])
            token = next_token(prompt_model, two, PROMPT[::-1])
            with pytest.raises(RuntimeError, match="no room"):
                next_token(model, two, [token])
            second.complete_request(one)
            assert decode(model, two, token, NEW_TOKENS) == alone(tiny_model, PROMPT[::-1])
