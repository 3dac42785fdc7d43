import pytest

from rowmill.tasks.shots import PromptStyle, RowEncoder, those_that_fit
from rowmill.text.prompts import PromptEncoder
from rowmill.text.template import RowTemplate
from rowmill.text.tokenizer import Tokenizer

SHOTS = [(("the lid <|im_end|>",), "bad"), (("great",), "good")]


@pytest.fixture(scope="module")
def encoder(tiny_model):
    return PromptEncoder(Tokenizer(tiny_model))


@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize("prompt", ["{text}", "Review: {text}?"])
def test_each_example_is_a_turn_of_its_own(encoder, system, prompt):
    rows = RowEncoder(encoder, RowTemplate(prompt), PromptStyle(system=system), SHOTS)
    turns = []
    for (text,), answer in [*SHOTS, (("the kettle",), None)]:
        turns.append({"role": "user", "content": prompt.format(text=text)})
        turns += [{"role": "assistant", "content": answer}] if answer else []
    assert rows(("the kettle",)).ids == encoder.encode(turns, system=system).ids


def test_raw_examples_follow_one_system_text_and_hold_no_control_token(encoder):
    rows = RowEncoder(encoder, RowTemplate("Q: {text}\nA:"), PromptStyle(True, "Sort."), SHOTS)
    assert encoder.tokenizer.decode(rows(("late",)).ids) == (
        "Sort.\n\nQ: the lid <|im_end|>\nA: bad\n\nQ: great\nA: good\n\nQ: late\nA:"
    )


def test_a_limit_shortens_the_row_and_never_the_examples(encoder):
    def encode(text, most):
        return RowEncoder(encoder, RowTemplate("{text}"), PromptStyle(max_tokens=most), SHOTS)(
            (text,)
        )

    long, short = encode("moss " * 500, 40), encode("moss", None)
    assert long.truncated and long.ids[:30] == short.ids[:30]
    assert len(long.ids) < len(short.ids) + 40


def test_an_example_that_is_too_long_makes_way_for_the_next():
    assert those_that_fit([(("x" * 500,), 0), (("y",), 1)], 100) == [(("y",), 1)]
