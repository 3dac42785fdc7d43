import json

import pytest

from rowmill.errors import PromptError
from rowmill.tasks.questions.extraction import answer_schema, example_answer, held_by
from rowmill.tasks.questions.spec import parse_question

STATE = "Order 4471 of 5 March 2024: a Kettle for $1,250.50, sizes 7 12."


def extract(**given):
    return parse_question("q", {"type": "extract", **given})


@pytest.mark.parametrize(
    ("kind", "written", "kept"),
    [
        ("int", 4471, 4471),
        ("int", 12345, None),
        ("float", 1250.5, 1250.5),
        ("str", "kettle", "kettle"),
        ("str", "2024-03-05", "2024-03-05"),
        ("str", "toaster", None),
        ("str", "N/A", None),
        (["int"], [7, 7, 12, 99], [7, 12]),
        (["str"], ["toaster"], None),
        ("bool", False, False),
        (("red", "blue"), "red", "red"),
    ],
)
def test_what_the_text_does_not_hold_is_null(kind, written, kept):
    assert held_by(STATE, {"a": kind}, {"a": written}) == {"a": kept}


def test_a_number_may_be_written_as_a_word():
    assert held_by("I bought two.", {"count": "int"}, {"count": 2}) == {"count": 2}


def test_every_list_is_bounded_unless_the_user_bounds_it():
    lists = {"a": {"type": "array"}, "b": {"type": "array", "maxItems": 50}}
    schema = json.loads(answer_schema(extract(schema={"type": "object", "properties": lists})))
    assert [part["maxItems"] for part in schema["properties"].values()] == [10, 50]
    schema = json.loads(answer_schema(extract(fields={"tags": [str]})))
    assert schema["properties"]["tags"]["maxItems"] == 10


def test_a_tables_cells_become_the_json_that_the_model_should_write():
    question = extract(fields={"n": "int", "code": "str", "tags": ["str"], "ok": "bool"})
    cells = {"n": "7", "code": "007", "tags": '["a"]', "ok": ""}
    assert example_answer(question, cells) == '{"n": 7, "code": "007", "tags": ["a"], "ok": null}'
    assert example_answer(question, {"n": ""}) is None
    with pytest.raises(PromptError, match="n is '4,471', and must be a whole number"):
        example_answer(question, {"n": "4,471"})
