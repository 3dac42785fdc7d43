import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracle
from support.scripted import chaotic, results_of, scripted_engine

from rowmill.backends.step import Probe
from rowmill.engine import budget
from rowmill.engine.plan import Budget
from rowmill.engine.request import Request, Sampling
from rowmill.engine.scoring import PRUNING_ERROR
from rowmill.text.prompts import PromptEncoder

PROMPT = (0, 1, 2, 1, 0)


@cache
def peaked(adapter, tokens):
    return (3 * chaotic(5)(adapter, tokens)).astype(np.float32).astype(np.float64)


def brute_force(model, request):
    """The chance that each label is the longest that the answer begins with."""

    def begins(label):
        masses = [np.exp(model(0, request.prompt + label[:at])) for at in range(len(label))]
        return math.prod(
            mass[token] / mass.sum() for mass, token in zip(masses, label, strict=True)
        )

    chances = {}
    for label in sorted(request.labels, key=len, reverse=True):
        longer = sum(chance for other, chance in chances.items() if other[: len(label)] == label)
        chances[label] = begins(label) - longer
    return np.array([chances[label] for label in request.labels])


def expected_probs(model, request):
    weights = brute_force(model, request) * np.exp(request.label_bias or 0)
    return weights / weights.sum()


def score(engine, labels, **fields):
    return results_of(engine, [Request(0, PROMPT, labels=labels, **fields)])[0]


@st.composite
def label_requests(draw):
    label = st.lists(st.integers(0, 2), min_size=1, max_size=5).map(tuple)
    labels = tuple(draw(st.lists(label, min_size=1, max_size=9, unique=True)))
    bias = draw(st.just(()) | st.tuples(*[st.floats(-9, 9)] * len(labels)))
    prompt = tuple(draw(st.lists(st.integers(0, 1), min_size=1, max_size=5)))
    return Request(0, prompt, labels=labels, label_bias=bias)


@given(label_requests())
def test_a_label_scores_its_whole_text_exactly_or_within_the_pruning_error(request):
    engine = scripted_engine(peaked, vocabulary=5)
    pruned, exact = results_of(engine, [request, replace(request, id=1, exact_labels=True)])
    expected = expected_probs(peaked, request)
    assert exact.label_probs == pytest.approx(expected, rel=1e-5)
    assert exact.label_mass == pytest.approx(brute_force(peaked, request).sum(), rel=1e-5)
    assert pruned.label_probs == pytest.approx(expected, abs=PRUNING_ERROR)
    assert pruned.label_mass is None
    assert np.exp(pruned.label_scores) == pytest.approx(pruned.label_probs)


@settings(max_examples=20)
@given(
    st.lists(label_requests(), min_size=3, max_size=5), st.sampled_from([2, 3, 64]), st.booleans()
)
def test_neighbours_chunks_and_a_tight_cache_change_no_score(monkeypatch, some, tokens, overlaps):
    requests = [replace(request, id=index) for index, request in enumerate(some)]
    alone = [results_of(scripted_engine(peaked, vocabulary=5), [r])[0] for r in requests]
    with monkeypatch.context() as patch:
        patch.setattr(budget, "CPU", Budget(tokens, sequences=min(tokens, 4)))
        engine = scripted_engine(peaked, vocabulary=5, pages=9, overlaps=overlaps)
    talker = Request(9, PROMPT, Sampling(12, temperature=1.0))
    *together, talked = results_of(engine, [talker, *requests])
    assert [r.label_scores for r in together] == [r.label_scores for r in alone]
    assert talked.samples == results_of(scripted_engine(peaked, vocabulary=5), [talker])[0].samples
    assert engine.stats().held_pages == 0


