import math

import pytest
from support.endpoint import token

from rowmill.openai.remote.labels import label_probabilities, written_label
from rowmill.openai.remote.shapes import TokenScores

OPENING = token('{"answer": "')


def probabilities(labels, *tokens):
    return label_probabilities(TokenScores(content=tokens).listed(), labels)


def test_labels_that_begin_alike_are_parted_at_the_token_where_they_differ():
    found = probabilities(
        ["card arrival", "card lost", "refund"],
        OPENING,
        token("card", 0.3, {"card": 0.3, "ref": 0.05, "Refund": 0.05, "The": 0.6}),
        token(" lost", 0.2, {" lost": 0.2, " arr": 0.1, " game": 0.7}),
        token('"}'),
    )
    assert found == pytest.approx([0.25, 0.5, 0.25])


def test_a_label_that_is_the_start_of_another_ends_at_its_quote():
    first = token("A", 0.5, {"A": 0.5, "B": 0.5, "Apple": 0.4})
    found = probabilities(["A", "A+", "B"], OPENING, first, token('"}', 0.8, {"+": 0.2}))
    assert found == pytest.approx([0.4, 0.1, 0.5])


def test_the_opening_quote_may_share_a_token_with_the_label():
    tokens = token('{"answer":'), token(' "no', 0.6, {' "yes': 0.2, " yes": 0.2})
    assert probabilities(["yes", "no"], *tokens) == pytest.approx([0.25, 0.75])


def test_a_label_that_is_not_listed_is_not_taken_for_impossible():
    unlikely = token("yes", 0.001, {"The": 0.9, "It": 0.05})
    assert probabilities(["yes", "no"], OPENING, unlikely) == pytest.approx([2 / 3, 1 / 3])
    assert probabilities(["yes", "no"], OPENING, token("yes", 1.0))[0] == pytest.approx(1)


def test_a_character_may_be_split_between_tokens():
    def piece(data, probability, others=()):
        entry = {"token": "\ufffd", "bytes": list(data), "logprob": math.log(probability)}
        return entry | {"top_logprobs": list(others) or [entry]}

    east, west = "東".encode(), "杯".encode()
    tokens = piece(east[:2], 0.9), piece(east[2:], 0.75, [piece(west[2:], 0.25)])
    assert probabilities(["東", "杯"], OPENING, *tokens) == pytest.approx([0.75, 0.25])


def test_thoughts_are_passed_over_and_a_completions_table_is_read():
    scores = TokenScores(
        tokens=["yes", "</think>", "\n", " No"],
        token_logprobs=[0, 0, 0, math.log(0.6)],
        top_logprobs=[{"yes": 0}, None, {"\n": 0}, {" yes": math.log(0.2), "x": None}],
    )
    assert label_probabilities(scores.listed(), ["yes", "no"]) == pytest.approx([0.25, 0.75])


def test_tokens_that_say_nothing_of_the_labels_give_no_probabilities():
    assert probabilities(["yes", "no"]) is None
    assert probabilities(["yes", "no"], token("Perhaps")) is None
    assert probabilities(["yes", "no"], OPENING, token("no") | {"top_logprobs": []}) is None


def test_a_written_label_is_read_from_json_or_from_the_first_line():
    labels = ['say "hi"', "no"]
    assert written_label('{ "answer" : "say \\"hi\\""  \n\n', labels) == 0
    assert written_label("**No.**\nBecause", labels) == 1
    assert written_label('{"answer": "n', labels) is written_label("not no", labels) is None
