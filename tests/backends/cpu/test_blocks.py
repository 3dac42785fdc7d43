"""Matrices of 2 to 8 bits: a GGUF file's own blocks, and those of --precision int4."""

from dataclasses import replace

import numpy as np
import pytest
from support.blocks import RandomBlocks, dequantised, random_blocks, with_extreme_codes
from support.kernels import Bench, ints, loaded, step_of

from rowmill.backends.cpu import footprint, kernels
from rowmill.backends.cpu.contents import Contents
from rowmill.backends.cpu.narrowing import choose_panels
from rowmill.backends.cpu.packed import pack_in_memory
from rowmill.backends.cpu.panels import LAYOUTS, Panels, RowBand
from rowmill.backends.reference import ReferenceBackend
from rowmill.backends.step import Probe, Span
from rowmill.backends.weights import Expert, Experts, Linear, LowRank, Norm, Part
from rowmill.models.architectures import build_network
from rowmill.models.shapes import KNOWN_CONFIGS
from rowmill.models.synthetic import RandomWeights

VOCABULARY = 300  # too many for a probe to take its rows from the checkpoint


def logits(backend, chunks, adapter=0, vocabulary=VOCABULARY):
    probe, rows, start = Probe(tuple(range(vocabulary))), [], 0
    for count in chunks:
        step = step_of(range(start, start + count), [probe] * count, start)
        rows += [own.logits for own in backend.run(replace(step, adapters=ints([adapter])))()]
        start += count
    return np.array(rows, np.float32)


def error(network, source, precision, chunks=(1, 17), adapters=({},)):
    """As a share of the logits' spread. Rounding activations to int8 costs 0.5% for each matrix."""
    reference = ReferenceBackend()
    reference.load(network, source, adapters)
    found = logits(loaded(network, precision, 2, source, adapters), chunks, len(adapters) - 1)
    expected = logits(reference, chunks, len(adapters) - 1)
    return ((found - expected).std(axis=1) / expected.std(axis=1)).max()


def mlp(width, inner, parts=()):
    up = Linear((Part("gate", inner), Part("up", inner)), width, bias=True, activation="swiglu")
    down = Linear(tuple(parts) or (Part("down", width),), inner)
    norm = Norm("norm", width, 1e-5)

    def body(ops, x):
        return ops.linear(ops.linear(x, up, norm=norm), down, add=x)

    return Bench(width, body, [up, down, norm], vocabulary=VOCABULARY)


class WholeInputs(RandomBlocks):
    """Positions give the head whole numbers, with 127 in every 32, which int8 holds exactly."""

    def __init__(self, network, kind):
        super().__init__(network, {None: kind})
        self._network, width = network, network.tokens.width
        signs = np.random.default_rng(0).choice([-1, 1], (network.positions.rows, width))
        self.inputs = signs * np.where(np.arange(width) % 32, np.arange(width) % 127, 127)
        self.inputs[0], self.inputs[1] = 127, -127  # with the extreme codes, the largest sums
        self.head = with_extreme_codes(random_blocks(kind, VOCABULARY, width), kind)

    def data(self, weight):
        yield self._kinds[None], self.head

    def stored(self, weight):
        if weight is not self._network.head:
            return None
        # Q8_0 is kept only beside a narrower type, here one of no rows.
        (run,) = super().stored(weight)
        return run, replace(run, type="Q4_0", rows=0)

    def rows(self, weight, start, stop):
        if weight is self._network.tokens:
            return np.zeros((stop - start, weight.width), np.float32)
        return self.inputs[start:stop].astype(np.float32)

    def gain(self, norm):
        return np.full(norm.size, 2.0**30, np.float32)


@pytest.mark.parametrize("kind", LAYOUTS)
def test_each_type_multiplies_by_the_values_that_gguf_reads(isa, kind):
    width = 512 if kind.endswith(("_K", "_XS")) else 416
    network = Bench(width, vocabulary=VOCABULARY, places=20)
    network.final_norm = Norm("final", width, 2.0**60)  # so it only divides by a power of two
    network.weights = (*network.weights[:2], network.final_norm, network.head)
    source = WholeInputs(network, kind)
    backend = loaded(network, "stored", 2, source)
    assert f"{kind} as stored" in backend.description or f"{kind} and" in backend.description
    weights = dequantised(source.head, kind).astype(np.float64)
    inputs = source.inputs
    together = logits(backend, [20])
    assert (
        np.abs(together - inputs @ weights.T) <= 2e-6 * np.abs(inputs) @ np.abs(weights).T
    ).all()
    assert (logits(backend, [1, 1, 2, 3, 5]) == together[:12]).all()


@pytest.mark.parametrize("kind", [kind for kind in LAYOUTS if kind != "Q8_0"])
def test_a_tied_table_keeps_its_values_and_is_stored_once(kind):
    network = Bench(256, vocabulary=VOCABULARY)
    head = replace(network.head, tied=network.tokens)
    network.weights, network.head = (*network.weights[:-1], head), head
    source = RandomBlocks(network, {None: kind}, scale=3)
    assert error(network, source, "stored") < 0.01
    ((_, data),) = source.data(head)
    size = footprint.weights_bytes(network, "stored", source) - 3 * 4 * 256  # a gain, and two more
    assert 1 <= size / 320 / data.shape[1] < (1.25 if kind == "Q2_K" else 1.06)


