"""Flat rows take a quicker parser, which must read them as the careful one does."""

import pytest

from rowmill.formats.jsonl import decode_value, parse_row


@pytest.mark.parametrize(
    "text",
    [
        '{"a": 1, "b": "x: y", "c": 1.50, "d": NaN}',
        '{"a": 1, "a": 2}',
        '{"a" : 1, "a"\t: "x: y"}',
        '{"a": "\\": ", "a": 2}',
        '{"a": -0}',
        '{"a": ' + "9" * 5000 + "}",
    ],
    ids=range(6),
)
def test_a_flat_row_keeps_repeated_keys_and_the_spelling_of_numbers(text):
    assert repr(parse_row(1, text).fields) == repr(decode_value(text)[0])
