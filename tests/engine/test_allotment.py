"""The schedulers for windows, recurrent states, LongRoPE and encoders, on a checking backend."""

import random

import numpy as np
import pytest
from support.scripted import (
    ScriptedBackend,
    chaotic,
    expected_samples,
    prefix_hashes,
    results_of,
    scripted_engine,
)

from rowmill.backends.protocol import LayerCache, LayerState, Shape
from rowmill.backends.split import CacheSplit, split_cache
from rowmill.engine import budget
from rowmill.engine.engine import Engine
from rowmill.engine.plan import Budget
from rowmill.engine.request import Request, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError

MODEL = chaotic(3)
WINDOW, LONG_AFTER = 4, 9
KINDS = {
    "window": {"caches": (LayerCache(1, 1), LayerCache(1, 1, WINDOW))},
    "recurrent": {"states": (LayerState((1, 1), (0, 0, 0)),)},
    "long": {"long_after": LONG_AFTER},
}


class CheckingBackend(ScriptedBackend):
    """Its windowed pages and its states hold a hash of the tokens so far, as its second layer."""

    def __init__(self, shape, extra, **options):
        super().__init__(MODEL, **options)
        self.shape, self.extra = shape, extra  # how many windowed pages, or states
        self.windowed = np.zeros(extra * self.page_size, np.int64)
        self.states = [None] * extra
        self.long = np.zeros(len(self._cache), bool)  # how each slot's key was turned

    def open_split_cache(self, limit_bytes, step_tokens, sequences):
        return CacheSplit(self.open_cache(limit_bytes, step_tokens, sequences), self.extra)

    def open_states(self, limit_bytes, most):
        return self.extra

    def forward(self, step):
        logits = super().forward(step)
        chunks = np.split(step.positions, step.starts[1:-1])
        slots = [self._slots(t)[: c[-1] + 1] for t, c in zip(step.page_tables, chunks, strict=True)]
        hashes = [
            prefix_hashes(adapter, self._cache[own, 0].tolist())
            for adapter, own in zip(step.adapters.tolist(), slots, strict=True)
        ]
        if self.shape.window:
            self._check_windows(step.windowed, chunks, hashes)
        if self.shape.states:
            self._check_states(step.states, chunks, hashes)
        if self.shape.long_after:
            self._check_long(step, chunks, slots)
        return logits

    def _check_windows(self, paging, chunks, hashes):
        rows = list(zip(map(self._slots, paging.page_tables), chunks, hashes, strict=True))
        for slots, chunk, own in rows:
            self.windowed[slots[chunk]] = own[chunk[0] :]
        self.windowed[paging.copy_to] = self.windowed[paging.copy_from]
        for slots, chunk, own in rows:
            first = max(0, chunk[0] - WINDOW + 1)
            assert self.windowed[slots[first : len(own)]].tolist() == own[first:]

    def _check_states(self, states, chunks, hashes):
        for index, (chunk, own) in enumerate(zip(chunks, hashes, strict=True)):
            assert states.after[index] not in np.delete([states.before, states.after], index, 1)
            assert chunk[0] == 0 or self.states[states.before[index]] == own[chunk[0] - 1]
            self.states[states.after[index]] = own[-1]

    def _check_long(self, step, chunks, slots):
        flags = [False] * len(chunks) if step.long is None else step.long
        for flag, chunk, own in zip(flags, chunks, slots, strict=True):
            self.long[own[chunk]] = flag
        self.long[step.copy_to] = self.long[step.copy_from]
        for flag, own, end in zip(flags, slots, step.starts[1:], strict=True):
            assert (self.long[own] == flag).all()
            assert end - 1 not in step.outputs or flag == (len(own) > LONG_AFTER)


@pytest.fixture
def make_engine(monkeypatch):
    def make(kind, *, extra=200, step_tokens=8, use="job", movable=False, **options):
        monkeypatch.setattr(budget, "CPU", Budget(step_tokens, 4, beside_decode=3))
        shape = Shape(2, 1, 1, 1, 1, 3, 4096, **KINDS[kind])
        usual = {"pages": 200, "page_size": 2, "overlaps": False, "memory_tokens": 100}
        backend = CheckingBackend(shape, extra, **usual | options)
        settings = EngineSettings(use=use)
        return Engine(backend, shape, end_tokens=[], settings=settings, movable=movable)

    return make


def check_books(engine, kind):
    """Count the users afresh. Free ones and those in use must add up to all."""
    scheduler = engine._scheduler
    if kind == "window":
        pool = scheduler.windowed
        held = [page for s in scheduler.running for page in s.pages[s.passed :]]
        assert pool.users == {page: held.count(page) for page in held}
        ids = sorted([*(page.windowed_id for page in (*pool.users, *pool.idle)), *pool._freed])
        assert ids == list(range(len(ids))) and len(ids) <= pool.total
    if kind == "recurrent":
        cursors = scheduler._cursors
        assert cursors.keys() == set(scheduler.running)
        for snapshot in scheduler.snapshots:
            assert snapshot.users == sum(cursor.source is snapshot for cursor in cursors.values())
        used = [user.state for user in (*cursors.values(), *scheduler.snapshots)]
        assert sorted(used + scheduler.free_states) == list(range(engine.backend.extra))


