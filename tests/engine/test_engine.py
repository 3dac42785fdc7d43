import logging
from dataclasses import replace

import numpy as np
import pytest
from support.scripted import ScriptedBackend, chaotic, events_of, results_of, scripted_engine

from rowmill.backends.choice import Choice
from rowmill.engine import budget
from rowmill.engine.request import Request, Sampling, TokenBias
from rowmill.errors import PromptError, RefusedError

PROMPT = (3, 1, 4, 1, 5, 2, 6)
SAMPLED = Sampling(12, temperature=1.0, n=3, ignore_eos=True)


def make_engine(**options):
    return scripted_engine(chaotic(8), vocabulary=8, end_tokens=[7], **options)


def samples(engine, sampling=SAMPLED, **fields):
    return results_of(engine, [Request(0, PROMPT, sampling, **fields)])[0].samples


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": ()}, "empty"),
        ({"prompt": (1,) * 33}, "33 tokens and the model's context is 32"),
        ({"prompt": (1,) * 32}, "no room for the answer"),
        ({"prompt": (1, 8)}, "token 8"),
        ({"prompt": (-1,)}, "token -1"),
        ({"adapter": "x"}, 'no adapter "x"'),
        ({"labels": ((1,), (9,))}, "token 9"),
        ({"labels": ((1,), (1,))}, "same tokens"),
        ({"labels": ((1,), (2,)), "started": (Choice(1, 0.0),)}, "first tokens"),
        ({"started": (Choice(1, 0.0),) * 2}, "first tokens"),
        ({"sampling": Sampling(logit_bias=(TokenBias(99, 1),))}, "token 99"),
        ({"sampling": Sampling(0)}, "max_new_tokens"),
        ({"sampling": Sampling(thinking_end=(8,))}, "token 8"),
        ({"prompt_logprobs": 101}, "prompt_logprobs"),
        ({"prompt_logprobs": 0, "labels": ((1,), (2,))}, "prompt_logprobs"),
        ({"sampling": Sampling(stop=("a",))}, "tokenizer"),
    ],
)
def test_a_bad_request_gets_an_error_and_its_neighbours_succeed(fields, message):
    good = Request(0, PROMPT, Sampling(2))
    requests = [good, replace(good, id=1, **fields), replace(good, id=2)]
    before, bad, after = results_of(make_engine(context=32), requests)
    assert message in bad.error
    assert before.samples == after.samples != ()


def test_new_tokens_are_cut_to_the_context_and_reserve_nothing():
    engine = make_engine(context=12, pages=6)
    (sample,) = samples(engine, Sampling(16_000, ignore_eos=True))
    assert (len(sample.token_ids), sample.finish_reason) == (5, "length")


@pytest.mark.parametrize("steps", [0, 3])
def test_an_abort_frees_the_pages_and_silences_the_request(steps):
    engine = make_engine()
    engine.add(Request(0, PROMPT, replace(SAMPLED, max_new_tokens=2000), stream=True))
    for _ in range(steps):
        engine.step()
    engine.abort(0)
    stats = engine.stats()
    assert (stats.held_pages, stats.running, stats.waiting, engine.busy) == (0, 0, 0, False)
    assert engine.step() == []


def test_a_backend_that_overlaps_is_kept_one_step_ahead_with_the_same_result():
    engine = make_engine(overlaps=True)
    assert samples(engine) == samples(make_engine())
    assert [step.carried is not None for step in engine.backend.steps] == [False] + [True] * 11


def test_a_step_ahead_of_an_end_token_leaves_no_trace():
    sampling = Sampling(40, temperature=1.0, n=8)
    engine = make_engine(overlaps=True, use="server")
    expected = samples(make_engine(), sampling)
    assert len({len(sample.token_ids) for sample in expected}) > 1
    assert samples(engine, sampling) == samples(engine, sampling) == expected
    assert engine.stats().output_tokens == 2 * sum(len(s.token_ids) for s in expected)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 2.0},
        {"presence_penalty": 0.5, "frequency_penalty": 1.0, "logit_bias": (TokenBias(3, 2),)},
        {"min_new_tokens": 9, "ignore_eos": False, "logprobs": 2},
    ],
)
def test_a_draw_that_depends_on_the_tokens_so_far_is_run_ahead_too(options):
    sampling, engine = replace(SAMPLED, **options), make_engine(overlaps=True)
    assert samples(engine, sampling) == samples(make_engine(), sampling) != samples(make_engine())
    assert all(step.carried is not None for step in engine.backend.steps[1:])


