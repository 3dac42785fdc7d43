from hypothesis import given
from hypothesis import strategies as st

from rowmill.text.detokenizer import Detokenizer


def streamed(detokenizer, ids):
    return "".join(map(detokenizer.push, ids)) + detokenizer.flush()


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
