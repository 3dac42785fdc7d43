import pytest

from rowmill.errors import PromptError
from rowmill.text.template import RowTemplate

ROW = {
    "id": 7,
    "review": "{id} and {{ 7*7 }}",
    "first name": "Ada",
    "a.b": None,
    "tags": ["é", True],
}


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("{review}", "{id} and {{ 7*7 }}"),
        ("{first name}: {id}, {id}", "Ada: 7, 7"),
        ("[{a.b}] {tags}", '[] ["é", true]'),
        ('{"a": 1} {} {{ id }}', '{"a": 1} {} {{ id }}'),
        ('{"a": {"b": {id}}}', '{"a": {"b": 7}}'),
        ("{\n  x: 1\n} {id", "{\n  x: 1\n} {id"),
    ],
)
def test_a_name_is_a_plain_lookup_and_all_else_stays_as_typed(prompt, expected):
    assert RowTemplate(prompt).render(ROW) == expected


@pytest.mark.parametrize("name", ["text", "review.__class__", "tags[0]", "id:>9"])
def test_a_missing_field_is_named_beside_those_present(name):
    with pytest.raises(PromptError, match="It has: id, review"):
        RowTemplate(f"{{{name}}}").render(ROW)
