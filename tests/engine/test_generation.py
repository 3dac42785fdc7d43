import json
import threading
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from support.checkpoints import write_model
from support.scripted import chaotic, emitting, events_of, results_of, scripted_engine

from rowmill.engine.request import Request, Sample, Sampling, TokenBias
from rowmill.engine.settings import EngineSettings
from rowmill.errors import PromptError
from rowmill.executors.loader import load_native
from rowmill.tasks.picking import pick
from rowmill.text.schema import Grammars, Matcher, parse_output, schema_text
from rowmill.text.tokenizer import Tokenizer

END = 2
PROMPT = (70, 71)
TWO_STRINGS = {
    "type": "object",
    "properties": {name: {"type": "string", "maxLength": 6} for name in ("colour", "size")},
    "required": ["colour", "size"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    """The tiny tokenizer, with tokens for the pieces that the tests spell."""
    tokenizer = Tokenizer(tiny_model)
    tokenizer.backend.add_tokens(["tea [d", "e] more", "\u00f0\u0141"])  # the last is F0 9F
    return tokenizer


def generate(tokenizer, model, *, ends=(END,), **sampling):
    """The one sample, after checking that its stream adds up to it."""
    engine = scripted_engine(model, vocabulary=400, end_tokens=ends, tokenizer=tokenizer)
    *deltas, result = events_of(engine, [Request(0, PROMPT, Sampling(**sampling), stream=True)])
    (sample,) = result.samples
    assert "".join(delta.text for delta in deltas) == sample.text
    assert tuple(delta.choice.token for delta in deltas) == sample.token_ids
    assert [d.finish_reason for d in deltas] == [None] * (len(deltas) - 1) + [sample.finish_reason]
    return sample, [delta.text for delta in deltas]


def saying(*tokens):
    return emitting(tokens, after=len(PROMPT), vocabulary=400)


def test_every_end_token_of_the_checkpoint_is_honoured(tmp_path):
    write_model(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}))
    engine = load_native(EngineSettings(str(tmp_path), backend="reference"))
    forced = Sampling(5, logit_bias=(TokenBias(9, 100),))
    (sample,) = results_of(engine, [Request(0, PROMPT, forced)])[0].samples
    assert (sample.token_ids, sample.text, sample.finish_reason) == ((9,), "", "stop")


def test_generation_stops_at_the_second_end_token(tokenizer):
    sample, _ = generate(tokenizer, saying(5, 9, 6), ends=(2, 9))
    assert (sample.token_ids, sample.text) == ((5, 9), tokenizer.decode([5]))


def test_a_stop_string_that_spans_tokens_is_never_streamed(tokenizer):
    ids = tokenizer.encode("tea [d") + tokenizer.encode("on") + tokenizer.encode("e] more")
    sample, stream = generate(tokenizer, saying(*ids, 70), stop=("[done]",))
    assert (sample.text, sample.finish_reason, stream[0]) == ("tea ", "stop", "tea ")
    assert sample.token_ids == tuple(ids)


@pytest.mark.parametrize(("limit", "reason"), [(9, "stop"), (1, "length")])
def test_the_start_of_a_stop_string_comes_out_when_the_text_ends(tokenizer, limit, reason):
    model = saying(*tokenizer.encode("tea [d"), END)
    sample, _ = generate(tokenizer, model, stop=("[done]",), max_new_tokens=limit)
    assert (sample.text, sample.finish_reason) == ("tea [d", reason)


def test_a_character_that_spans_tokens_is_streamed_whole(tokenizer):
    by_bytes = {tokenizer.token_bytes(token): token for token in range(400)}
    model = saying(by_bytes[b"\xf0\x9f"], by_bytes[b"\xa7"], by_bytes[b"\xad"], END)
    assert generate(tokenizer, model)[1] == ["", "", "\U0001f9ed", ""]


def test_end_tokens_are_banned_until_the_minimum(tokenizer):
    sample, _ = generate(tokenizer, saying(END), min_new_tokens=3)
    assert [token == END for token in sample.token_ids] == [False, False, False, True]


def test_ignore_eos_runs_to_the_limit(tokenizer):
    sample, _ = generate(tokenizer, saying(END), ignore_eos=True, max_new_tokens=4)
    assert (sample.token_ids, sample.text, sample.finish_reason) == ((END,) * 4, "", "length")


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({}, (70, 70, 70, 70)),
        ({"presence_penalty": 1.5}, (70, 80, 70, 70)),  # once, and not for the prompt's 70
        ({"frequency_penalty": 0.6}, (70, 70, 80, 70)),
        ({"repetition_penalty": 1.5}, (80, 70, 70, 70)),  # for the prompt's 70 too
    ],
)
def test_each_penalty_counts_what_it_should(tokenizer, penalty, expected):
    logits = np.zeros(400)
    logits[[70, 80]] = 10, 9
    assert generate(tokenizer, lambda *_: logits, max_new_tokens=4, **penalty)[0].token_ids == (
        expected
    )


def test_logprobs_are_the_models_own_and_a_sample_has_their_mean(tokenizer):
    model = chaotic(400)
    sample, _ = generate(tokenizer, model, max_new_tokens=3, logprobs=2, temperature=0.5)
    for index, choice in enumerate(sample.logprobs):
        logits = model(0, PROMPT + sample.token_ids[:index])
        expected = logits - np.log(np.exp(logits).sum())
        assert choice.logprob == pytest.approx(expected[choice.token], abs=1e-5)
        assert [other.token for other in choice.alternatives] == list(np.argsort(-logits)[:2])
    assert sample.logprob == pytest.approx(np.mean([c.logprob for c in sample.logprobs]))


