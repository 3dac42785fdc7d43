"""Whatever a user writes as a prompt or a task, a job answers or is refused."""

import json

import pytest
import yaml
from support.fuzzing import ODD_TEXTS, damaged, disturbed, fuzz
from support.jobs import read_rows, write_rows

import rowmill
from rowmill.errors import RefusedError
from rowmill.text.template import RowTemplate

ROW = {"subject": "Lid {text}", "text": "It came late.", "a b": [1, {"c": None}]}
PROMPT = 'Subject: {subject}\n{text} {a b}\nReply as {"kind": "..."}, not {{ text }} or {}.'
TASK = """\
state: "Subject: {subject}\\n{text}"
questions:
  team: &team {type: choice, instructions: The team, criteria: {billing: Refunds, other: null}}
  again: *team
  urgent: {type: yes_no, instructions: "Is it urgent?", criteria: {true: Today}}
  anger: {type: score, instructions: "How angry?", criteria: [calm, cross]}
  summary:
    type: text
    instructions: |
      Sum it up.
    max_new_tokens: 3
  order: {type: extract, fields: {number: int, size: [S, M], parts: [str]}, max_new_tokens: 9}
  gift:
    type: extract
    max_new_tokens: 9
    schema: {type: object, properties: {wrap: {type: string, maxLength: 2}}, required: [wrap]}
"""
YAML = ["&a ", "*a", "*team", "<<: ", "!!binary ", "!!python/name:os.getcwd ", "---\n", "? ", "~"]


@pytest.fixture(scope="module")
def job(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    rows = write_rows(folder / "rows.jsonl", [ROW])

    def run(**settings):
        try:
            rowmill.run(rows, folder / "out.jsonl", model=llm, restart=True, **settings)
        except RefusedError as error:
            assert len(str(error)) < 2000
            return "refused"
        (row,) = read_rows(folder / "out.jsonl")
        assert ROW.items() <= row.items()
        return "answered"

    with rowmill.LLM(tiny_model, threads=1, devices=["cpu"]) as llm:
        yield run


def test_a_template_keeps_every_character_that_is_not_a_field():
    def attempt(draw):
        template = RowTemplate(text := damaged(draw, PROMPT, ODD_TEXTS))
        assert template.render({name: f"{{{name}}}" for name in template.fields}) == text
        return len(template.slots)

    assert fuzz(attempt, 500) >= {2, 3, 4}


def test_a_damaged_prompt_is_answered_or_refused(job):
    def attempt(draw):
        return job(prompt=damaged(draw, PROMPT, ODD_TEXTS), max_new_tokens=1)

    assert fuzz(attempt, 20) == {"answered", "refused"}


def test_a_damaged_task_file_is_answered_or_refused(job, tmp_path):
    task = yaml.safe_load(TASK)

    def attempt(draw):
        text = draw.choice([TASK, json.dumps(disturbed(draw, task))])
        if text == TASK or draw.random() < 0.2:
            text = damaged(draw, text, ODD_TEXTS + YAML)
        (tmp_path / "task.yaml").write_text(text, "utf-8")
        return job(task=tmp_path / "task.yaml")

    assert fuzz(attempt, 20) == {"answered", "refused"}
