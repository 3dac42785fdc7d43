"""What each backend draws, against the model's distribution and Transformers' settings."""

import numpy as np
import pytest
import torch
import transformers
from support.scripted import results_of

from rowmill.engine.request import Request, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import load_native

PROMPT = (40, 41, 300, 42, 301)
DRAWS = 1024


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)


@pytest.fixture
def engine(tiny_model, backend_name):
    settings = EngineSettings(str(tiny_model), backend=backend_name, precision="float32", threads=1)
    engine = load_native(settings)
    yield engine
    engine.close()


def chances(oracle, prompt, **settings):
    """Of the next token, after Transformers has applied the settings."""
    output = oracle.generate(
        torch.tensor([prompt]),
        max_new_tokens=1,
        do_sample=True,
        output_scores=True,
        return_dict_in_generate=True,
        **({"top_k": 0} | settings),
    )
    return output.scores[0][0].double().softmax(-1).numpy()


def misfit(counts, expected):
    """Pearson's statistic, in standard deviations above its mean. Rare tokens share one cell."""
    rare = expected < 8
    counts, expected = (np.append(x[~rare], x[rare].sum()) for x in (counts, expected))
    cells = expected > 0
    freedom = cells.sum() - 1
    statistic = ((counts[cells] - expected[cells]) ** 2 / expected[cells]).sum()
    return (statistic - freedom) / (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.8},
        {"temperature": 0.7, "top_p": 0.6, "repetition_penalty": 3.0},
    ],
    ids=str,
)
def test_sampled_frequencies_fit_the_distribution(engine, oracle, settings):
    # The prompt holds likely tokens, so that a penalty has something to change.
    prompt = (*np.argsort(-chances(oracle, PROMPT))[:20].tolist(), *PROMPT)
    request = Request(0, prompt, Sampling(1, n=DRAWS, seed=5, **settings))
    drawn = [sample.token_ids[0] for sample in results_of(engine, [request])[0].samples]
    expected = chances(oracle, prompt, **settings)
    counts = np.bincount(drawn, minlength=len(expected))
    assert counts[expected == 0].sum() == 0
    assert misfit(counts, DRAWS * expected) < 3.5
    assert misfit(counts, DRAWS * chances(oracle, prompt, temperature=0.8)) > 3.5


def test_greedy_text_under_a_repetition_penalty_is_transformers(engine, oracle):
    def theirs(**settings):
        ids = oracle.generate(torch.tensor([PROMPT]), do_sample=False, **lengths, **settings)
        return tuple(ids[0, len(PROMPT) :].tolist())

    lengths = {"max_new_tokens": 48, "min_new_tokens": 48}
    request = Request(0, PROMPT, Sampling(repetition_penalty=1.3, **lengths))
    ours = results_of(engine, [request])[0].samples[0].token_ids
    assert ours == theirs(repetition_penalty=1.3) != theirs()
