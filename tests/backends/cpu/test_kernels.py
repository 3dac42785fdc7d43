"""Each kernel against the reference backend, on every instruction set that this processor has."""

from dataclasses import replace

import numpy as np
import pytest
from support.kernels import Bench, attending, ints, loaded, logits, mlp, random_adapter, step_of

from rowmill.backends.cpu import footprint, limits
from rowmill.backends.cpu.backend import CpuBackend
from rowmill.backends.reference import ReferenceBackend
from rowmill.backends.step import Probe
from rowmill.backends.weights import Attention, Linear, Part
from rowmill.errors import RefusedError
from rowmill.models.synthetic import RandomWeights

# The mean row's error, as a share of its logits' spread. Rounding a uniform weight to int8 errs
# by 0.4%, and each of up to five matrices adds as much. Sharp attention magnifies it in a few rows.
# 8-bit activations add as much again.
TOLERANCE = {"float32": 1e-5, "w8a16": 0.015, "int8": 0.03}


def assert_matches_reference(network, precision, chunks, adapters=({},)):
    reference = ReferenceBackend()
    reference.load(network, RandomWeights(network), adapters)
    expected = logits(reference, network, chunks, len(adapters) - 1)
    found = logits(
        loaded(network, precision, adapters=adapters), network, chunks, len(adapters) - 1
    )
    errors = (found - expected).std(axis=1) / expected.std(axis=1)
    assert errors.mean() < TOLERANCE[precision]
    assert errors.max() < 6 * TOLERANCE[precision]


def test_a_setting_forces_the_instruction_set(isa):
    has_bytes = any(name in isa for name in ("vnni", "dot", "i8mm"))
    arithmetic = " with 8-bit activations" if has_bytes else ""
    assert CpuBackend("int8", 1).description == f"cpu ({isa}, int8{arithmetic})"
    assert CpuBackend("w8a16", 1).description == f"cpu ({isa}, w8a16)"


def test_an_instruction_set_that_is_not_here_is_refused(monkeypatch):
    monkeypatch.setenv("ROWMILL_ISA", "mmx")
    with pytest.raises(RefusedError, match=r"ROWMILL_ISA is 'mmx'.*portable"):
        CpuBackend("int8", 1)


@pytest.mark.parametrize("width", [7, 64, 257, 600])
def test_embeddings_and_the_head_match_the_reference(isa, precision, width):
    assert_matches_reference(Bench(width, places=80), precision, [1, 70])


@pytest.mark.parametrize(
    ("width", "inner", "activation", "norm"),
    [
        (9, 17, "none", None),
        (33, 47, "swiglu", "rms"),
        (64, 128, "gelu_tanh", "layer"),
        (290, 531, "swiglu", "rms"),
        (515, 97, "gelu_tanh", "layer"),
    ],
)
def test_norms_products_and_activations_match_the_reference(
    isa, precision, width, inner, activation, norm
):
    every_tile_height = [*range(1, 14), 25, 193]
    assert_matches_reference(mlp(width, inner, activation, norm), precision, every_tile_height)


@pytest.mark.parametrize("rank", [1, 9, 200])
@pytest.mark.parametrize("targets", [("gate", "up", "down"), ("up", "head")])
def test_unmerged_adapters_match_the_reference(isa, precision, rank, targets):
    network = mlp(40, 75, "swiglu", "rms")
    adapter = random_adapter(network, rank, rank, targets)
    assert_matches_reference(network, precision, [1, 30], adapters=[{}, adapter])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "options"),
    [
        (1, 1, 2, {}),
        (5, 5, 10, {"rope": False}),
        (9, 3, 64, {}),
        (7, 1, 38, {"norms": True}),
        (2, 1, 80, {}),
        (4, 2, 128, {"norms": True}),
    ],
)
def test_attention_across_pages_and_blocks_matches_the_reference(
    isa, precision, heads, kv_heads, size, options
):
    network = attending(heads, kv_heads, size, **options)
    assert_matches_reference(network, precision, [1, 14, 1, 1, 46, 1, 1, 135, 2, 70])


class Spiked(RandomWeights):
    """Qwen2's keys and queries have biases in the hundreds, and scores in the thousands."""

    def bias(self, weight):
        bias = super().bias(weight)
        bias[[31, 64 + 31]] = 150
        return bias


def test_attention_survives_scores_that_would_overflow_16_bits(isa):
    network = attending(1, 1, 64, rope=False)
    exact, rounded = (
        logits(loaded(network, precision, source=Spiked(network)), network, [200])
        for precision in ("float32", "int8")
    )
    assert (rounded - exact).std() < 0.15 * exact.std()
    assert loaded(network, "int8", source=Spiked(network)).caches == ["int16"]


