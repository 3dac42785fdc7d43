import json
import shutil
import threading
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.checkpoints import write_adapter, write_tokenizer
from support.scripted import results_of

import rowmill
from rowmill.engine.request import Delta, Pooling, Request, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.executors.loader import load_engine
from rowmill.executors.transformers.decoding import Decoding

SIZES = {"vocab_size": 384, "hidden_size": 32, "num_hidden_layers": 2, "eos_token_id": 2}
FOREIGN = {
    "opt": {
        "num_attention_heads": 2,
        "ffn_dim": 64,
        "max_position_embeddings": 96,
        "init_std": 0.3,
    },
    "mamba": {"state_size": 4, "initializer_range": 0.5},
    "gemma4_text": {  # its head size differs by layer
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "global_head_dim": 16,
        "intermediate_size": 64,
        "layer_types": ["sliding_attention", "full_attention"],
        "vocab_size_per_layer_input": 384,
        "hidden_size_per_layer_input": 8,
    },
    "rwkv": {},  # it takes no notice of the attention mask
}
PROMPTS = [tuple(range(10 + n, 10 + 2 * n)) for n in (9, 1, 30, 8, 7)]


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    folders = {}
    for kind, options in FOREIGN.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
        folders[kind] = folder = tmp_path_factory.mktemp(kind)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        write_tokenizer(folder)
    return folders


def stepper(model, backend="transformers", **settings):
    return load_engine(EngineSettings(str(model), backend=backend, threads=1, **settings))


def requests(prompts=PROMPTS, **sampling):
    sampling = Sampling(**{"max_new_tokens": 6} | sampling)
    return [Request(i, prompt, sampling, row=i) for i, prompt in enumerate(prompts)]


def outputs(results):
    return [r.error or [(s.text, s.token_ids, s.finish_reason) for s in r.samples] for r in results]


def changed_copy(folder, target, **config):
    shutil.copytree(folder, target)
    path = target / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return target


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_batch_gives_each_row_what_the_model_gives_it_alone(foreign, kind, caplog):
    engine = stepper(foreign[kind], backend="transformers" if kind == "gemma4_text" else None)
    assert engine.description == f"transformers ({kind}, float32)"
    assert ("transformers backend" in caplog.text) == (kind != "gemma4_text")
    assert ("one length" in caplog.text) == (kind == "rwkv")
    model = transformers.AutoModelForCausalLM.from_pretrained(foreign[kind])
    results = results_of(engine, requests(ignore_eos=True, logprobs=0))
    for prompt, result in zip(PROMPTS, results, strict=True):
        (sample,) = result.samples
        with torch.no_grad():
            logits = model(torch.tensor([prompt + sample.token_ids])).logits[0]
        best = logits[len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert list(sample.token_ids) == best.indices.tolist()
        assert [c.logprob for c in sample.logprobs] == pytest.approx(best.values.tolist(), abs=1e-3)


def test_an_architecture_that_we_lack_runs_a_job(foreign, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    texts = ["The kettle is great", "no", "late " * 200, "yes and no"]
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    options = {"model": str(foreign["opt"]), "devices": ["cpu"], "threads": 1}
    rowmill.run(str(source), str(output), prompt="{text}", labels=["yes", "no"], **options)
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [row["text"] for row in rows] == texts
    assert "context is 96" in rows.pop(2)["error"]
    assert [sum(row["label_probs"].values()) for row in rows] == pytest.approx([1, 1, 1], abs=1e-3)


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "n": 3, "seed": 5},
        {"repetition_penalty": 1.5, "stop": ("e", "t"), "max_new_tokens": 12},
        {"schema": '{"enum": ["late", "lost"]}', "max_new_tokens": 12},
    ],
)
def test_the_generation_settings_act_as_in_our_engine(tiny_model, sampling):
    theirs, ours = stepper(tiny_model), stepper(tiny_model, "reference")
    asked = requests([*PROMPTS, ()], **sampling)
    assert outputs(results_of(theirs, asked)) == outputs(results_of(ours, asked))


def test_labels_that_begin_alike_are_scored_as_in_our_engine(tiny_model):
    labels = ((7,), (7, 8), (9, 4, 5, 6), (9, 4, 3))
    asked = [replace(r, labels=labels, exact_labels=r.id % 2 == 0) for r in requests()]
    theirs, ours = (
        results_of(stepper(tiny_model, b), asked) for b in ("transformers", "reference")
    )
    for got, expected in zip(theirs, ours, strict=True):
        assert got.label_probs == pytest.approx(expected.label_probs, abs=1e-4)
        assert got.label_scores == pytest.approx(expected.label_scores, abs=1e-3)


def test_hidden_states_are_refused_with_the_way_out(tiny_model):
    theirs = stepper(tiny_model)
    (result,) = results_of(theirs, [Request(0, (3, 4), pooling=Pooling((1,)))])
    assert theirs.layers == 0
    assert "The cpu and torch backends" in result.error