def test_seeded_samples_differ_from_each_other_and_repeat_on_a_rerun():
    def run(row=0, seed=31):
        request = Request(0, PROMPT, Sampling(8, temperature=1.0, n=6, seed=seed), row=row)
        (result,) = results_of(scripted_engine(chaotic(400), vocabulary=400), [request])
        return [sample.token_ids for sample in result.samples]

    assert run() == run()
    assert len({*run(), *run(row=1), *run(seed=32)}) == 18


def test_json_that_is_cut_off_says_so(tokenizer):
    schema = schema_text(TWO_STRINGS)
    sample, _ = generate(tokenizer, chaotic(400), schema=schema, max_new_tokens=5)
    with pytest.raises(PromptError, match="cut off"):
        parse_output(sample.text, sample.finish_reason)


@pytest.mark.parametrize("favourite", ["\n", " ", "<|im_end|>", "<|im_start|>"])
def test_a_model_that_prefers_whitespace_or_stopping_still_writes_valid_json(tokenizer, favourite):
    model = saying(*tokenizer.encode(favourite))
    sample, _ = generate(tokenizer, model, schema=schema_text(TWO_STRINGS), max_new_tokens=80)
    assert sample.finish_reason == "stop"
    jsonschema.validate(parse_output(sample.text, "stop"), TWO_STRINGS)


def test_every_sample_of_a_random_model_fits_a_nested_schema(tokenizer):
    schema = {
        "type": "object",
        "properties": {
            "tags": {"type": "array", "items": {"enum": ["é", "b", 3]}, "maxItems": 3},
            "stars": {"type": "integer", "minimum": 1, "maximum": 5},
            "item": {"$ref": "#/$defs/item"},
        },
        "required": ["tags", "stars", "item"],
        "additionalProperties": False,
        "$defs": {"item": TWO_STRINGS},
    }
    engine = scripted_engine(chaotic(400), vocabulary=400, end_tokens=[END], tokenizer=tokenizer)
    sampling = Sampling(temperature=1.0, n=8, schema=schema_text(schema))
    (result,) = results_of(engine, [Request(0, PROMPT, sampling)])
    assert len({sample.text for sample in result.samples}) == 8
    for sample in result.samples:
        jsonschema.validate(parse_output(sample.text, sample.finish_reason), schema)


@pytest.mark.parametrize(
    ("script", "thoughts"),
    [((80, 90, 80, 90, 91), (80, 90, 80, 90, 91)), ((80, 91, END), (80, 91, END, 90, 91))],
)
def test_a_schema_applies_after_the_thoughts_even_if_the_model_would_end_in_them(
    tokenizer, script, thoughts
):
    schema = schema_text(TWO_STRINGS)
    sample, stream = generate(tokenizer, saying(*script), schema=schema, thinking_end=(90, 91))
    assert (sample.token_ids[:5], sample.finish_reason) == (thoughts, "stop")
    jsonschema.validate(json.loads("".join(stream[5:])), TWO_STRINGS)


def test_min_p_leaves_out_the_tokens_far_below_the_likeliest(tokenizer):
    logits = np.zeros(400)
    logits[[70, 80]] = 3, 2
    settings = {"temperature": 1.0, "min_p": 0.3, "max_new_tokens": 30}
    assert set(generate(tokenizer, lambda *_: logits, **settings)[0].token_ids) == {70, 80}


def test_a_server_goes_on_streaming_while_a_schema_compiles(tokenizer, monkeypatch):
    engine = scripted_engine(chaotic(400), vocabulary=400, tokenizer=tokenizer, use="server")
    may_end, matcher = threading.Event(), Grammars.matcher

    def slow(self, schema):
        assert may_end.wait(10)
        return matcher(self, schema)

    monkeypatch.setattr(Grammars, "matcher", slow)
    confined = Request(1, PROMPT, Sampling(schema=schema_text(TWO_STRINGS)))
    engine.add(confined)
    engine.add(replace(confined, id=2))
    engine.add(Request(3, PROMPT, Sampling(schema='{"type": "nothing"}')))
    engine.add(Request(0, PROMPT, Sampling(3), stream=True))
    assert [event.id for _ in range(4) for event in engine.step()] == [0] * 4
    engine.abort(2)
    assert (engine.busy, engine.stats().waiting) == (True, 2)
    may_end.set()
    good, bad = results_of(engine)
    jsonschema.validate(json.loads(good.samples[0].text), TWO_STRINGS)
    assert (bad.id, "nothing" in bad.error) == (3, True)


def test_a_grammar_that_fails_midway_costs_only_its_own_request(tokenizer, monkeypatch):
    masks, mask = iter(range(3)), Matcher.mask

    def failing(self):
        if next(masks, None) is None:
            raise PromptError("too complex")
        return mask(self)

    monkeypatch.setattr(Matcher, "mask", failing)
    engine = scripted_engine(chaotic(400), vocabulary=400, tokenizer=tokenizer)
    plain = Request(0, PROMPT, Sampling(8))
    confined = replace(plain, id=1, sampling=Sampling(schema=schema_text(TWO_STRINGS)))
    fine, failed = results_of(engine, [plain, confined])
    assert (len(fine.samples[0].token_ids), failed.error) == (8, "too complex")


def test_each_way_to_pick_finds_its_sample():
    texts = {"a long one": -3.0, "No": -0.1, " yes": -2.0, "Yes": -1.0}
    samples = [Sample(text, (), logprob, "stop") for text, logprob in texts.items()]
    ways = ["first", "logprob", "vote", lambda sample: sample.text.startswith(" ")]
    assert [pick(samples, how) for how in ways] == [0, 1, 3, 2]
