import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.scripted import chaotic, results_of, scripted_engine

from rowmill.engine.request import Request

MODEL = chaotic(5)
ENDS = (3, 4)
PROMPT = (0, 1, 2, 1, 0)


def confined(label, labels):
    """The chance that decoding writes `label`, when it may spell nothing but the labels."""
    chance = 1.0
    for length in range(len(label) + 1):
        path = label[:length]
        allowed = {other[length] for other in labels if other[:length] == path != other}
        allowed |= set(ENDS if path in labels else ())
        mass = np.exp(MODEL(0, PROMPT + path))
        taken = list(label[length : length + 1] or ENDS)
        chance *= mass[taken].sum() / mass[list(allowed)].sum()
    return chance


def score(engine, labels):
    return results_of(engine, [Request(0, PROMPT, labels=labels)])[0]


label_lists = st.lists(
    st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple),
    min_size=1,
    max_size=6,
    unique=True,
).map(tuple)


@given(label_lists)
def test_a_label_scores_its_chance_under_confined_decoding_cold_and_cached(labels):
    engine = scripted_engine(MODEL, vocabulary=5, end_tokens=ENDS, use="server")
    cold = score(engine, labels).label_probs
    assert cold == pytest.approx([confined(label, labels) for label in labels], rel=1e-5)
    assert sum(cold) == pytest.approx(1)
    assert score(engine, labels).label_probs == cold


def test_labels_whose_first_tokens_differ_take_one_pass_and_only_their_logits():
    engine = scripted_engine(MODEL, vocabulary=5, end_tokens=ENDS)
    score(engine, ((2, 1, 1), (0, 2)))
    (step,) = engine.backend.steps
    assert step.tokens.tolist() == list(PROMPT)
    assert [query.tokens for query in step.queries] == [(0, 2)]


def test_a_label_that_starts_another_needs_an_end_token():
    assert "no end token" in score(scripted_engine(MODEL, vocabulary=5), ((1,), (1, 2))).error