def test_the_checkpoints_own_generation_settings_are_ignored(tiny_model, tmp_path):
    folder = changed_copy(tiny_model, tmp_path / "model")
    settings = {"repetition_penalty": 9.0, "no_repeat_ngram_size": 1, "num_beams": 2}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    expected = results_of(stepper(tiny_model, "reference"), requests(max_new_tokens=30))
    assert outputs(results_of(stepper(folder), requests(max_new_tokens=30))) == outputs(expected)


def test_merged_and_named_adapters_act_as_in_our_engine(tiny_model, tmp_path):
    merged, a, b = (str(write_adapter(tmp_path / str(s), tiny_model, s)) for s in range(3))
    settings = {"adapter": merged, "adapters": {"a": a, "b": b}}
    names = [None, "a", "b", "a", None]
    asked = [replace(r, adapter=n) for r, n in zip(requests([PROMPTS[0]] * 5), names, strict=True)]
    got = outputs(results_of(stepper(tiny_model, **settings), asked))
    assert got == outputs(results_of(stepper(tiny_model, "reference", **settings), asked))
    assert len(set(map(str, got))) == 3


def test_an_adapter_that_would_do_nothing_is_refused(tiny_model, tmp_path):
    path = write_adapter(tmp_path / "adapter", tiny_model) / "adapter_model.safetensors"
    save_file({k.replace("layers", "blocks"): v.clone() for k, v in load_file(path).items()}, path)
    with pytest.raises(RefusedError, match="does not fit the model"):
        stepper(tiny_model, adapter=str(path.parent))


def test_batches_hold_prompts_of_like_length(tiny_model):
    engine = stepper(tiny_model, batch_size=2)
    for request in requests([(5,) * n for n in (40, 4, 41, 5)], max_new_tokens=1):
        engine.add(request)
    assert [[result.id for result in engine.step()] for _ in range(2)] == [[0, 2], [1, 3]]


def test_a_row_goes_on_after_its_neighbour_fills_the_context(foreign):
    asked = requests([(5,) * 90, (6,) * 70], max_new_tokens=40, ignore_eos=True)
    engine = stepper(foreign["opt"])
    together = results_of(engine, asked)
    assert [len(result.samples[0].token_ids) for result in together] == [6, 26]
    assert outputs(together) == outputs([results_of(engine, [request])[0] for request in asked])


def test_a_server_streams_and_lets_a_newcomer_in_before_a_long_answer_ends(tiny_model):
    engine = stepper(tiny_model, use="server")
    long = Request(0, PROMPTS[0], Sampling(max_new_tokens=60, ignore_eos=True), stream=True)
    engine.add(long)
    events = engine.step()
    engine.add(Request(1, PROMPTS[1], Sampling(max_new_tokens=2)))
    while engine.busy:
        events += engine.step()
    results = [event for event in events if not isinstance(event, Delta)]
    assert [result.id for result in results] == [1, 0]
    assert "".join(e.text for e in events if isinstance(e, Delta)) == results[1].samples[0].text
    assert outputs(results[1:]) == outputs(results_of(stepper(tiny_model, "reference"), [long]))


def test_an_abort_ends_the_batch_and_its_thread(tiny_model):
    engine, threads = stepper(tiny_model), set(threading.enumerate())
    engine.add(requests(max_new_tokens=500, n=3)[0])
    engine.step()
    assert engine.stats().running == 3
    engine.abort(0)
    assert not engine.busy
    assert set(threading.enumerate()) <= threads


def test_running_out_of_memory_halves_the_batch_and_loses_nothing(tiny_model, monkeypatch):
    engine, exchange = stepper(tiny_model), Decoding._exchange
    asked = requests([(5, 6, n) for n in range(7, 12)])
    expected = outputs(results_of(engine, asked))

    def cramped(self, tokens, logits):
        if len(tokens) > 2 and tokens.shape[1] > 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return exchange(self, tokens, logits)

    monkeypatch.setattr(Decoding, "_exchange", cramped)
    assert outputs(results_of(engine, asked)) == expected
    assert engine.stats().last_batch <= 2

    monkeypatch.undo()
    results_of(engine, [Request(n, (5, 6, n), Sampling(1)) for n in range(7, 47)])
    results_of(engine, [Request(n, (5, 6, n), Sampling(1)) for n in range(7, 11)])
    assert engine.stats().last_batch == 4


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}, "remote code"),
        ({"attn_implementation": "someone/kernel"}, "remote code"),
        ({"model_type": "novel"}, "no causal language model of type 'novel'"),
        ({"architectures": ["OPTForSequenceClassification"]}, "is a classifier"),
        ({"transformers_weights": "adapter_model.bin"}, "not in safetensors"),
        ({"hidden_size": "wide"}, "cannot read the config.json of .*hidden_size"),
        ({"architectures": 5}, "Use a causal language model"),
        ({"num_hidden_layers": 3}, "has no tensor model.decoder.layers.2"),
    ],
)
def test_a_checkpoint_that_cannot_be_trusted_is_refused(foreign, tmp_path, config, message):
    with pytest.raises(RefusedError, match=message):
        stepper(changed_copy(foreign["opt"], tmp_path / "model", **config))


def test_int8_is_refused_with_the_precisions_that_work(foreign):
    with pytest.raises(RefusedError, match="float32, bfloat16 or float16"):
        stepper(foreign["opt"], precision="int8")
