from dataclasses import asdict, replace

import numpy as np
import pytest
from support.torch_backend import (
    CONFIGS,
    DEVICE,
    VOCABULARY,
    logits,
    make_step,
    opened,
    pair,
    queued_device,
)

from rowmill.backends.step import Draw, Probe, Span
from rowmill.backends.torch import plain
from rowmill.backends.torch.backend import TorchBackend
from rowmill.backends.torch.devices import default_precision

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


def tokens(count, seed=0):
    return np.random.default_rng([count, seed]).integers(0, VOCABULARY, count)


def ragged_steps():
    """Prefill with a copy and a chunk that needs no logits, then a mixed step, then a decode."""
    copies = [(3 * 16 + offset, 9 * 16 + offset) for offset in range(5)]
    yield make_step(
        [
            (tokens(23), 0, [7, 3]),
            (tokens(1), 0, [0]),
            (tokens(4), 21, [7, 9]),
            (tokens(3), 0, [5]),
        ],
        adapters=[1, 0, 1, 2],
        copies=copies,
        quiet=[3],
    )
    yield make_step([(tokens(1, 1), 23, [7, 3]), (tokens(13), 3, [5])], adapters=[1, 2])
    yield make_step([([4], 24, [7, 3]), ([5], 1, [0]), ([6], 16, [5, 1])], adapters=[1, 0, 2])


@pytest.mark.parametrize("config", CONFIGS)
def test_ragged_steps_with_mixed_adapters_match_the_reference(config, triton):
    ours, reference = pair(config, triton=triton)
    # What a page held before must not reach the result.
    ours.write_pages(range(10), np.full(10 * ours.page_bytes // 4, np.nan, np.float32).tobytes())
    for step in ragged_steps():
        np.testing.assert_allclose(logits(ours, step), logits(reference, step), atol=5e-4)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float16", 0.01), ("bfloat16", 0.06), ("int8", 0.06)]
)
def test_a_narrow_precision_stays_near_the_reference(precision, tolerance, triton):
    if precision == "bfloat16" and DEVICE == "cpu" and triton:
        pytest.skip("Triton's interpreter has no bfloat16")
    if precision == "bfloat16" and default_precision(DEVICE) == "float16":
        pytest.skip("this GPU has no bfloat16")
    ours, reference = pair("qwen3", precision, triton=triton)
    assert precision in ours.description
    for step in ragged_steps():
        got, expected = logits(ours, step), logits(reference, step)
        assert 1e-5 < np.linalg.norm(got - expected) / np.linalg.norm(expected) < tolerance


def test_sequences_that_share_nested_prefixes_match_the_reference(triton):
    ours, reference = pair(triton=triton)
    trunk, branch = list(range(9)), list(range(9, 18))
    reference.run(make_step([(tokens(288), 0, trunk + branch)]))
    ours.write_pages(trunk + branch, reference.read_pages(trunk + branch, 288))
    own = [(288, trunk + branch), (144, trunk), (288, trunk + branch), (0, [])]
    for start, count in ((0, 3), (3, 1)):
        chunks = [
            (tokens(count, i), at + start, [*pages, 20 + i]) for i, (at, pages) in enumerate(own)
        ]
        step = make_step(chunks)
        np.testing.assert_allclose(logits(ours, step), logits(reference, step), atol=5e-4)


def test_a_prompt_in_chunks_that_need_no_logits_matches_the_reference(triton):
    ours, reference = pair(triton=triton)
    first = make_step([(tokens(20), 0, [0, 1])], quiet=[0])
    assert ours.run(first)() == reference.run(first)() == []
    second = make_step([(tokens(5), 20, [0, 1])])
    np.testing.assert_allclose(logits(ours, second), logits(reference, second), atol=5e-4)


@pytest.mark.parametrize(
    ("outputs", "layers"), [([0, 1, 2, 3, 4], ()), ([1, 2, 4], (1,)), ([1, 2, 4], (2, 1))]
)
def test_any_tokens_give_log_probabilities_beside_pooled_states(outputs, layers):
    ours, reference = pair(device=queued_device())
    sums = np.ones((len(layers), CONFIGS["llama"]["hidden_size"]))
    step = replace(
        make_step([(tokens(3), 0, [0]), (tokens(2), 0, [1])], adapters=[1, 0]),
        outputs=np.array(outputs, np.int32),
        queries=tuple(Probe((9, 4, 150)[: 1 + at % 3], normalised=at != 2) for at in outputs),
        spans=(Span(1, 3, layers, sums), Span(3, 5, layers[:1], sums[:1])) if layers else (),
    )
    for got, expected in zip(ours.run(step)(), reference.run(step)(), strict=True):
        for name, values in asdict(expected).items():
            np.testing.assert_allclose(getattr(got, name), values, atol=5e-4)


def test_draws_and_probes_mix_in_one_step(triton):
    ours, reference = pair(triton=triton)
    queries = [Probe((9, 4)), Draw(), Probe((4, 150, 7)), Draw(1.0, uniform=0.4)]
    chunks = [(tokens(3, page), 0, [page]) for page in range(4)]
    step = make_step(chunks, adapters=[1, 1, 0, 2], queries=queries)
    for got, expected in zip(ours.run(step)(), reference.run(step)(), strict=True):
        if hasattr(expected, "logits"):
            assert got.logits == pytest.approx(expected.logits, abs=5e-4)
        else:
            assert (got.token, got.logprob) == pytest.approx(
                (expected.token, expected.logprob), abs=5e-4
            )


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_little_scratch_memory_changes_no_plain_result(precision, monkeypatch):
    roomy = opened(TorchBackend("cpu", precision, 1))
    expected = [logits(roomy, step) for step in ragged_steps()]
    monkeypatch.setattr(plain, "SCRATCH_VALUES", 600)
    tight = opened(TorchBackend("cpu", precision, 1))
    for step, values in zip(ragged_steps(), expected, strict=True):
        np.testing.assert_allclose(logits(tight, step), values, atol=5e-4)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_pages_move_to_another_replica(precision):
    sender, receiver = (opened(TorchBackend(DEVICE, precision, 1, triton=False)) for _ in range(2))
    sender.run(make_step([(tokens(20), 0, [4, 2])]))()
    data = sender.read_pages([4, 2], 20)
    assert len(data) == 2 * sender.page_bytes
    assert not any(data[len(data) * 20 // 32 :])
    receiver.write_pages([0, 30], data)
    np.testing.assert_array_equal(
        logits(receiver, make_step([([8], 20, [0, 30])])),
        logits(sender, make_step([([8], 20, [4, 2])])),
    )


def test_the_description_names_the_path(triton):
    ours, _ = pair(triton=triton)
    graphs = "no graphs" if DEVICE == "cpu" else "CUDA graphs"
    assert ours.description == f"torch ({'Triton' if triton else 'plain'}, {graphs}, float32)"
