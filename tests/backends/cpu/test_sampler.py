"""The C++ sampler against backends.sampling, on the same logits."""

import math

import numpy as np
import pytest
from support.kernels import Bench, ints, loaded, step_of

from rowmill.backends.sampling import choose
from rowmill.backends.step import Draw, Edits, Probe
from rowmill.models.synthetic import RandomWeights

NO_FLOATS = np.zeros(0, np.float32)


class Tied(RandomWeights):
    """A head of only five different rows."""

    def rows(self, weight, start, stop):
        return super().rows(weight, 0, 5)[np.arange(start, stop) % 5]


def drawn(vocabulary, draws, weights=RandomWeights):
    network = Bench(16, vocabulary=vocabulary)
    backend = loaded(network, "float32", source=weights(network))
    (scores,) = backend.run(step_of([1], [Probe(tuple(range(vocabulary)))]))()
    return np.array(scores.logits, np.float32), backend.run(step_of([1] * len(draws), draws))()


def assert_same_choices(vocabulary, draws, weights=RandomWeights):
    logits, found = drawn(vocabulary, draws, weights)
    for draw, choice in zip(draws, found, strict=True):
        expected = choose(logits, draw)
        assert choice.token == expected.token, draw
        assert choice.logprob == pytest.approx(expected.logprob, abs=1e-5)
        assert [c.token for c in choice.alternatives] == [c.token for c in expected.alternatives]
        assert [c.logprob for c in choice.alternatives] == pytest.approx(
            [c.logprob for c in expected.alternatives], abs=1e-5
        )


@pytest.mark.parametrize("vocabulary", [2, 15, 17, 1025, 5003])
@pytest.mark.parametrize("weights", [RandomWeights, Tied])
def test_every_setting_picks_the_references_token(isa, vocabulary, weights):
    random = np.random.default_rng(vocabulary)
    draws = [
        Draw(temperature, top_k, top_p, random.random(), 3 * (top_k == 1), min_p=min_p)
        for temperature in (0, 1e-300, 0.3, 1, 2.5)
        for top_k in (0, 1, 7, 900, 10**30)
        for top_p, min_p in ((0, 0), (0.37, 0), (0.93, 0), (1, 0), (0.6, 0.2), (1, 1))
    ]
    assert_same_choices(vocabulary, draws, weights)


def test_the_ends_of_the_uniform_pick_the_first_and_last_tokens_that_pass(isa):
    assert_same_choices(3000, [Draw(1, 20, 1, uniform) for uniform in (0, 1 - 2**-53)])


def test_penalties_biases_and_masks_pick_the_references_token(isa):
    random, draws = np.random.default_rng(0), []
    for index in range(40):
        mask = random.integers(-(2**31), 2**31, 32) * (random.random(32) < 0.5)
        mask[3] = -1
        edits = Edits(
            penalised=ints(random.permutation(1001)[:500]),
            penalty=1.7,
            biased=ints(random.permutation(1001)[:3]),
            bias=np.array([4, -1, -np.inf], np.float32),
            allowed=ints(mask) if index % 4 < 2 else None,
        )
        draws.append(Draw(index % 2, 0, 0.9, random.random(), 2, edits))
    assert_same_choices(1001, draws)


def test_a_mask_that_allows_nothing_is_reported(isa):
    _, (choice,) = drawn(40, [Draw(edits=Edits(ints([]), 1, ints([]), NO_FLOATS, ints([0, 0])))])
    assert choice.logprob == -math.inf


def test_one_logit_that_is_not_a_number_is_reported(isa):
    class Damaged(RandomWeights):
        def rows(self, weight, start, stop):
            rows = super().rows(weight, start, stop)
            rows[20] = np.nan
            return rows

    _, choices = drawn(100, [Draw(), Draw(1, 5, 0.5, 0.5)], Damaged)
    assert all(math.isnan(choice.logprob) for choice in choices)
