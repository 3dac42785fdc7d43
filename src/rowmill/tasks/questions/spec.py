"""A task's questions, checked. Their format is System One's, with `text` and `extract` added."""

import difflib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from rowmill.errors import RefusedError

MAX_QUESTIONS = 64
MAX_OPTIONS = 1000
MAX_OPTION_LENGTH = 500
MAX_FIELDS = 100
FIELD_TYPES = ("str", "int", "float", "bool")
YES_NO = ("true", "false")  # a yes_no question's options, as System One names them

_KEYS = {
    "choice": ("criteria",),
    "score": ("criteria",),
    "noul": ("criteria",),
    "text": ("max_new_tokens",),
    "extract": ("fields", "schema", "max_new_tokens"),
}
_SPELLED = {"yes": "true", "no": "false", "true": "true", "false": "false"}

Place = tuple[str | int, ...]


class SpecError(RefusedError):
    """`place` leads to the key at fault, so that a file's reader can add its line."""

    def __init__(self, place: Place, problem: str) -> None:
        spelled = "".join(f"[{s}]" if isinstance(s, int) else f".{s:.60}" for s in place)
        super().__init__(f"{spelled.lstrip('.') or 'The task'}: {problem}")
        self.place = place


@dataclass(frozen=True)
class Question:
    name: str
    type: str  # choice, score, noul, text or extract
    instructions: str
    options: tuple[str, ...] = ()  # a score's are its levels' numbers
    descriptions: tuple[Any, ...] = ()  # one an option: None, text or JSON
    fields: Mapping[str, Any] | None = None
    schema: str | None = None  # JSON text
    max_new_tokens: int | None = None

    @property
    def scored(self) -> bool:
        return bool(self.options)


def as_text(content: object) -> str:
    """System One lets instructions, descriptions and states be JSON as well as text."""
    if content is None or isinstance(content, str):
        return content or ""
    return json.dumps(content, ensure_ascii=False, default=str)


def parse_task(task: object) -> tuple[str | None, tuple[Question, ...]]:
    """Its state's template, if it has one, and its questions."""
    if not isinstance(task, Mapping):
        raise SpecError((), "it must be a mapping, with the keys state and questions.")
    _check_keys((), task, ("state", "questions"))
    state = task.get("state")
    if isinstance(state, Mapping):  # a line for each part
        state = "\n".join(f"{name}: {as_text(part)}" for name, part in state.items())
    if state is not None and not (isinstance(state, str) and state.strip()):
        raise SpecError(("state",), 'it must be text with a field in it, as in "{text}".')
    return state, parse_questions(task.get("questions"))


def parse_questions(questions: object) -> tuple[Question, ...]:
    if not isinstance(questions, Mapping) or not 0 < len(questions) <= MAX_QUESTIONS:
        raise SpecError(
            ("questions",),
            f"it must map 1 to {MAX_QUESTIONS} names to questions, as in "
            "urgent: {type: yes_no, instructions: Is it urgent?}.",
        )
    return tuple(parse_question(name, question) for name, question in questions.items())


def parse_question(name: object, given: object) -> Question:
    place: Place = ("questions", str(name))
    if not isinstance(name, str) or not name.strip():
        raise SpecError(place, "a question's name must be text that is not empty.")
    if not isinstance(given, Mapping):
        raise SpecError(place, "it must be a mapping, as in {type: yes_no, instructions: ...}.")
    kind = "noul" if given.get("type") == "yes_no" else given.get("type")
    if not isinstance(kind, str) or kind not in _KEYS:
        raise SpecError(
            (*place, "type"),
            f"it must be choice, yes_no, score, text or extract, not {kind!r:.60}.",
        )
    _check_keys(place, given, ("type", "instructions", *_KEYS[kind]))
    instructions = as_text(given.get("instructions")).strip()
    if kind in ("text", "extract"):
        return _written(place, name, kind, instructions, given)
    criteria = _criteria((*place, "criteria"), kind, given.get("criteria"))
    if kind == "noul" and not (instructions or any(criteria.values())):
        raise SpecError((*place, "instructions"), "it is missing. Write the question there.")
    return Question(name, kind, instructions, tuple(criteria), tuple(criteria.values()))


