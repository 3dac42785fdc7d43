from contextlib import closing

import pytest
from support.checkpoints import TINY_LLAMA

from rowmill.engine.allotment import Allotment
from rowmill.engine.request import Request, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import load_native
from rowmill.models.architectures import build_network
from rowmill.models.shapes import KNOWN_CONFIGS
from rowmill.planning.capacity import named_site
from rowmill.planning.cost import CostModel
from rowmill.planning.hardware import GPUS, at_peak
from rowmill.planning.measuring import measure_rates
from rowmill.planning.sizing import Replica
from rowmill.planning.subject import settled
from rowmill.planning.workload import PromptSpan, Workload, spans_of, waves

A40 = GPUS["A40"]
QWEN = named_site(build_network(KNOWN_CONFIGS["Qwen2-7B"]), EngineSettings(), A40).replica
MATRICES = 7.07e9  # Qwen2-7B's parameters without its embedding


def phases(*spans, pages=10**9, floor=True):
    model = CostModel(QWEN, A40.rates, floor=floor)
    return model.of(waves(Workload(spans), QWEN.network.shape, QWEN.budget, Allotment(pages)))


def test_one_sample_costs_a_read_of_the_weights_for_each_token():
    decode = phases(PromptSpan(16, 101)).decode
    assert decode.bound == "bandwidth"
    assert decode.seconds == pytest.approx(100 * 2 * MATRICES / 696e9, rel=0.01)


def test_a_long_prompt_costs_the_arithmetic_of_its_matrices_and_its_attention():
    prefill = phases(PromptSpan(24_000, 1)).prefill
    layer = (MATRICES - 152_064 * 3584) / 28
    ops = 27 * (2 * layer * 24_000 + 4 * 3584 * 24_000**2 / 2)
    assert prefill.bound == "compute"
    assert prefill.seconds == pytest.approx(ops / 150e12, rel=0.01)


def test_samples_share_their_prompt_and_different_prompts_do_not():
    one, samples = phases(PromptSpan(2048, 64)), phases(PromptSpan(2048, 64, samples=64))
    distinct = phases(*[PromptSpan(2048, 64)] * 64)
    assert samples.whole.seconds < 1.1 * one.whole.seconds
    assert distinct.prefill.seconds > 60 * one.prefill.seconds
    assert distinct.decode.bytes > 1.4 * samples.decode.bytes
    assert phases(PromptSpan(2048, 64, samples=512)).decode.bound == "compute"


@pytest.mark.parametrize(("samples", "excess"), [(1, 1.0), (215, 2**0.5)])
def test_an_estimate_exceeds_the_floor_where_reading_and_computing_are_equal(samples, excess):
    span = PromptSpan(16, 9, samples)
    ratio = phases(span, floor=False).decode.seconds / phases(span).decode.seconds
    assert ratio == pytest.approx(excess, rel=0.02)


def test_a_small_cache_means_fewer_rows_at_once_and_so_more_time():
    rows = [PromptSpan(100, 60)] * 64
    assert phases(*rows, pages=80).decode.seconds > 7 * phases(*rows).decode.seconds


@pytest.mark.parametrize("n", [1, 5])
def test_tokens_and_pages_are_those_of_a_real_engine(n, tiny_model):
    stem = tuple(range(3, 73))
    prompts = [(*stem[:cut], *[100 + cut] * 21) for cut in (0, 16, 41, 70)]
    sampling = Sampling(21, temperature=1.0, n=n, ignore_eos=True)
    requests = [Request(i, ids, sampling) for i, ids in enumerate(sorted(prompts))]
    settings = settled(EngineSettings(str(tiny_model), threads=1))
    held = 0
    with closing(load_native(settings)) as engine:
        for request in requests:
            engine.add(request)
        while engine.busy:
            engine.step()
            held = max(held, engine.stats().held_pages)
        computed, page_bytes = engine.stats().computed_prompt_tokens, engine.backend.page_bytes
    replica = Replica(build_network(TINY_LLAMA), settings)
    (wave,) = waves(Workload(spans_of(requests)), replica.network.shape, replica.budget)
    assert (wave.computed, replica.cache.page_bytes) == (computed, page_bytes)
    assert wave.pages == held


def test_local_limits_are_measured_for_each_backend(backend_name):
    settings = EngineSettings(backend=backend_name, precision="float32", threads=1)
    rates = measure_rates(settings)
    assert 1e7 < rates.bytes_per_second < 1e13
    assert 1e7 < rates.matmul_ops_per_second <= at_peak(rates).matmul_ops_per_second < 1e14
