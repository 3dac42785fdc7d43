"""The scheduler against a brute-force oracle. The scripted backend checks every slot it reads."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support.scripted import (
    answer,
    chaotic,
    events_of,
    expected_samples,
    results_of,
    scripted_engine,
)

from rowmill.backends.step import Choice, Probe
from rowmill.engine import budget
from rowmill.engine.plan import Budget
from rowmill.engine.request import Request, Result, Sampling

VOCABULARY = 3
END = 2
MODEL = chaotic(VOCABULARY)
ADAPTERS = {None: 0, "a": 1}


@pytest.fixture
def make_engine(monkeypatch):
    def make(step_tokens=8, sequences=4, **options):
        monkeypatch.setattr(budget, "CPU", Budget(step_tokens, sequences, beside_decode=3))
        return scripted_engine(
            MODEL, vocabulary=VOCABULARY, end_tokens=[END], adapters=["a"], **options
        )

    return make


def oracle(request):
    return expected_samples(MODEL, request, ADAPTERS[request.adapter], END)


def prompt_oracle(request):
    choices = []
    for length in range(1, 0 if request.prompt_logprobs is None else len(request.prompt)):
        logits = MODEL(ADAPTERS[request.adapter], request.prompt[:length]).astype(np.float32)
        token = request.prompt[length]
        choices.append(Choice(token, *answer(logits, Probe((token,), normalised=True)).logits))
    return tuple(choices)


def random_prompt(rng, longest=12):
    return tuple(rng.choices([0, 1], [4, 1], k=rng.randint(1, longest)))


def random_request(rng, number):
    sampling = Sampling(
        rng.randint(1, 8), temperature=1.0, n=rng.choice([1, 1, 3]), ignore_eos=rng.random() < 0.6
    )
    adapter = rng.choice([None, None, "a"])
    hold = rng.random() < 0.1
    fields = {"client": number % 3, "prompt_logprobs": None if number % 7 else 0}
    prompt = random_prompt(rng)
    return Request(number, prompt, sampling, row=number, adapter=adapter, hold=hold, **fields)


def check_pages(engine):
    """Count the tree's pages afresh, and compare with its books and its users'."""
    scheduler = engine._scheduler
    tree, pages = scheduler.tree, []
    below = [child for root in tree._roots.values() for child in root.children]
    while below:
        pages.append(below.pop())
        below += pages[-1].children
    owners = [*scheduler.running, *engine._holds._held.values()]
    pages += [owner.pages[-1] for owner in owners if not owner.pages[-1].tokens]
    assert [p.users for p in pages] == [sum(p in owner.pages for owner in owners) for p in pages]
    assert len({page.id for page in pages} | set(tree._freed)) == len(pages) + len(tree._freed)
    held = sum(page.users > 0 for page in pages)
    assert (tree.held_pages, tree.idle_pages) == (held, len(pages) - held)
    assert tree.free_pages + tree.held_pages + tree.idle_pages == tree.total_pages


def churn(engine, rng):
    """Random arrivals and aborts. Returns the requests that were not aborted, and the results."""
    requests, results, made = {}, {}, 0
    for _ in range(5000):
        while made < 20 and rng.random() < 0.5:
            requests[made] = random_request(rng, made)
            engine.add(requests[made])
            made += 1
        if requests and rng.random() < 0.15:
            engine.abort(victim := rng.choice(list(requests)))
            if victim not in results:
                del requests[victim]
        for event in engine.step():
            assert isinstance(event, Result)
            assert event.id not in results
            results[event.id] = event
        check_pages(engine)
        if made == 20 and not engine.busy:
            break
    assert results.keys() == requests.keys()
    for number in requests:
        engine.abort(number)
    assert engine.stats().held_pages == 0
    return requests, results


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("use", ["job", "server"])
def test_any_mix_of_arrivals_aborts_holds_and_preemptions_matches_the_oracle(
    make_engine, use, overlaps
):
    preemptions = right = unfit = 0
    for seed in range(30):
        rng = random.Random(seed)
        engine = make_engine(
            step_tokens=rng.choice([4, 7, 64]),
            pages=rng.choice([6, 12, 16, 200]),
            page_size=rng.choice([2, 2, 3]),
            memory_tokens=rng.choice([3, 100, 100, 100]),
            use=use,
            overlaps=overlaps,
        )
        requests, results = churn(engine, rng)
        for number, result in results.items():
            if result.error is None:
                assert [sample.token_ids for sample in result.samples] == oracle(requests[number])
                assert result.prompt_logprobs == prompt_oracle(requests[number])
                right += 1
            else:
                assert "--cache-memory" in result.error
                assert engine.stats().total_pages < 200
                unfit += 1
        assert use == "server" or engine.stats().idle_pages == 0
        preemptions += engine.stats().preemptions
    assert preemptions > 30
    assert right > 3 * unfit > 0


def test_a_cache_that_holds_one_sequence_finishes_them_all(make_engine):
    engine = make_engine(pages=10)
    sampling = Sampling(16, temperature=1.0, n=3, ignore_eos=True)
    requests = [Request(i, (0, 1, i % 2, 1), sampling, row=i) for i in range(4)]
    results = results_of(engine, requests)
    assert [[s.token_ids for s in r.samples] for r in results] == [oracle(r) for r in requests]
    assert engine.stats().preemptions > 0


def test_a_sample_that_outgrows_the_cache_fails_its_request_alone(make_engine):
    engine = make_engine(pages=3, sequences=1, use="server")
    large = Request(0, (0, 1, 0), Sampling(20, temperature=1.0, n=2, ignore_eos=True))
    small = Request(1, (0, 1, 0, 1), Sampling(2))
    failed, fine = results_of(engine, [large, small])
    assert "Raise --cache-memory" in failed.error
    assert [sample.token_ids for sample in fine.samples] == oracle(small)


@pytest.mark.parametrize("use", ["job", "server"])
@pytest.mark.parametrize("step_tokens", [4, 9, 512])
def test_each_distinct_prefix_is_computed_once_to_the_token(make_engine, step_tokens, use):
    for seed in range(15):
        rng = random.Random(seed)
        # The closing token keeps a prompt from being the start of another.
        prompts = list({(*random_prompt(rng, 14), END) for _ in range(25)})
        engine = make_engine(step_tokens, page_size=rng.choice([2, 5]), use=use)
        results = results_of(engine, [Request(i, p, Sampling(1)) for i, p in enumerate(prompts)])
        distinct = {prompt[: end + 1] for prompt in prompts for end in range(len(prompt))}
        assert sum(len(step.tokens) for step in engine.backend.steps) == len(distinct)
        assert engine.stats().computed_prompt_tokens == len(distinct)
        for result in results:
            assert result.computed_prompt_tokens + result.cached_prompt_tokens == (
                result.prompt_tokens
            )


@pytest.mark.parametrize("separate", [True, False])
def test_64_samples_share_the_pages_of_their_prompt(make_engine, separate):
    engine = make_engine(step_tokens=64, sequences=64, page_size=16)
    prompt = tuple(random.Random(0).choices([0, 1], k=200))
    sampling = Sampling(4, temperature=1.0, n=1 if separate else 64, ignore_eos=True)
    results_of(engine, [Request(i, prompt, sampling, row=i) for i in range(64 if separate else 1)])
    assert engine.stats().computed_prompt_tokens == 200 + 63  # each needs the last token's logits
    widest = max(engine.backend.steps, key=lambda step: len(step.adapters))
    assert len(widest.adapters) == 64
    assert (widest.page_tables[:, :12] == widest.page_tables[0, :12]).all()


def test_a_job_keeps_only_the_pages_that_a_waiting_row_shares(make_engine):
    engine = make_engine(step_tokens=64, sequences=1)
    engine.add(Request(0, (0, 0, 0, 0, 1, 1, 1, 1), Sampling(1)))
    engine.add(Request(1, (0, 0, 0, 0, 0, 1), Sampling(1)))
    engine.step()
    assert (engine.stats().held_pages, engine.stats().idle_pages) == (0, 2)
    assert results_of(engine)[0].cached_prompt_tokens == 4
    assert engine.stats().idle_pages == 0


def test_a_server_keeps_pages_and_evicts_the_longest_idle(make_engine):
    engine = make_engine(pages=7, use="server")
    a, b, c = ((first, 1, 1, 1, 1, 1) for first in range(3))

    def cached(prompt):
        return results_of(engine, [Request(0, prompt, Sampling(1))])[0].cached_prompt_tokens

    assert [cached(prompt) for prompt in (a, b, c, b)] == [0, 0, 0, 5]
    assert cached(a) < 5


def test_adapters_never_share_a_prefix(make_engine):
    engine = make_engine(use="server")
    requests = [Request(i, (0, 1) * 4, Sampling(1), adapter=a) for i, a in enumerate([None, "a"])]
    assert [result.cached_prompt_tokens for result in results_of(engine, requests)] == [0, 0]


def test_a_long_prompt_comes_in_chunks_beside_the_rows_that_decode(make_engine):
    engine = make_engine(step_tokens=8)
    short = Request(0, (1,), Sampling(10, ignore_eos=True))
    results_of(engine, [short, Request(1, (0,) * 28, Sampling(1))])
    assert [np.diff(step.starts).tolist() for step in engine.backend.steps[:5]] == [
        *[[1, 7]] * 4,
        [1],
    ]


def test_a_server_lets_a_short_prompt_pass_a_long_one(make_engine):
    engine = make_engine(step_tokens=8, use="server")
    engine.add(Request(0, (0,) * 200, Sampling(1)))
    engine.step()
    engine.add(Request(1, (1, 1, 1), Sampling(1)))
    assert [event.id for event in engine.step()] == [1]


FOREVER = Sampling(3000, temperature=1.0, ignore_eos=True)
SHORT = Request(999, (1, 0, 1, 1, 0), Sampling(1))


def server(**options):
    """With the budget of a real one, and a model that costs nothing."""
    options = {"vocabulary": 300, "page_size": 16, "use": "server"} | options
    return scripted_engine(lambda *_: np.zeros(300), **options)


def steps_until_answered(engine, request, most):
    engine.add(request)
    for steps in range(1, most + 1):
        if any(event.id == request.id and event.error is None for event in engine.step()):
            return steps
    raise AssertionError(f"request {request.id} had no answer in {most} steps")


def slots(engine):
    return Counter(sequence.client for sequence in engine._scheduler.running)


@pytest.mark.parametrize("head_start", [0, 1, 4])
def test_a_short_request_behind_three_long_prompts_joins_the_next_step(head_start):
    engine = server()
    for number in range(3):
        engine.add(Request(number, (10 + number,) * 2000, FOREVER))
    for _ in range(head_start):
        engine.step()
    assert all(len(step.tokens) == 256 for step in engine.backend.steps[1:])
    assert steps_until_answered(engine, SHORT, 3) == 1
    assert len(engine.backend.steps[-1].tokens) <= 5 + 128 + 1
    assert steps_until_answered(engine, replace(SHORT, prompt=(2,) * 300), 9) <= 7


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("pages", [2048, 40])
def test_short_requests_behind_128_samples_get_a_token_within_three_steps(overlaps, pages):
    engine = server(overlaps=overlaps, pages=pages)
    engine.add(Request(0, (7,) * 5, replace(FOREVER, n=128)))
    for _ in range(3):
        engine.step()
    assert engine.stats().running == 128 or engine.stats().held_pages == pages
    for number in range(1, 9):
        engine.add(Request(number, (number + 10,) * 5, Sampling(1)))
    assert {event.id for _ in range(3) for event in engine.step()} == set(range(1, 9))


def test_clients_share_the_slots_equally_however_many_requests_each_has():
    engine = server(batch_size=12)
    for number in range(30):
        engine.add(Request(number, (number,), FOREVER, client=1))
    engine.step()
    assert slots(engine) == {1: 12}
    engine.add(Request(30, (40,) * 9, replace(FOREVER, n=20), client=2))
    for number in range(31, 40):
        engine.add(Request(number, (number,) * 3, FOREVER, client=3))
    for _ in range(5):
        engine.step()
        assert slots(engine) == {1: 4, 2: 4, 3: 4}
    assert engine.stats().preemptions == 8


@pytest.mark.parametrize("scarce", [{}, {"batch_size": 2}, {"pages": 40}])
def test_a_long_prompt_is_not_starved_by_a_flood_of_short_ones(make_engine, scarce):
    engine = make_engine(step_tokens=16, sequences=8, use="server", **scarce)
    rng, answered = random.Random(0), set()
    for step in range(150):
        while engine.stats().waiting < 10:
            number = rng.getrandbits(60)
            prompt = tuple(rng.choices(range(3), k=4))
            engine.add(Request(number, prompt, Sampling(rng.randint(2, 4)), client=number % 5))
        if step == 5:
            engine.add(Request(-1, (1,) * 70, Sampling(1), adapter="a"))
        answered |= {event.id for event in engine.step() if event.error is None}
        if -1 in answered:
            break
    assert -1 in answered and len(answered) > 10


def test_a_job_starts_its_rows_in_order_whatever_their_length(make_engine):
    requests = [Request(i, (i,) * (30 - 14 * i), Sampling(1), client=i) for i in range(3)]
    assert [event.id for event in events_of(make_engine(), requests)] == [0, 1, 2]


def test_the_batch_size_bounds_the_sequences_in_flight(make_engine):
    engine = make_engine(step_tokens=64, batch_size=2)
    results_of(engine, [Request(i, (i % 2, 1), Sampling(3, ignore_eos=True)) for i in range(6)])
    assert max(len(step.adapters) for step in engine.backend.steps) == 2


def test_a_job_that_is_fed_while_hungry_computes_its_shared_prefix_once(make_engine):
    engine = make_engine(step_tokens=64, batch_size=2)
    rows = [Request(i, (1,) * (8 + i) + (0,), Sampling(1)) for i in reversed(range(10))]
    while rows or engine.busy:
        while rows and engine.hungry:
            engine.add(rows.pop())
        engine.step()
    assert engine.stats().computed_prompt_tokens == 17 + 10
