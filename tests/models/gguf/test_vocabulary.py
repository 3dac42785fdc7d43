"""benchmarks/gguf_tokenizers.py compares real vocabularies, through the real converter."""

import pytest
from support.embedders import write_encoder
from support.gguf_files import byte_level_keys, write_gguf

from rowmill.models.gguf.index import Origin
from rowmill.models.gguf.model import GgufModel
from rowmill.models.gguf.vocabulary import Vocabulary
from rowmill.models.hub import locate
from rowmill.text.tokenizer import Tokenizer

TEXTS = [
    "The kettle's lid, 12345 of 3.14.\r\n\r\n\tIT'S <|im_end|> late",
    "日本語、한국어 ١٢٣ Привет שלום नमस्ते cafe\u0301 🙂👩‍👩‍👧 ❤️‍🔥",
    *(" " * count + "a" + " " * count + "1\n" + " " * count for count in (1, 2, 3, 17)),
]
CONTROL, USER_DEFINED, UNUSED, BYTE = 3, 4, 5, 6


@pytest.fixture
def vocabulary(tmp_path):
    def read(architecture="llama", base=None, **keys):
        keys = (base or {}) | {f"tokenizer.ggml.{name}": value for name, value in keys.items()}
        path = write_gguf(tmp_path / "v.gguf", keys | {"general.architecture": architecture}, {})
        return Vocabulary(GgufModel(Origin("v", (path,))), 2**20)

    return read


def test_a_real_vocabulary_gives_its_originals_ids(vocabulary, smol):
    original = Tokenizer(folder := locate(smol, weights=False))
    ours = vocabulary(base=byte_level_keys(folder, "smollm"))
    for text in TEXTS:
        assert ours.tokenizer.encode(text).ids == original.encode(text)
    assert ours.settings()["chat_template"] == original.chat_template
    assert ours.end_tokens() == [0, original.end_token]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "IT|'|S| myCase| 12345|.|ĊĊ"),
        ("smollm", "IT|'|S| myCase| |1|2|3|4|5|.|ĊĊ"),
        ("llama-bpe", "IT|'S| myCase| |123|45|.ĊĊ"),
        ("qwen2", "IT|'S| myCase| |1|2|3|4|5|.ĊĊ"),
        ("tekken", "IT|'S| my|Case| |1|2|3|4|5|.ĊĊ"),
        ("gpt-4o", "IT'S| my|Case| |123|45|.ĊĊ"),
    ],
)
def test_each_pre_tokenizer_splits_as_its_models_do(vocabulary, tiny_contents, name, words):
    splitter = vocabulary(base=tiny_contents[0], pre=name).tokenizer.pre_tokenizer
    found = "|".join(word for word, _ in splitter.pre_tokenize_str("IT'S myCase 12345.\n\n"))
    assert found.replace("Ġ", " ") == words


@pytest.mark.parametrize(("context", "words"), [(4096, 3), (131072, 1)])
def test_later_granites_do_not_part_digits(vocabulary, tiny_contents, context, words):
    keys = tiny_contents[0] | {"granitemoe.context_length": context}
    splitter = vocabulary("granitemoe", keys, pre="refact").tokenizer.pre_tokenizer
    assert len(splitter.pre_tokenize_str("123")) == words


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(vocabulary):
    pieces = ["<unk>", "<s>", "</s>", *"▁abc", "ab", "bc", "▁a", "▁▁", "<0xC3>", "<0xA9>"]
    keys = {"model": "llama", "tokens": pieces, "bos_token_id": 1, "eos_token_id": 2}
    keys["token_type"] = [2, CONTROL, CONTROL, *[1] * 8, BYTE, BYTE]
    keys["scores"] = [*[0.0] * 7, -2.0, -1.0, -3.0, -9.0, 0.0, 0.0]
    tokenizer = vocabulary(**keys).tokenizer
    encoding = tokenizer.encode("abc  é")
    assert encoding.tokens == ["<s>", "▁a", "bc", "▁▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(encoding.ids) == "abc  é"
    bare = vocabulary(**keys, add_space_prefix=False, add_bos_token=False).tokenizer
    assert bare.encode("abc").tokens == ["a", "bc"]


def test_wordpiece_gets_its_own_marks_back(vocabulary, tmp_path):
    original = Tokenizer(write_encoder(tmp_path)).backend
    pieces = [original.id_to_token(token) for token in range(original.get_vocab_size())]
    tokens = pieces[:5] + [p[2:] if p[:2] == "##" else f"▁{p}" for p in pieces[5:]]
    kinds = [CONTROL] * 5 + [1] * len(pieces[5:])
    ours = vocabulary("bert", model="bert", tokens=tokens, token_type=kinds).tokenizer
    for text in TEXTS:
        assert ours.encode(text).ids == original.encode(text).ids


@pytest.mark.parametrize(
    ("marks", "ends"),
    [
        (["<|end|>", "<|user|>", "<|eot_id|>"], ["<|end|>", "<|eot_id|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>"]),
    ],
)
def test_every_token_that_ends_a_turn_ends_an_answer(vocabulary, marks, ends):
    tokens, kinds = ["a", "stop", *marks, "[PAD5]"], [1, *[CONTROL] * 4, UNUSED]
    ours = vocabulary(model="llama", tokens=tokens, token_type=kinds, eos_token_id=1)
    assert [tokens[token] for token in ours.end_tokens()] == ["stop", *ends]
    assert ours.tokenizer.get_vocab_size() == 5


def test_gemma_4s_markup_is_special_as_in_the_original(vocabulary):
    tokens, kinds = ["a", "aa", "<|channel>", "<b>"], [1, 1, USER_DEFINED, USER_DEFINED]
    ours = vocabulary("gemma4", model="gemma4", tokens=tokens, token_type=kinds, merges=["a a"])
    added = ours.tokenizer.get_added_tokens_decoder()
    assert {token: entry.special for token, entry in added.items()} == {2: True, 3: False}
