import random
from dataclasses import replace

import pytest
import torch
from support.scripted import chaotic, results_of, scripted_engine
from transformers import AutoModelForCausalLM

from rowmill.engine.request import Request, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import load_engine

PROMPT = tuple(random.Random(0).choices(range(3, 300), k=70))


@pytest.mark.parametrize("backend", ["cpu", "torch", "transformers"])
def test_they_are_those_of_transformers_cold_and_cached(tiny_model, backend):
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
        rows = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(dim=1)
    settings = EngineSettings(str(tiny_model), backend=backend, precision="float32", threads=1)
    engine = load_engine(replace(settings, use="server"))
    plain = Request(0, PROMPT, Sampling(3, temperature=1.0, n=2))
    (cold,) = results_of(engine, [replace(plain, prompt_logprobs=2)])
    (cached,) = results_of(engine, [Request(0, PROMPT, Sampling(0), prompt_logprobs=2)])
    (unscored,) = results_of(engine, [plain])
    engine.close()
    for result in (cold, cached):
        for choice, token, row in zip(result.prompt_logprobs, PROMPT[1:], rows, strict=True):
            best = row.topk(2)
            found = [choice, *choice.alternatives]
            assert [c.token for c in found] == [token, *best.indices.tolist()]
            expected = row[[c.token for c in found]].tolist()
            assert [c.logprob for c in found] == pytest.approx(expected, abs=1e-3)
    assert [s.token_ids for s in cold.samples] == [s.token_ids for s in unscored.samples]
    assert [(s.token_ids, s.finish_reason) for s in cached.samples] == [((), "length")]


def test_a_step_holds_the_logits_of_few_positions():
    engine = scripted_engine(chaotic(300), vocabulary=300, batch_size=4, page_size=16)
    (result,) = results_of(engine, [Request(0, PROMPT * 3, Sampling(1), prompt_logprobs=0)])
    assert [len(step.queries) for step in engine.backend.steps] == [64, 64, 64, 18, 1]
    assert (len(result.prompt_logprobs), result.computed_prompt_tokens) == (209, 211)


@pytest.mark.parametrize("length", [1, 8])
def test_a_prompt_may_be_one_token_or_fill_the_context(length):
    engine = scripted_engine(chaotic(300), vocabulary=300, context=8)
    (result,) = results_of(engine, [Request(0, PROMPT[:length], Sampling(0), prompt_logprobs=0)])
    assert (result.error, len(result.prompt_logprobs)) == (None, length - 1)