@pytest.mark.parametrize("kind", KINDS)
def test_any_mix_of_arrivals_aborts_and_preemptions_matches_the_oracle(make_engine, kind):
    preemptions = right = cached = 0
    for seed in range(16):
        rng = random.Random(seed)
        engine = make_engine(
            kind,
            extra=rng.choice([1, 2, 5, 40] if kind == "recurrent" else [9, 12, 16, 200]),
            step_tokens=rng.choice([4, 7]),
            pages=rng.choice([14, 18, 200]),
            page_size=rng.choice([2, 2, 3]),
            memory_tokens=rng.choice([3, 100, 100, 100]),
            use=rng.choice(["job", "server"]),
            overlaps=rng.random() < 0.5,
        )
        requests, made = {}, 0
        for _ in range(5000):
            while made < 12 and rng.random() < 0.5:
                prompt = tuple(rng.choices([0, 1], [8, 1], k=rng.randint(1, 16)))
                sampling = Sampling(rng.randint(1, 8), temperature=1.0, n=rng.choice([1, 1, 3]))
                requests[made] = Request(made, prompt, sampling, row=made, client=made % 2)
                engine.add(requests[made])
                made += 1
            if requests and rng.random() < 0.03:
                engine.abort(requests.pop(rng.choice(list(requests))).id)
            for result in engine.step():
                expected = expected_samples(MODEL, requests.pop(result.id))
                assert [sample.token_ids for sample in result.samples] == expected, result.error
                right += 1
            check_books(engine, kind)
            if made == 12 and not engine.busy:
                break
        stats = engine.stats()
        assert not requests and stats.held_pages == 0
        preemptions += stats.preemptions
        cached += stats.cached_prompt_tokens
    assert min(preemptions, right, cached) > 10


def rows(prefix, tails):
    return [Request(i, (*prefix, *tail), Sampling(1)) for i, tail in enumerate(tails)]


@pytest.mark.parametrize("kind", ["window", "recurrent"])
def test_a_shared_prefix_is_computed_once(make_engine, kind):
    tails = [(first, *[2] * 20) for first in range(3)]
    results = results_of(make_engine(kind), rows([0, 1] * 10 + [0], tails))
    assert [result.computed_prompt_tokens for result in results] == [42, 21, 21]


@pytest.mark.parametrize("kind", ["window", "recurrent"])
def test_a_server_learns_where_prompts_part_from_those_that_came_before(make_engine, kind):
    engine = make_engine(kind, use="server")
    requests = rows([0, 1] * 10 + [0], [(first, *[2] * 20) for first in range(3)])
    computed = [results_of(engine, [request])[0].computed_prompt_tokens for request in requests]
    assert computed == [42, 42, 21]


def test_samples_of_a_recurrent_model_share_their_prompt(make_engine):
    request = Request(0, (0, 1) * 10, Sampling(3, temperature=1.0, n=3))
    assert results_of(make_engine("recurrent"), [request])[0].computed_prompt_tokens == 19 + 3


@pytest.mark.parametrize("states", [6, 40])
def test_later_rounds_on_a_recurrent_model_do_not_compute_the_row_again(make_engine, states):
    labels = ((0, 1, 0), (0, 1, 1), (1, 2), (2,))
    prompts = [(i // 3, i % 3, *[2] * 18) for i in range(9)]
    requests = [Request(i, p, labels=labels, exact_labels=True) for i, p in enumerate(prompts)]
    requests.append(Request(9, (2, 2, *[0] * 18), Sampling(2), prompt_logprobs=0))
    results = results_of(make_engine("recurrent", extra=states, step_tokens=200), requests)
    assert max(result.computed_prompt_tokens for result in results[:9]) == 20
    assert results[9].computed_prompt_tokens == 21
    expected = results_of(scripted_engine(MODEL, vocabulary=3), requests)
    assert [r.label_probs for r in results] == [r.label_probs for r in expected]


def test_a_long_sequence_takes_only_a_window_and_a_step_of_windowed_pages(make_engine):
    engine = make_engine("window", overlaps=True)
    assert results_of(engine, [Request(0, (0, 1) * 100, Sampling(100))])[0].error is None
    highest = max(step.windowed.page_tables.max() for step in engine.backend.steps)
    assert highest <= (WINDOW + 8) // 2


def test_pages_that_must_move_are_kept_whole_or_refused(make_engine):
    hold = Request(0, (0, 1) * 10, Sampling(1), hold=True)
    assert "cannot move" in results_of(make_engine("window"), [hold])[0].error
    assert make_engine("window", movable=True)._allotment.windowed_pages is None
    with pytest.raises(RefusedError, match="recurrent layers, so its prompts cannot move"):
        make_engine("recurrent", movable=True)


def test_a_split_cache_stays_within_its_limit_and_holds_longer_sequences():
    for most in (10, 10**6):
        split = split_cache(6000, page_bytes=60, windowed_bytes=50, most=most)
        assert 5990 < 10 * split.pages + 50 * split.windowed_pages <= 6000
        assert split.pages > 2 * 6000 // 60
