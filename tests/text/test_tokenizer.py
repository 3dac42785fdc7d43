import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import write_tokenizer
from support.tokenizer_families import change_settings

from rowmill.errors import RefusedError
from rowmill.text.tokenizer import Tokenizer


@given(st.text("the lé\n\U0001f9ed中"))
def test_decoding_agrees_with_the_library(tokenizer, text):
    ids = [*tokenizer.encode(text, start=True), 2]
    assert tokenizer.decode(ids) == tokenizer.backend.decode(ids)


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
