import json

import pytest

from rowmill.errors import RefusedError
from rowmill.tasks.questions.task_file import parse_task_file

TRIAGE = """\
state: "Subject: {subject}\\n{text}"
questions:
  team: {type: choice, instructions: Which team?, criteria: {billing: Charges, shipping: null}}
  urgent: {type: yes_no, instructions: Is it urgent?, criteria: {yes: Today}}
  anger: {type: score, instructions: How angry?, criteria: [calm, annoyed, furious]}
  summary: {type: text, instructions: Summarise it., max_new_tokens: 30}
  order: {type: extract, fields: {number: int, tags: [str], size: [S, M]}}
"""


def test_the_five_types_are_read():
    state, (team, urgent, anger, summary, order) = parse_task_file("t.yaml", TRIAGE)
    assert state == "Subject: {subject}\n{text}"
    assert (team.options, team.descriptions) == (("billing", "shipping"), ("Charges", None))
    assert (urgent.type, urgent.descriptions) == ("noul", ("Today", None))
    assert (anger.options, anger.descriptions[2]) == (("0", "1", "2"), "furious")
    assert summary.max_new_tokens == 30
    assert order.fields == {"number": "int", "tags": ["str"], "size": ("S", "M")}


def test_options_stay_as_typed_and_a_schema_keeps_its_types():
    text = """questions:
      a: {type: choice, criteria: [no, 1.10, 007, on, 2024-01-02]}
      b: {type: extract, schema: {type: array, maxItems: 2, items: {enum: [no, true]}}}"""
    _, (a, b) = parse_task_file("t.yaml", text)
    assert a.options == ("no", "1.10", "007", "on", "2024-01-02")
    assert json.loads(b.schema) == {"type": "array", "maxItems": 2, "items": {"enum": ["no", True]}}


def test_null_among_a_schemas_types_needs_no_quotes():
    text = "questions: {a: {type: extract, schema: {type: [string, null], enum: [x, null]}}}"
    _, (a,) = parse_task_file("t.yaml", text)
    assert json.loads(a.schema) == {"type": ["string", "null"], "enum": ["x", None]}


def test_json_may_have_tabs_and_escaped_emoji():
    options = ("\U0001f600", "a/b", "\\\U0001f600", r"\ud83d\ude00")
    task = {"questions": {"mood": {"type": "choice", "criteria": options}}}
    _, (mood,) = parse_task_file("t.json", json.dumps(task, indent="\t"))
    assert mood.options == options


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("type: score", "type: scale", "line 5: questions.anger.type: it must be choice"),
        ("instructions: How", "instruction: How", "line 5: .*Did you mean instructions"),
        ("annoyed, furious", "calm", r"line 5: questions.anger.criteria\[1\]: 'calm' is there twi"),
        ("  anger:", "  team:", "line 5: questions.team: this key is there twice"),
        ("number: int", "number: integer", "line 7: questions.order.fields.number: it must be"),
        ("tokens: 30", "tokens: lots", "line 6: questions.summary.max_new_tokens"),
        ("{yes: Today}", "{maybe: Today}", "line 4: questions.urgent.criteria"),
        ("Is it urgent?", "Well, is it urgent?", "line 4: .*quotes around text that has a comma"),
        ('"Subject: {subject}\\n{text}"', "{text}", "line 1: state: put it in quotes"),
        ("  summary:", "\tsummary:", "line 6: it is not valid YAML"),
        ("questions:", "question:", "line 2: question: .*Did you mean questions"),
        (TRIAGE, "", "line 1: The task: it must be a mapping"),
        (TRIAGE, r'{"state": "\ud8zz\udczz"}', "line 1: it is not valid YAML"),
        (TRIAGE, "[" * 100_000, "nest"),
        (TRIAGE, "a: &a [*a]", "nested over"),
    ],
)
def test_a_mistake_is_refused_by_its_line_and_key(old, new, message):
    with pytest.raises(RefusedError, match=f"t.yaml.*{message}"):
        parse_task_file("t.yaml", TRIAGE.replace(old, new))


def test_aliases_that_multiply_are_refused():
    lines = ["a0: &a0 [x]", *(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]" for n in range(1, 12))]
    with pytest.raises(RefusedError, match="over 200,000 values"):
        parse_task_file("t.yaml", "\n".join(lines))
