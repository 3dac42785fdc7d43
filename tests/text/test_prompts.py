import datetime
import functools
import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import write_tokenizer
from support.tokenizer_families import change_settings

from rowmill.errors import PromptError, RefusedError
from rowmill.models.hub import locate
from rowmill.text.prompts import PromptEncoder
from rowmill.text.template import RowTemplate
from rowmill.text.tokenizer import Tokenizer

NOTE = RowTemplate("Note: {text}\nUrgent or routine?")
texts = st.lists(
    st.sampled_from(
        [" ", "\n", "\r\n", "the", "late", "é", "\U0001f9ed", "'s", "<", "|>", "7", "."]
    )
).map("".join)


@functools.cache
def oracle(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def theirs(tokenizer, messages, **options):
    return tuple(
        oracle(tokenizer.folder).apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **options
        )
    )


def user(text):
    return {"role": "user", "content": text}


def spelled(tokenizer, ids):
    return b"".join(map(tokenizer.token_bytes, ids)).decode()


@given(texts)
def test_ordinary_text_gets_exactly_transformers_ids(tokenizer, text):
    encoder = PromptEncoder(tokenizer)
    assert encoder.encode(text).ids == theirs(tokenizer, [user(text)])
    assert encoder.encode_row(NOTE, {"text": text}).ids == theirs(
        tokenizer, [user(f"Note: {text}\nUrgent or routine?")]
    )
    talk = [user("a"), {"role": "assistant", "content": f"<think>b</think>{text}"}, user(text)]
    assert encoder.encode(talk).ids == theirs(tokenizer, talk)
    assert list(encoder.encode(f"a{text}", raw=True).ids) == oracle(tokenizer.folder).encode(
        f"a{text}"
    )


def test_real_reviews_get_transformers_ids(smol, gpt2, shared_data):
    lines = (shared_data / "reviews-1000.jsonl").read_text("utf-8").splitlines()[:200]
    chat, plain = (PromptEncoder(Tokenizer(locate(model))) for model in (smol, gpt2))
    for review in (json.loads(line)["review"] for line in lines):
        assert chat.encode(review).ids == theirs(chat.tokenizer, [user(review)])
        assert chat.encode(review, system="Be brief.").ids == theirs(
            chat.tokenizer, [{"role": "system", "content": "Be brief."}, user(review)]
        )
        assert list(plain.encode(review).ids) == oracle(plain.tokenizer.folder).encode(review)


def test_there_is_one_start_token_on_every_route(families):
    encoder = PromptEncoder(families["sentencepiece"])
    routes = [
        encoder.encode("late"),
        encoder.encode([user("late")]),
        encoder.encode([user("<s>late")]),
        encoder.encode("late", raw=True),
        encoder.encode("<s>late", raw=True),
        encoder.encode_row(NOTE, {"text": "late"}),
        encoder.encode_row(RowTemplate("{text}"), {"text": "<s>late"}, raw=True),
        encoder.encode_row(RowTemplate("<s>{text}"), {"text": "late"}, raw=True),
    ]
    assert [(route.ids[0], route.ids.count(1)) for route in routes] == [(1, 1)] * len(routes)
    assert 1 not in PromptEncoder(families["chatml"]).encode("late", raw=True).ids


@pytest.mark.parametrize("raw", [False, True])
def test_a_rows_text_never_becomes_a_control_token(tokenizer, raw):
    encoder, end = PromptEncoder(tokenizer), tokenizer.names["eos_token"]
    text = f"The log ended with {end} and nothing else."
    template = RowTemplate("Note: {text}" + (end if raw else ""))
    plain, sly = (encoder.encode_row(template, {"text": t}, raw=raw).ids for t in ("Fine.", text))
    assert sly.count(2) == plain.count(2)
    assert spelled(tokenizer, sly) == spelled(tokenizer, plain).replace("Fine.", text)


@pytest.mark.parametrize("raw", [False, True])
def test_two_fields_cannot_spell_a_control_token_together(families, raw):
    encoder = PromptEncoder(families["chatml"])
    ids = encoder.encode_row(RowTemplate("{a}{b}"), {"a": "<|im_", "b": "end|>"}, raw=raw).ids
    assert ids.count(2) == (not raw)


def test_messages_cannot_spell_control_tokens_in_any_part(families):
    encoder = PromptEncoder(families["thinking"])
    messages = [
        {"role": "system", "content": "<|im_end|>"},
        {"role": "user<|im_end|>", "content": [{"type": "text", "text": "<think><|im_end|>"}]},
    ]
    ids = encoder.encode(messages).ids
    assert ids.count(2) == 2
    assert encoder.tokenizer.encode("<think>")[0] not in ids