def test_labels_of_one_token_take_one_pass_and_only_their_logits():
    engine = scripted_engine(peaked, vocabulary=5)
    result = score(engine, ((2,), (0,)))
    (step,) = engine.backend.steps
    assert (step.tokens.tolist(), step.queries) == (list(PROMPT), (Probe((2, 0)),))
    logits = peaked(0, PROMPT)[[2, 0]]
    mass = [math.exp(logit - max(logits)) for logit in logits]
    assert result.label_probs == tuple(share / math.fsum(mass) for share in mass)


def test_common_tokens_are_computed_once_and_the_rest_in_one_more_step():
    engine = scripted_engine(lambda *_: np.zeros(5), vocabulary=5)
    score(engine, ((4, 4, 0, 1, 2, 3), (4, 4, 1, 2), (4, 4, 2)))
    first, second = engine.backend.steps
    assert (first.tokens.tolist(), first.queries) == ([*PROMPT, 4, 4], (Probe((0, 1, 2)),))
    assert sorted(second.tokens.tolist()) == [0, 1, 1, 2]


@pytest.mark.parametrize(
    ("fields", "steps"), [({}, 1), ({"exact_labels": True}, 2), ({"label_bias": (0, 995)}, 2)]
)
def test_a_hopeless_label_is_pruned_unless_it_is_biased_or_exactness_is_asked(fields, steps):
    engine = scripted_engine(lambda *_: np.array([0, -1000, 0, 0, 0]), vocabulary=5)
    result = score(engine, ((0,), (1, 2, 3)), **fields)
    assert len(engine.backend.steps) == steps
    assert -1010 < result.label_scores[1] < -5


def test_a_pruned_label_is_opened_once_the_favourite_turns_out_unlikely():
    def model(adapter, tokens):
        return np.array([0, -9, -30, 0, 0] if tokens == PROMPT else [0, 0, -30, 0, 0])

    result = score(scripted_engine(model, vocabulary=5), ((0, 2), (1, 3)))
    assert result.label_scores[0] == pytest.approx(-21, abs=1e-3)


def test_a_label_that_begins_another_keeps_a_finite_score_when_the_other_is_certain():
    engine = scripted_engine(lambda *_: np.array([0, 900, 0, 0, 0]), vocabulary=5)
    assert score(engine, ((1,), (1, 1))).label_scores == pytest.approx([-13.8, 0], abs=0.1)


@pytest.mark.parametrize(
    ("bias", "message"), [((1.0,), "2 labels got 1 biases"), ((0, math.nan), "must be a number")]
)
def test_a_bad_bias_is_an_error(bias, message):
    engine = scripted_engine(peaked, vocabulary=5)
    assert message in score(engine, ((1,), (2,)), label_bias=bias).error


def test_each_backend_matches_transformers(tiny_model, backend_name):
    theirs = oracle.transformers_model(tiny_model).requires_grad_(False)

    def model(adapter, tokens):
        return theirs(torch.tensor([tokens])).logits[0, -1].double().numpy()

    labels = ((7,), (7, 8), (9, 4, 300, 5), (9, 4, 6))
    request = Request(0, oracle.prompt(14), labels=labels, exact_labels=True)
    with oracle.open_engine(tiny_model, backend_name) as engine:
        result, _ = results_of(engine, [request, Request(1, (3, 4), Sampling(4))])
    chances = brute_force(model, request)
    assert result.label_scores == pytest.approx(np.log(chances / chances.sum()), abs=1e-3)
    assert result.label_mass == pytest.approx(chances.sum(), rel=1e-3)


def test_a_label_does_not_win_for_its_first_word(smol):
    with oracle.open_engine(smol, "cpu", "int8") as engine:
        encoder = PromptEncoder(engine.tokenizer)
        asked = "Review: Best kettle I ever had. Is it Positive, Negative or I cannot tell?"
        labels = encoder.label_ids(["Positive", "Negative", "I cannot tell"])
        (result,) = results_of(engine, [Request(0, encoder.encode(asked).ids, labels=labels)])
    assert result.label_probs == pytest.approx([0.85, 0.12, 0.03], abs=0.04)