def _check_keys(place: Place, given: Mapping[Any, Any], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, 1)
            advice = f"Did you mean {close[0]}?" if close else f"Use: {', '.join(known)}."
            raise SpecError((*place, str(key)), f"there is no such key here. {advice}")


def _criteria(place: Place, kind: str, given: Any) -> dict[str, Any]:
    """Each option's description."""
    if kind == "noul":
        keys = given if isinstance(given, Mapping) else {}
        named = {_SPELLED.get(str(key).lower()): text for key, text in keys.items()}
        if (given and not keys) or None in named or len(named) != len(keys):
            raise SpecError(place, "it may describe only true and false, each once.")
        return {option: named.get(option) for option in YES_NO}
    if isinstance(given, Mapping) and kind == "choice":
        options = _options(place, list(given))
        return dict(zip(options, given.values(), strict=True))
    if not isinstance(given, list | tuple):
        wanted = "the options" if kind == "choice" else "the levels, the lowest first"
        raise SpecError(place, f"it must list {wanted}, as in [a, b, c].")
    if kind == "choice":
        return dict.fromkeys(_options(place, given))
    _options(place, [as_text(level) for level in given], longest=20 * MAX_OPTION_LENGTH)
    return {str(number): level for number, level in enumerate(given)}


def _options(place: Place, given: Collection[Any], longest: int = MAX_OPTION_LENGTH) -> list[str]:
    if not 0 < len(given) <= MAX_OPTIONS:
        raise SpecError(place, f"it must have 1 to {MAX_OPTIONS:,} options, not {len(given):,}.")
    options: dict[str, None] = {}
    for index, option in enumerate(given):
        text = as_text(option) if isinstance(option, str | int | float) else ""
        if not text.strip() or len(text) > longest:
            problem = f"an option must be text of 1 to {longest:,} characters, not {option!r:.60}."
            raise SpecError((*place, index), problem)
        if text in options:
            raise SpecError((*place, index), f"{text!r:.60} is there twice. Give each once.")
        options[text] = None
    return list(options)


def _written(place: Place, name: str, kind: str, asked: str, given: Mapping[str, Any]) -> Question:
    most = given.get("max_new_tokens")
    if most is not None and (type(most) is not int or most < 1):
        problem = f"it must be a whole number of at least 1, not {most!r:.60}."
        raise SpecError((*place, "max_new_tokens"), problem)
    if kind == "text":
        if not asked:
            raise SpecError((*place, "instructions"), "it is missing. Write the question there.")
        return Question(name, kind, asked, max_new_tokens=most)
    if ("fields" in given) == ("schema" in given):
        raise SpecError(place, "give either fields, as in {number: int, product: str}, or schema.")
    if "fields" in given:
        fields = _fields((*place, "fields"), given["fields"])
        return Question(name, kind, asked, fields=fields, max_new_tokens=most)
    from rowmill.text.schema import schema_text

    try:
        return Question(name, kind, asked, schema=schema_text(given["schema"]), max_new_tokens=most)
    except RefusedError as error:
        raise SpecError((*place, "schema"), str(error)) from error


def _fields(place: Place, given: object) -> dict[str, Any]:
    """Each field's kind: a type's name, a list of one such name, or a tuple of options."""
    if not isinstance(given, Mapping) or not 0 < len(given) <= MAX_FIELDS:
        raise SpecError(place, f"it must map 1 to {MAX_FIELDS} names to types, as in {{age: int}}.")
    fields: dict[str, Any] = {}
    for name, kind in given.items():
        listed = isinstance(kind, list | tuple)
        names = [getattr(each, "__name__", each) for each in (kind if listed else [kind])]
        if len(names) == 1 and names[0] in FIELD_TYPES:
            fields[str(name)] = names if listed else names[0]
        elif listed and len(names) > 1:
            fields[str(name)] = tuple(_options((*place, str(name)), kind))
        else:
            raise SpecError(
                (*place, str(name)),
                f"it must be {', '.join(FIELD_TYPES)}, a list of one of these such as [str], or a "
                f"list of options, not {kind!r:.60}.",
            )
    return fields