def test_attention_follows_scores_that_grow_with_position(isa, precision):
    """The running sums must be rescaled whenever a later block dwarfs the earlier ones."""

    attention = Attention(0, 1, 1, 2, 1.0)
    out = Linear((Part("out", 6),), 2)
    network = Bench(
        6,
        lambda ops, x: ops.linear(ops.attend(x, attention), out),
        [out],
        attention=attention,
        places=400,
    )
    places = np.arange(400, dtype=np.float32)

    class Ramp(RandomWeights):
        def rows(self, weight, start, stop):
            if weight is network.positions:  # the query, the key and the value
                columns = [places * 0 + 4, places * 0, places / 8, places * 0]
                return np.stack([*columns, np.cos(places), np.sin(places)], axis=1)
            return super().rows(weight, start, stop) * np.float32(weight is not network.tokens)

    reference = ReferenceBackend()
    reference.load(network, Ramp(network))
    expected = logits(reference, network, [400])
    found = logits(loaded(network, precision, source=Ramp(network)), network, [400])
    assert np.abs(found - expected).max() < 20 * TOLERANCE[precision]


def test_a_few_labels_are_scored_with_unrounded_rows_of_the_head(isa):
    class CoarseHead(RandomWeights):
        def rows(self, weight, start, stop):
            rows = super().rows(weight, start, stop)
            return rows * np.float32(weight is not network.tokens)  # positions are not rounded

    def errors(tokens):
        found, expected = (
            loaded(network, precision, source=CoarseHead(network)).run(
                step_of([3], [Probe(tokens)])
            )
            for precision in ("int8", "float32")
        )
        return np.std(np.subtract(found()[0].logits, expected()[0].logits))

    network = Bench(40, vocabulary=333, places=1)
    assert errors((332, 5, 100, 101, 200)) < 2e-4 < 1e-3 < errors(tuple(range(333)))


@pytest.mark.parametrize("size", [24, 64])
def test_pages_move_between_backends_with_nothing_of_earlier_tenants(isa, precision, size):
    network, probe = attending(4, 2, size), [Probe((1, 2, 3))]
    used, fresh, other = (loaded(network, precision) for _ in range(3))
    used.run(step_of([9] * 40, []))
    for backend in (used, fresh):
        backend.run(step_of(range(21), []))
    data = used.read_pages([0, 7], 21)
    assert data == fresh.read_pages([0, 7], 21)
    assert len(data) == 2 * footprint.page_bytes(network.shape, precision)
    other.write_pages([0, 7], data)
    assert other.run(step_of([4], probe, 21))() == used.run(step_of([4], probe, 21))()


@pytest.mark.parametrize("size", [16, 64])
def test_a_row_that_overflows_does_not_harm_the_next_tenant_of_its_page(isa, precision, size):
    network, probe = attending(2, 1, size, places=20), [Probe((1, 2, 3))]

    class OneBadToken(RandomWeights):
        def rows(self, weight, start, stop):
            rows = super().rows(weight, start, stop)
            if weight is network.positions:
                rows[5] = np.nan
            return rows

    used, fresh = (loaded(network, precision, source=OneBadToken(network)) for _ in range(2))
    assert np.isnan(used.run(step_of([1] * 6, probe))()[0].logits).all()
    assert used.run(step_of([1, 2], probe))() == fresh.run(step_of([1, 2], probe))()


@pytest.mark.parametrize(
    "damage",
    [
        {"tokens": ints([45])},
        {"positions": ints([16])},
        {"page_tables": ints([[-1]])},
        {"adapters": ints([1])},
        {"outputs": ints([1])},
        {"starts": ints([0, 2])},
        {"copy_from": ints([-1]), "copy_to": ints([0])},
        {"queries": (Probe((45,)),)},
        {"queries": ()},
    ],
    ids=lambda damage: next(iter(damage)),
)
def test_a_step_that_points_outside_memory_is_an_error(damage):
    with pytest.raises((ValueError, IndexError)):
        loaded(Bench(8), "int8").run(replace(step_of([1], [Probe((0,))]), **damage))


def test_a_narrow_matrix_gives_every_thread_a_task():
    """Its columns alone make 6 tasks."""
    backend = loaded(mlp(192, 192, "none", None), "w8a16", threads=16)
    backend.run(step_of([1] * 128, []))  # the first also takes the cache's memory
    before, _, after = backend.sharing(), backend.run(step_of([1] * 128, [])), backend.sharing()
    assert after.barriers - before.barriers == 5 and after.thin == before.thin


def test_rounding_a_few_rows_gives_every_thread_a_task():
    backend = loaded(mlp(512, 512, "none", None), "w8a16", threads=16)
    backend.run(step_of([1] * 64, []))
    before, _, after = backend.sharing(), backend.run(step_of([1] * 64, [])), backend.sharing()
    assert after.barriers > before.barriers and after.thin == before.thin


def test_every_limit_is_measured():
    assert all(1e6 < rate < 1e15 for rate in vars(limits.measure("int8", 1)).values())
