"""Compares an engine's log-probabilities with those of Transformers and PEFT."""

from contextlib import closing

import numpy as np
import torch
from support.checkpoints import write_tokenizer
from transformers import AutoModelForCausalLM

from rowmill.engine.request import Request, Result, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import load_native
from rowmill.models.shapes import KNOWN_CONFIGS
from rowmill.models.synthetic import write_random_checkpoint

TOLERANCE = 1e-3
_SMALL = {
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 384,
    "max_position_embeddings": 512,
}
CONFIGS = {
    "llama": _SMALL | {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "qwen2": _SMALL | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": _SMALL | {"model_type": "qwen3", "head_dim": 32},
    "gpt2": {
        "model_type": "gpt2",
        "n_embd": 48,
        "n_layer": 2,
        "n_head": 3,
        "vocab_size": 384,
        "n_positions": 512,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
}
# Llama 3's RoPE, with a trained context that the tests' prompts exceed.
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# The published configs with fewer and narrower layers. Head sizes, the grouping of heads, RoPE and
# the options that are turned off stay as they are.
SCALED_DOWN = {
    "Qwen2.5-0.5B-Instruct": {
        **KNOWN_CONFIGS["Qwen2.5-0.5B-Instruct"],
        "architectures": ["Qwen2ForCausalLM"],
        "hidden_act": "silu",
        "sliding_window": 32768,
        "use_sliding_window": False,
        "max_window_layers": 21,
        "torch_dtype": "bfloat16",
        "hidden_size": 448,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "intermediate_size": 152,
        "num_hidden_layers": 2,
        "vocab_size": 384,
    },
    "Llama-3.1-8B": {
        **KNOWN_CONFIGS["Llama-3.1-8B"],
        "architectures": ["LlamaForCausalLM"],
        "attention_bias": False,
        "mlp_bias": False,
        "pretraining_tp": 1,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "hidden_size": 512,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "vocab_size": 384,
    },
}

torch.set_num_threads(1)


def write(folder, config, seed=0):
    write_random_checkpoint(folder, config, seed)
    write_tokenizer(folder)
    return folder


def transformers_model(folder):
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    return model.eval()


def prompt(length, seed=0):
    return tuple(np.random.default_rng(seed).integers(3, 384, length).tolist())


def open_engine(model, backend="reference", precision="float32", **settings):
    chosen = EngineSettings(str(model), backend=backend, precision=precision, threads=1, **settings)
    return closing(load_native(chosen))


def answer(engine, prompts, adapters=None, new_tokens=4):
    """A Result for each prompt, with the 100 likeliest tokens at each greedy step."""
    sampling = Sampling(new_tokens, logprobs=100, ignore_eos=True)
    for index, ids in enumerate(prompts):
        engine.add(Request(index, ids, sampling, adapter=adapters[index] if adapters else None))
    results = {}
    while engine.busy:
        results |= {event.id: event for event in engine.step() if isinstance(event, Result)}
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return [results[index] for index in range(len(prompts))]


def distance(result, ids, model, summary=max):
    """The largest difference between the result's log-probabilities and the model's."""
    sample = result.samples[0]
    with torch.no_grad():
        logits = model(torch.tensor([[*ids, *sample.token_ids[:-1]]])).logits[0, len(ids) - 1 :]
    return summary(
        abs(candidate.logprob - row[candidate.token])
        for choice, row in zip(sample.logprobs, logits.log_softmax(-1).tolist(), strict=True)
        for candidate in choice.alternatives
    )


def worst_distance(folder, model, backend="reference", lengths=(1, 37), summary=max, **settings):
    prompts = [prompt(length, seed=length) for length in lengths]
    with open_engine(folder, backend, **settings) as engine:
        results = answer(engine, prompts)
    return max(
        distance(result, ids, model, summary) for result, ids in zip(results, prompts, strict=True)
    )