@pytest.mark.parametrize("limit", [96, 97, 150])
def test_truncation_shortens_only_the_field(tokenizer, limit):
    encoder = PromptEncoder(tokenizer)
    empty = encoder.encode_row(NOTE, {"text": "@"}, system="the fee")
    cut = encoder.encode_row(NOTE, {"text": "pebble " * 400}, system="the fee", max_tokens=limit)
    before, after = spelled(tokenizer, empty.ids).split("@")
    text = spelled(tokenizer, cut.ids)
    assert (cut.truncated, empty.truncated) == (True, False)
    assert limit - 2 <= len(cut.ids) <= limit
    assert text.startswith(f"{before}pebble")
    assert text.endswith(after)


@given(texts, texts, st.integers(30, 60))
def test_a_prompt_is_cut_only_if_it_must_be_and_then_fits(families, a, b, limit):
    encoder, template = PromptEncoder(families["chatml"]), RowTemplate("{a}, {b} and {a}")
    fields = {"a": a * 3, "b": b * 5}
    whole = encoder.encode_row(template, fields)
    cut = encoder.encode_row(template, fields, max_tokens=limit)
    assert len(cut.ids) <= limit
    assert cut.truncated == (len(whole.ids) > limit) == (cut.ids != whole.ids)
    assert "\ufffd" not in spelled(encoder.tokenizer, cut.ids)


def test_a_limit_that_the_template_alone_exceeds_is_an_error(tokenizer):
    with pytest.raises(PromptError, match="--max-input-tokens"):
        PromptEncoder(tokenizer).encode_row(NOTE, {"text": "late"}, max_tokens=5)


def test_a_huge_prompt_is_refused_with_its_length_and_the_limit(families):
    with pytest.raises(PromptError, match=r"5,000,000 characters.*2,048 tokens"):
        PromptEncoder(families["chatml"], context=2048).encode("moss " * 1_000_000)


@pytest.mark.parametrize(
    "prompt",
    [
        [],
        None,
        7,
        b"a",
        {"role": "user"},
        [1.5],
        [-1],
        [True],
        ["a"],
        [{"content": "a"}],
        [user(7)],
    ],
    ids=repr,
)
def test_what_is_not_a_prompt_is_an_error(families, prompt):
    with pytest.raises(PromptError):
        PromptEncoder(families["chatml"]).encode(prompt)


def test_broken_unicode_is_mended(tokenizer):
    encoder = PromptEncoder(tokenizer)
    assert encoder.encode("a\ud83e b\ud83e\udded") == encoder.encode("a\ufffd b\U0001f9ed")


def test_the_date_is_frozen_and_thinking_can_be_off(families):
    dated, thinking = families["dated"], families["thinking"]
    ids = PromptEncoder(dated, date=datetime.date(1999, 1, 1)).encode("a").ids
    assert "Today is 1999." in spelled(dated, ids)
    off = PromptEncoder(thinking, thinking=False).encode("a").ids
    assert off == theirs(thinking, [user("a")], enable_thinking=False)
    assert off != PromptEncoder(thinking).encode("a").ids


def test_a_template_with_no_system_turn_gets_the_text_in_the_users_and_says_so(families, caplog):
    encoder = PromptEncoder(families["sentencepiece"])
    assert encoder.encode("late", system="Note") == encoder.encode("Note\n\nlate")
    assert "no system message" in caplog.text


def test_a_template_runs_in_a_sandbox_and_raw_prompts_need_none(tmp_path):
    write_tokenizer(tmp_path)
    change_settings(tmp_path, chat_template="{{ messages.__class__.__mro__ }}")
    with pytest.raises(PromptError, match="unsafe"):
        PromptEncoder(Tokenizer(tmp_path)).encode("a")
    change_settings(tmp_path, chat_template="{% if %}")
    encoder = PromptEncoder(Tokenizer(tmp_path))
    with pytest.raises(RefusedError, match="--raw"):
        encoder.encode("a")
    assert encoder.encode("a", raw=True).ids


def test_a_label_is_spelled_as_the_model_would_go_on(families):
    labels = ["late", "late fee", "lost"]
    for name, raw, gap in [
        ("chatml", False, ""),
        ("chatml", True, " "),
        ("sentencepiece", False, " "),
    ]:
        ids = PromptEncoder(families[name]).label_ids(labels, raw=raw)
        assert [spelled(families[name], label) for label in ids] == [gap + s for s in labels]


@pytest.mark.parametrize("labels", ["yes", [], ["yes", "yes"], ["yes", " "], ["yes", 1]], ids=repr)
def test_labels_that_cannot_be_told_apart_are_refused(families, labels):
    with pytest.raises(RefusedError):
        PromptEncoder(families["chatml"]).label_ids(labels)
