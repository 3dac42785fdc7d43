import dataclasses
import datetime

import pydantic
import pytest

from rowmill.errors import PromptError
from rowmill.text.chat import ChatTemplate, checked_messages


def render(source, **fields):
    template = ChatTemplate(source, {}, datetime.date(2026, 1, 1), None)
    return template.render(checked_messages([{"role": "user", "content": "hi", **fields}]))


def test_a_template_can_make_dicts_and_namespaces():
    source = (
        "{% set n = namespace({'a': 1}, self=2) %}{% set n.a = n.a + n.self %}"
        "{{ n.a }} {{ dict(self=1) | tojson }} {{ dict.fromkeys('aa') | list }}"
    )
    assert render(source) == """3 {"self": 1} ['a']"""


@pytest.mark.parametrize(
    "source",
    [
        "{{ dict.update(messages[0], content='changed') }}",
        "{{ dict['a'].mro() }}",
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n.__html__ = 1 %}",
    ],
)
def test_a_template_cannot_reach_pythons_classes_through_dict_or_namespace(source):
    with pytest.raises(PromptError, match="refused the messages"):
        render(source)


def test_a_template_cannot_call_the_methods_of_a_messages_objects(tmp_path):
    with pytest.raises(PromptError, match="refused the messages"):
        render("{{ messages[0].files[0].touch() }}", files=[tmp_path / "made"])
    assert not (tmp_path / "made").exists()


def test_a_template_reads_the_fields_of_a_messages_objects():
    class Function(pydantic.BaseModel):
        name: str

    call = dataclasses.make_dataclass("Call", ["function"])(Function(name="add"))
    assert render("{{ messages[0].calls[0].function.name }}", calls=(call,)) == "add"