@pytest.mark.parametrize(
    "kinds",
    [
        {None: "Q4_K", "up": "Q6_K", "k": "Q5_0", "v": "Q8_0", "head": "Q6_K"},
        {None: "IQ4_XS", "gate": "TQ2_0", "v": "MXFP4", "head": "Q8_0"},
    ],
)
def test_parts_of_different_types_share_a_matrix(isa, kinds):
    parts = [Part("q", 136), Part("k", 56), Part("v", 64)]  # the first two meet inside a panel
    network = mlp(256, 512, parts)
    source = RandomBlocks(network, kinds, scale=1.5)
    assert error(network, source, "stored") < 0.03
    backend = loaded(network, "stored", 3, source)
    assert (logits(backend, [1, 4, 13]) == logits(loaded(network, "stored", 1, source), [18])).all()


def test_a_step_of_many_rows_gives_the_bits_of_one(isa):
    network = mlp(72, 300)
    many = logits(loaded(network, "int4", 2), [200], vocabulary=40)
    assert (many[:9] == logits(loaded(network, "int4", 1), [1] * 9, vocabulary=40)).all()
    assert (many == logits(loaded(network, "int4", 3), [14, 186], vocabulary=40)).all()


def test_an_unmerged_adapter_is_added_to_blocks():
    network, random = mlp(256, 256), np.random.default_rng(0)
    adapter = {
        name: LowRank(*(random.normal(0, 0.15, s).astype(np.float32) for s in ((4, 256), (n, 4))))
        for name, n in (("up", 256), ("down", 256), ("head", VOCABULARY))
    }
    source = RandomBlocks(network, {None: "Q4_K"})
    assert error(network, source, "stored", adapters=[{}, adapter]) < 0.03


def test_each_expert_has_its_own_blocks():
    def expert(index):
        up = Linear((Part(f"gate{index}", 64), Part(f"up{index}", 64)), 96, activation="swiglu")
        return Expert(up, Linear((Part(f"down{index}", 96),), 64))

    experts = Experts(Linear((Part("router", 3),), 96), tuple(map(expert, range(3))), 2)
    norm = Norm("norm", 96, 1e-5)
    network = Bench(
        96,
        lambda ops, x: ops.route(x, experts, norm=norm, add=x),
        [norm, *experts.weights],
        vocabulary=VOCABULARY,
    )
    kinds = {None: "MXFP4", "gate1": "Q5_1", "up2": "Q8_0", "tokens": "Q4_0"}
    source = RandomBlocks(network, kinds)
    assert error(network, source, "stored") < 0.03
    assert experts.router not in choose_panels(network, "int4", source)


@pytest.mark.parametrize(("width", "inner", "worst"), [(41, 17, 0.3), (290, 531, 0.2)])
def test_int4_is_near_the_weights(isa, width, inner, worst):
    network = mlp(width, inner)
    assert error(network, RandomWeights(network), "int4") < worst


def test_every_instruction_set_packs_int4_alike(monkeypatch):
    network, packed = mlp(40, 50), set()
    for isa in kernels.extension().instruction_sets():
        monkeypatch.setenv("ROWMILL_ISA", isa)
        views = pack_in_memory(Contents(network, "int4", tied=False), RandomWeights(network))
        packed.add(b"".join(v.blocks.tobytes() for v in views.values() if hasattr(v, "blocks")))
    assert len(packed) == 1


def test_the_search_rounds_better_than_a_grid_from_end_to_end():
    class Normal(RandomWeights):
        table = np.random.default_rng(0).normal(0, 1e-3, (VOCABULARY, 256)).astype(np.float32)

        def rows(self, weight, start, stop):
            return self.table[start:stop]

    def tapped(ops, x):
        ops.tap(x, 1)
        return x

    network = Bench(256, tapped, vocabulary=VOCABULARY)
    backend = loaded(network, "int4", 1, Normal(network))
    spans = [Span(token, token + 1, (1,), np.zeros((1, 256))) for token in range(64)]
    found = np.array(
        [p.last[0] for p in backend.run(replace(step_of(range(64), []), spans=spans))()]
    )
    weights = Normal.table[:64].reshape(-1, 32)
    low, step = weights.min(axis=1, keepdims=True), np.ptp(weights, axis=1, keepdims=True) / 15
    plain = np.rint((weights - low) / step) * step + low
    assert (found.reshape(-1, 32) - weights).var() < 0.88 * (plain - weights).var()


def test_int4_keeps_the_sensitive_matrices_wider():
    network = build_network(KNOWN_CONFIGS["Llama-3.1-8B"])
    chosen = {weight.name: own for weight, own in choose_panels(network, "int4", None).items()}
    qkv = Panels((RowBand(4096, "Q4_K"), RowBand(2048, "Q6_K")), 4096)
    assert chosen["model.layers.3.self_attn.q_proj"] == qkv
    assert chosen["model.layers.3.mlp.down_proj"].bands == (RowBand(4096, "Q5_K"),)
    assert chosen["lm_head"].bands == (RowBand(128_256, "Q6_K"),)
    assert 4.9e9 < footprint.weights_bytes(network, "int4") < 5.2e9


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_shows_in_the_logits(isa, bad):
    class Spoiled(RandomWeights):
        def bias(self, weight):
            return np.where(np.arange(weight.outputs) == 70, bad, 0).astype(np.float32)

    network = mlp(40, 50)
    assert not np.isfinite(logits(loaded(network, "int4", 1, Spoiled(network)), [1, 2])).any()
