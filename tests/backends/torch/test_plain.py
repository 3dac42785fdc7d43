"""What a card without Triton, such as a T4, relies on."""

import numpy as np
import pytest
from support.torch_backend import (
    CONFIGS,
    DEVICE,
    finish,
    logits,
    make_step,
    pair,
    queued_device,
)

from rowmill.backends.torch.backend import TorchBackend
from rowmill.engine.engine import Engine
from rowmill.engine.request import Request, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.models.architectures import build_network
from rowmill.models.synthetic import RandomWeights


@pytest.mark.parametrize("padded", [False, True])
def test_a_shared_prefix_is_read_once(padded, monkeypatch):
    ours, reference = pair(device=queued_device() if padded else DEVICE)
    document, plans, plan = list(range(12)), [], ours._kernels.plan
    monkeypatch.setattr(
        ours._kernels, "plan", lambda *a, **k: plans.append(plan(*a, **k)) or plans[-1]
    )
    steps = [make_step([([token % 200 for token in range(192)], 0, document)])]
    steps += [
        make_step([([row + at - 100], at, [*document, 20 + row]) for row in range(8)])
        for at in (192, 193, 194)
    ]
    for step in steps:
        np.testing.assert_allclose(logits(ours, step), logits(reference, step), atol=5e-4)
    read = np.concatenate([a.ravel() for name, a in plans[-1].items() if name.startswith("pages")])
    assert (read == read[0]).sum() == 1


@pytest.mark.parametrize("part", ["q_proj", "gate_proj", "down_proj"])
def test_float16_that_overflows_is_an_error_and_never_a_label(part):
    class Huge(RandomWeights):
        def rows(self, weight, start, stop):
            return super().rows(weight, start, stop) * np.float32(1e5 if part in weight.name else 1)

    def results(precision):
        backend = TorchBackend(DEVICE, precision, 1, triton=False)
        backend.load(network, Huge(network))
        settings = EngineSettings(cache_memory=2**22)
        engine = Engine(backend, network.shape, end_tokens=[], settings=settings)
        prompt = tuple(range(3, 20))
        return finish(
            engine, [Request(0, prompt, labels=((1,), (2,))), Request(1, prompt, Sampling(2))]
        )

    network = build_network(CONFIGS["llama"])
    assert all("--precision float32" in result.error for result in results("float16"))
    assert not any(result.error for result in results("float32"))
