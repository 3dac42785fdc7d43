"""A task as YAML or JSON, read so that each mistake can be given its line."""

import json
import re
from typing import Any

import yaml

from rowmill.errors import RefusedError
from rowmill.tasks.questions.spec import Place, Question, SpecError, parse_task

MAX_BYTES = 2**20
MAX_DEPTH = 80
MAX_VALUES = 200_000  # with every alias spelled out

_LOADER = yaml.CSafeLoader  # inside braces, PyYAML's Python loader ends a text at a question mark
# A surrogate pair as JSON escapes it. An escaped backslash also matches, so that it begins no pair.
_PAIR = re.compile(r"\\\\|(\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})")


def parse_task_file(name: str, text: str) -> tuple[str | None, tuple[Question, ...]]:
    if text.lstrip().startswith("{"):  # JSON is YAML, but for tabs and the way it escapes emoji
        text = _PAIR.sub(_unescape_pair, text.replace("\t", " "))
    tree = _Tree()
    try:
        _check_depth(name, text)
        root = yaml.compose(text, _LOADER)
        return parse_task(None if root is None else tree.value(root, ()))
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise RefusedError(
            f"{name}{f', line {mark.line + 1}' if mark else ''}: it is not valid YAML ({problem}). "
            "Indent with spaces, and put quotes around text that has a colon, a comma or a brace."
        ) from error
    except SpecError as error:
        raise RefusedError(f"{name}, line {tree.line(error.place)}: {error}") from error


def _unescape_pair(match: re.Match[str]) -> str:
    return str(json.loads(f'"{match[1]}"')) if match[1] else match[0]


def _check_depth(name: str, text: str) -> None:
    """Before the tree is built, which recurses in C."""
    depth = 0
    for event in yaml.parse(text, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise RefusedError(f"{name} is nested more than {MAX_DEPTH} deep.")


class _Tree:
    """Text stays as typed: by YAML's rules, the options no and 1.10 would be False and 1.1."""

    def __init__(self) -> None:
        self._lines: dict[Place, int] = {(): 1}

    def line(self, place: Place) -> int:
        """That of the nearest key that the file has."""
        return self._lines.get(place) or self.line(place[:-1])

    def value(self, node: yaml.Node, place: Place) -> Any:
        self._lines.setdefault(place, node.start_mark.line + 1)
        if len(place) > MAX_DEPTH or len(self._lines) > MAX_VALUES:
            problem = f"it has over {MAX_VALUES:,} values, or is nested over {MAX_DEPTH} deep."
            raise SpecError(place[:2], problem)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*place, at)) for at, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        if place[2:3] == ("schema",) and place[-2] == "type" and isinstance(place[-1], int):
            return node.value  # in type: [string, null], null is the name of a type
        return _scalar(node, typed=place[2:3] in (("schema",), ("max_new_tokens",)))

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        if place == ("state",) and node.flow_style and not any(v.value for _, v in node.value):
            raise SpecError(place, 'put it in quotes, as in state: "{text}".')
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise SpecError(place, "a key must be text. Put quotes around text with braces.")
            name = key.value
            self._lines[*place, name] = key.start_mark.line + 1
            if name in mapping:
                raise SpecError((*place, name), "this key is there twice. Give each once.")
            if len(place) == 2 and node.flow_style and not value.value and " " in name:
                raise SpecError((*place, name), "put quotes around text that has a comma.")
            mapping[name] = self.value(value, (*place, name))
        return mapping


def _scalar(node: Any, *, typed: bool) -> Any:
    if not node.style and node.value in ("", "~", "null"):
        return None
    if not node.style and typed:
        try:
            return json.loads(node.value.lower())
        except ValueError:
            pass
    return node.value
