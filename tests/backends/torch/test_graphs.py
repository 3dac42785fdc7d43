"""On a GPU these use real graphs. Elsewhere a stand-in replays what was first captured."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.torch_backend import (
    CONFIGS,
    DEVICE,
    WAITING_CALLS,
    Calls,
    PretendGpu,
    finish,
    loaded,
    logits,
    make_engine,
    make_step,
    need_triton,
    opened,
    pair,
    queued_device,
)

from rowmill.backends.reference import ReferenceBackend
from rowmill.backends.step import Draw, Probe
from rowmill.backends.torch.backend import TorchBackend
from rowmill.backends.torch.layout import padded_rows
from rowmill.backends.torch.warmup import worst_steps
from rowmill.engine.request import Request, Sampling

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter

SHALLOW = CONFIGS["llama"] | {"num_hidden_layers": 1, "max_position_embeddings": 16}


def decodes(count, position, **options):
    chunks = [([10 * position + row + 1], position, [row]) for row in range(count)]
    return make_step(chunks, **options)


def test_rows_are_padded_to_few_sizes_with_little_waste():
    sizes = {rows: padded_rows(rows) for rows in range(1, 513)}
    assert all(rows <= size <= max(32, 1.25 * rows + 8) for rows, size in sizes.items())
    assert len(set(sizes.values())) == 20


def test_a_replay_follows_new_tokens_positions_adapters_and_row_counts(triton):
    ours, reference = pair(SHALLOW, triton=triton, device=queued_device())
    adapters = [[1, 0, 2, 1], [1, 0, 2], [1, 0, 2], [1], [1]]
    for position, own in enumerate(adapters):
        step = decodes(len(own), position, adapters=own)
        np.testing.assert_allclose(logits(ours, step), logits(reference, step), atol=5e-4)


def test_a_form_is_captured_when_it_comes_again_and_without_triton_prefill_never():
    device = PretendGpu(warms_up=False)
    ours = opened(TorchBackend(device, "float32", 1), sequences=8)
    for _ in range(3):
        ours.run(make_step([([1, 2], 0, [row]) for row in range(8)]))()
    assert device.captures == 0
    for position, count in enumerate([8, 7, 5, 4, 3, 3, 1], start=2):
        ours.run(decodes(count, position))()
    assert (device.captures, device.replays) == (2, 4)


def test_with_triton_steps_that_mix_prompts_and_decoding_share_a_graph():
    need_triton()
    device = queued_device()
    ours, reference = pair(SHALLOW, triton=True, device=device, sequences=4)
    steps = [
        make_step([([1, 2, 3], 0, [0]), ([4, 5, 6, 7], 0, [1])]),
        make_step([([8], 3, [0]), ([9, 10, 11, 12], 0, [2]), ([13, 14], 4, [1])], quiet=[1]),
        make_step([([15], 4, [0]), ([16, 17, 18, 19], 2, [3])], copies=[(16, 48), (17, 49)]),
    ]
    for step in steps:
        np.testing.assert_allclose(logits(ours, step), logits(reference, step), atol=5e-4)
    assert DEVICE != "cpu" or (device.captures, device.replays) == (1, 2)


def test_the_head_and_the_sampler_run_as_a_graph_too():
    device = PretendGpu(warms_up=False)
    ours, reference = pair(SHALLOW, device=device)
    for position in range(4):
        draws = [Draw(0.9, 0, 0.8, uniform=(row + position) / 7) for row in range(3)]
        step = decodes(3, position, queries=draws)
        found, expected = ([a.token for a in own.run(step)()] for own in (ours, reference))
        assert found == expected
    assert (device.captures, device.replays) == (2, 6)


def test_rows_of_padding_write_to_no_page_of_the_scheduler(triton):
    ours, _ = pair(SHALLOW, triton=triton, device=queued_device(), pages=4)
    before = np.arange(ours.page_bytes, dtype=np.float32).tobytes()
    ours.write_pages(range(4), before)
    for _ in range(2):
        ours.run(make_step([([5], 0, [page]) for page in (1, 2, 3)]))()
    assert ours.read_pages([0], 16) == before[: ours.page_bytes]


def test_a_step_takes_its_tokens_from_the_step_before_without_waiting():
    ours, reference = pair(device=queued_device())
    first = decodes(4, 0, queries=[Draw(), Probe((3,)), Draw(1.0, uniform=0.5), Draw()])
    answers = reference.run(first)()
    second = make_step([([answers[row].token], 1, [row]) for row in (3, 0, 2)])
    carried = replace(second, tokens=0 * second.tokens, carried=np.array([3, 0, 2], np.int32))
    wait = ours.run(first)
    np.testing.assert_allclose(logits(ours, carried), logits(reference, second), atol=5e-4)
    assert wait()[2].token == answers[2].token


def test_an_engine_that_plans_ahead_gives_the_reference_answers(triton):
    if triton and DEVICE == "cpu":
        pytest.skip("the interpreter is too slow for a whole engine")
    document = tuple(np.random.default_rng(0).integers(3, 200, 150).tolist())
    requests = [
        Request(0, document, Sampling(12, temperature=1.0, n=5, top_p=0.9)),
        Request(1, (*document, 4, 5), Sampling(7, logprobs=3), adapter="a"),
        Request(2, (9,), Sampling(20, temperature=0.7, top_k=10), adapter="b"),
        Request(3, document[:40], Sampling(9, repetition_penalty=1.3)),
        Request(4, (7, 8), Sampling(40, n=2, presence_penalty=0.4, frequency_penalty=0.3)),
    ]
    backend = TorchBackend(queued_device(), "float32", 1, triton=triton)
    start, steps = backend.start, []
    backend.start = lambda step: steps.append(step) or start(step)
    got, expected = (finish(make_engine(b), requests) for b in (backend, ReferenceBackend()))
    assert [[s.token_ids for s in r.samples] for r in got] == [
        [s.token_ids for s in r.samples] for r in expected
    ]
    assert sum(step.carried is not None for step in steps) > 10


def test_starting_a_step_never_waits_for_the_device():
    ours = TorchBackend(queued_device(), "int8", 1, triton=None)
    shape = loaded(ours, SHALLOW).shape
    ours.open_cache(2**20, 2, 1)
    steps = [*worst_steps(shape, 16, 8, 4, 3), decodes(2, 0, queries=[Draw(), Probe((3,))])]
    for step in steps * 2:  # a capture does wait, once
        ours.run(step)()
    with Calls() as calls:
        if DEVICE != "cpu":
            torch.cuda.set_sync_debug_mode("error")
        try:
            waits = [ours.run(step) for step in steps]
        finally:
            if DEVICE != "cpu":
                torch.cuda.set_sync_debug_mode("default")
    assert [len(wait()) for wait in waits] == [4, 4, 1, 2]
    assert "topk" in calls.names
    assert not calls.names & WAITING_CALLS
