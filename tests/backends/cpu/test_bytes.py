"""What only 8-bit activations have: their cache, the head's remainders, and the exceptions."""

from dataclasses import replace

import numpy as np
import pytest
from support.kernels import Bench, attending, loaded, logits, mlp, step_of

from rowmill.backends.cpu import kernels, matrices
from rowmill.backends.cpu.replay import load_program
from rowmill.backends.step import Draw, Probe
from rowmill.backends.weights import Linear
from rowmill.models.synthetic import RandomWeights


@pytest.fixture(autouse=True)
def needs_bytes(isa):
    if not kernels.extension().byte_layout(isa)[0]:
        pytest.skip("this instruction set has no 8-bit product")


def error(network, source):
    exact, found = (
        logits(loaded(network, precision, source=source), network, [100])
        for precision in ("float32", "int8")
    )
    return (found - exact).std() / exact.std()


@pytest.mark.parametrize(("size", "cache"), [(64, "int8"), (128, "int8"), (80, "int16")])
def test_heads_of_whole_runs_get_a_cache_of_half_the_size(size, cache):
    narrow, wide = (loaded(attending(2, 1, size), precision) for precision in ("int8", "w8a16"))
    assert (narrow.caches, wide.caches) == ([cache], ["int16"])
    assert (narrow.page_bytes < 0.53 * wide.page_bytes) == (cache == "int8")


def test_a_norm_that_makes_keys_long_keeps_their_cache_in_16_bits():
    class LongKeys(RandomWeights):
        def gain(self, norm):
            return super().gain(norm) * np.float32(30 if norm.name == "k" else 1)

    network = attending(2, 1, 64, norms=True)
    assert loaded(network, "int8").caches == ["int8"]
    assert loaded(network, "int8", source=LongKeys(network)).caches == ["int16"]


def test_keys_travel_with_their_sign_and_no_offset():
    backend = loaded(attending(1, 1, 64), "int8")
    backend.run(step_of(range(16), []))
    keys = np.frombuffer(backend.read_pages([0], 16), np.int8)[: 16 * 64]
    # With an offset of 128, most would be near the ends.
    assert np.abs(keys.astype(int)).mean() < 60


class Ignored(RandomWeights):
    """A norm makes a few inputs huge, and the matrix after it does not read them."""

    def gain(self, norm):
        gain = super().gain(norm).copy()
        gain[::50] *= 3000 if norm.name == "norm" else 1
        return gain

    def rows(self, weight, start, stop):
        rows = super().rows(weight, start, stop).copy()
        if weight.name == "up":
            rows[:, ::50] = 0
        return rows


@pytest.mark.parametrize("width", [128, 90])
def test_a_matrix_that_would_suffer_keeps_16_bit_activations(monkeypatch, width):
    def formats(source):
        packed = loaded(network, "int8", source=source)._weights
        return {w.name: packed[w].format for w in network.weights if isinstance(w, Linear)}

    network = mlp(width, 200, "gelu_tanh", "rms")
    assert set(formats(RandomWeights(network)).values()) == {"w8a8"}
    assert formats(Ignored(network)) == {"up": "w8a16", "down": "w8a8", "head": "w8a8"}
    kept = error(network, Ignored(network))
    monkeypatch.setattr(matrices, "suffers", lambda *_: False)
    assert kept < 0.03 < 0.1 < error(network, Ignored(network))


@pytest.mark.parametrize("width", [40, 300])
def test_the_likeliest_tokens_get_the_heads_remainders(width):
    """What is left is the rounding of the input, which is as large as that of the weights."""

    class ExactInput(RandomWeights):
        def rows(self, weight, start, stop):
            return super().rows(weight, start, stop) * np.float32(weight is not network.tokens)

    network = Bench(width, vocabulary=3001, places=300)
    backend = loaded(network, "int8", source=ExactInput(network))
    exact = logits(loaded(network, "float32", source=ExactInput(network)), network, [300])
    sharp = logits(backend, network, [300])
    head = replace(backend._weights[network.head], remainders=None)
    backend._model = kernels.extension().Model(backend._isa, 1, network.shape, backend.caches, 1)
    load_program(backend._model, network, backend._weights | {network.head: head}, backend._terms)
    blunt = logits(backend, network, [300])
    top = np.argsort(exact)[:, -8:]
    after, before = (np.take_along_axis(x - exact, top, 1).std() for x in (sharp, blunt))
    assert after < 0.8 * before


def test_a_wide_probe_gets_the_logits_of_a_draw():
    backend = loaded(Bench(40, vocabulary=700), "int8")
    [choice] = backend.run(step_of([3], [Draw(alternatives=2)]))()
    first, second = choice.alternatives
    [scores] = backend.run(step_of([3], [Probe((first.token, second.token, *range(300)))]))()
    gap = scores.logits[0] - scores.logits[1]
    assert gap == pytest.approx(first.logprob - second.logprob, abs=1e-5)