def ragged(count, **fields):
    return [
        Request(i, (i % 7, i // 7, *PROMPT), Sampling(3 + i % 11, temperature=1.0), row=i, **fields)
        for i in range(count)
    ]


@pytest.mark.parametrize("labels", [(), ((1,), (2,))])
def test_steps_with_prompts_are_started_before_the_one_in_front_has_answered(labels):
    engine, requests = make_engine(overlaps=True, batch_size=4), ragged(24, labels=labels)
    for request in requests:
        engine.add(request)
    results, steps = [], engine.backend.steps
    while len(results) < 16:
        results += engine.step()
        assert len(steps) == engine.stats().steps + 1
    assert all(len(step.adapters) == 4 for step in steps)
    results = sorted(results + results_of(engine), key=lambda result: result.id)
    expected = results_of(make_engine(), requests)
    assert [(r.samples, r.label_probs) for r in results] == [
        (r.samples, r.label_probs) for r in expected
    ]


def test_newcomers_start_in_groups_where_only_decoding_is_cheap(monkeypatch):
    def prompt_steps():
        engine = make_engine(overlaps=True, batch_size=8)
        assert all(result.samples for result in results_of(engine, ragged(40)))
        return sum(len(step.tokens) > len(step.adapters) for step in engine.backend.steps)

    monkeypatch.setattr(budget, "GROUPS", 2)
    singly = prompt_steps()
    monkeypatch.setattr(ScriptedBackend, "favours_decoding", True)
    assert prompt_steps() <= 1 + 32 // 4 < singly


def test_a_job_on_a_gpu_keeps_its_latest_pages_and_any_long_prefix_that_is_shared(monkeypatch):
    monkeypatch.setattr(budget, "GPU_IDLE_PAGES", 3)
    monkeypatch.setattr(budget, "GPU_CHEAP_PAGES", 5)
    for length, cached in ((10, 6), (12, 12)):
        engine = make_engine(device="cuda:0", batch_size=1)
        rows = [Request(i, (1,) * length + (i,) * 9, Sampling(1)) for i in (2, 3)]
        assert results_of(engine, rows)[1].cached_prompt_tokens == cached
        assert engine.stats().idle_pages == 3


def test_a_step_that_runs_out_of_memory_is_halved_with_the_same_result(caplog):
    with caplog.at_level(logging.WARNING):
        assert samples(make_engine(memory_tokens=2)) == samples(make_engine())
    assert "ran out of memory" in caplog.text


def test_steps_grow_back_once_memory_is_there_again():
    engine = make_engine(memory_tokens=2, page_size=16)
    samples(engine, Sampling(1))
    engine.backend.memory_tokens = 10**9
    results_of(engine, [Request(0, (1,) * 2000, Sampling(1))])
    assert len(engine.backend.steps) < 70
    assert max(len(step.tokens) for step in engine.backend.steps) >= 128


def test_steps_try_to_grow_ever_more_rarely_while_memory_stays_short(caplog):
    engine = make_engine(memory_tokens=2, page_size=16)
    with caplog.at_level(logging.WARNING):
        (result,) = results_of(engine, [Request(0, (1,) * 100, Sampling(1))])
    assert result.error is None
    assert caplog.text.count("ran out of memory") < 12


def test_a_device_with_no_room_for_one_token_gives_an_error():
    (result,) = results_of(make_engine(memory_tokens=0), [Request(0, PROMPT, SAMPLED)])
    assert "out of memory" in result.error


def test_a_cache_with_no_pages_is_refused():
    with pytest.raises(RefusedError, match="--cache-memory"):
        make_engine(pages=0)


@pytest.mark.parametrize("labels", [(), ((1,), (2,))])
def test_logits_that_are_not_numbers_give_an_error(labels):
    engine = scripted_engine(lambda *_: np.full(8, np.nan), vocabulary=8)
    assert "not a number" in results_of(engine, [Request(0, PROMPT, labels=labels)])[0].error


@pytest.mark.parametrize("prompt", [PROMPT, PROMPT[:6], PROMPT[:1]])
@pytest.mark.parametrize("warm", [False, True])
def test_another_engine_goes_on_from_exported_pages_without_computing_the_prompt(prompt, warm):
    first, second = make_engine(), make_engine(use="server")
    if warm:
        results_of(second, [Request(9, PROMPT[:5], Sampling(1))])
    opening = Request(0, prompt, replace(SAMPLED, max_new_tokens=1, logprobs=0), hold=True)
    started = tuple(sample.logprobs[0] for sample in results_of(first, [opening])[0].samples)
    second.adopt(1, prompt, None, first.export(0))
    first.abort(0)
    (result,) = results_of(second, [Request(0, prompt, SAMPLED, started=started)])
    second.abort(1)
    assert result.computed_prompt_tokens == 0
    assert result.samples == results_of(make_engine(), [Request(0, prompt, SAMPLED)])[0].samples
    assert first.stats().held_pages == second.stats().held_pages == 0


def test_first_tokens_that_end_every_sample_need_no_step():
    engine = make_engine()
    *deltas, result = events_of(
        engine, [Request(0, PROMPT, stream=True, started=(Choice(7, -1.0),))]
    )
    assert [delta.finish_reason for delta in deltas] == ["stop"]
    assert result.samples[0].token_ids == (7,)
    assert engine.backend.steps == []


def test_pages_of_the_wrong_size_or_too_many_are_not_adopted():
    engine = make_engine(pages=3)
    with pytest.raises(PromptError, match="bytes"):
        engine.adopt(0, PROMPT, None, b"short")
    with pytest.raises(PromptError, match="no room"):
        engine.adopt(0, PROMPT, None, bytes(4 * engine.backend.page_bytes))
    with pytest.raises(PromptError, match="No pages"):
        engine.export(0)
    assert engine.stats().held_pages == 0


def test_a_reset_recovers_from_a_step_that_was_interrupted():
    engine = make_engine(use="server")
    model = engine.backend.logits

    def interrupt(*_):
        raise KeyboardInterrupt

    engine.backend.logits = interrupt
    with pytest.raises(KeyboardInterrupt):
        samples(engine)
    engine.backend.logits = model
    engine.reset()
    assert samples(engine) == samples(make_engine())
