import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import write_tokenizer
from support.tokenizer_families import change_settings

from rowmill.errors import RefusedError
from rowmill.text.detokenizer import Detokenizer
from rowmill.text.tokenizer import Tokenizer


def streamed(detokenizer, ids):
    return "".join(map(detokenizer.push, ids)) + detokenizer.flush()


@given(st.text("the lé\n\U0001f9ed中"))
def test_decoding_agrees_with_the_library(tokenizer, text):
    ids = [*tokenizer.encode(text, start=True), 2]
    assert tokenizer.decode(ids) == tokenizer.backend.decode(ids)


@given(st.lists(st.integers(0, 400)))
def test_any_tokens_stream_to_their_decoded_text(tokenizer, ids):
    assert streamed(Detokenizer(tokenizer), ids) == tokenizer.decode(ids)


@given(st.text("ab]é", max_size=30), st.lists(st.text("ab]é", min_size=1, max_size=4), max_size=3))
def test_a_stream_ends_before_the_first_stop_string_to_be_complete(families, text, stops):
    tokenizer = families["chatml"]
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    head = text[: ends[0]] if ends else text
    expected = head[: min((head.find(s) for s in stops if s in head), default=len(head))]
    ids = [token for character in text for token in tokenizer.encode(character)]
    assert streamed(Detokenizer(tokenizer, stops), ids) == expected


def test_a_sentencepiece_continuation_keeps_its_first_space(families):
    tokenizer = families["sentencepiece"]
    *prompt, word = tokenizer.encode("the fee")
    assert streamed(Detokenizer(tokenizer, prompt=prompt), [word]) == " fee"


def test_a_special_token_can_be_a_stop_string(families):
    tokenizer = families["chatml"]
    ids = tokenizer.encode("yes<|im_start|>no")
    assert streamed(Detokenizer(tokenizer, ["<|im_start|>"]), ids) == "yes"


def test_gpt2s_vocabulary_and_merges_stand_in_for_tokenizer_json(families, tmp_path):
    whole = families["chatml"]
    whole.backend.model.save(str(tmp_path))
    assert Tokenizer(tmp_path).encode("The kettle, é") == whole.encode("The kettle, é")


def test_the_default_of_several_templates_is_used(tmp_path):
    write_tokenizer(tmp_path)
    templates = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    change_settings(tmp_path, chat_template=templates)
    assert Tokenizer(tmp_path).chat_template == "b"


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_refused(tmp_path, name):
    write_tokenizer(tmp_path)
    (tmp_path / name).write_text('{"cut": ')
    with pytest.raises(RefusedError, match="again"):
        Tokenizer(tmp_path)


def test_a_folder_with_no_tokenizer_is_refused(tmp_path):
    with pytest.raises(RefusedError, match=r"no tokenizer\.json"):
        Tokenizer(tmp_path)
