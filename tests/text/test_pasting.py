"""Rows that are tokenised in a batch get the ids that each would get alone."""

import jinja2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill.models.hub import locate
from rowmill.text.chat import ChatTemplate
from rowmill.text.pasting import pasted_between
from rowmill.text.prompts import PromptEncoder
from rowmill.text.tokenizer import Tokenizer


def around(source):
    messages = [{"role": "user", "content": ""}]
    return pasted_between(jinja2.Environment(), source, {}, messages)


@pytest.mark.parametrize(
    "source",
    [
        "<{{ messages[0].content }}>",
        "{% for m in messages %}{{ '<' + m.content | trim + '>' }}{% endfor %}",
        "{% if messages[0].content is string %}<{{ messages[0].content }}>{% endif %}",
    ],
)
def test_a_template_that_only_pastes_is_known_by_its_two_sides(source):
    assert around(source) == ("<", ">")


@pytest.mark.parametrize(
    "use",
    [
        "{{ c | upper }}",
        "{{ c }}{{ c }}",
        "{{ c.replace('a', 'b') }}",
        "{{ c[:5] }}",
        "{{ c ~ '' }}",
        "{{ c | tojson }}",
        "{% if 'think' in c %}!{% endif %}{{ c }}",
        "{% if c == 'x' %}!{% endif %}{{ c }}",
        "{% if c | length > 9 %}!{% endif %}{{ c }}",
        "{% set copy %}{{ c }}{% endset %}{{ copy | upper }}",
    ],
)
def test_a_template_that_looks_at_the_content_runs_for_each_row(use):
    assert around("{% set c = messages[0].content %}" + use) is None


pieces = st.sampled_from([" ", "\n", "a", "é", "word", "<", "|", ">", "<s>", "<|im_end|>", "😀"])


@given(st.lists(st.lists(pieces).map("".join)), st.booleans(), st.sampled_from([None, "Be brief."]))
def test_a_batch_gives_the_ids_of_one(tokenizer, texts, raw, system):
    encoder, texts = PromptEncoder(tokenizer), [*texts, "An ordinary row."]
    found = encoder.encode_plain(texts, raw=raw, system=system, max_tokens=None)
    for text, own in zip(texts, found, strict=True):
        assert own is None or own == encoder.encode(text, raw=raw, system=system)
    assert found[-1] is not None or not raw


@pytest.mark.real_model
def test_a_real_template_is_not_run_for_each_row(smol, monkeypatch):
    encoder = PromptEncoder(Tokenizer(locate(smol, weights=False)))
    expected = [encoder.encode(text) for text in ("First.", "Second row")]
    monkeypatch.setattr(ChatTemplate, "render", None)
    found = encoder.encode_plain(["First.", "Second row"], raw=False, system=None, max_tokens=None)
    assert found == expected
