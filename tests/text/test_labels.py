import pytest

from rowmill.text.labels import match_label


@pytest.mark.parametrize(
    ("text", "label"),
    [
        (" Positive.\n", "positive"),
        ("**negative**", "negative"),
        ("not positive", None),
        ("", None),
    ],
)
def test_only_a_bare_label_is_read_from_generated_text(text, label):
    assert match_label(text, ["positive", "negative"]) == label
