"""An `extract` question: the schema that its answer follows, and what is kept of that answer."""

import json
import re
from collections.abc import Mapping
from typing import Any

from rowmill.errors import PromptError
from rowmill.tasks.questions.spec import Question

# Left to itself, a small model repeats an item, or rambles, until the token limit.
MAX_ITEMS = 10
MAX_LENGTH = 300

_JSON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_SHOWN = {"str": "text", "int": "a whole number", "float": "a number", "bool": "true or false"}
_LARGEST = 10**15  # so that a run of digits ends too
_NOTHING = frozenset({"", "null", "none", "n/a", "unknown", "not mentioned", "not specified"})
_NUMBER = re.compile(r"\d+(?:[.,' ]\d+)*")
_NUMBER_WORDS = re.compile(
    r"\b(zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|twenty|thirty"
    r"|forty|fifty|sixty|seventy|eighty|ninety|hundred|thousand|million|billion|dozen|half|once"
    r"|twice|first|second|third)\b"
)


def answer_schema(question: Question) -> str:
    """As JSON text."""
    if question.fields is None:
        return json.dumps(_bounded(json.loads(question.schema or "{}")))
    properties = {name: _field_schema(kind) for name, kind in question.fields.items()}
    return json.dumps({"type": "object", "properties": properties, "required": list(properties)})


def _field_schema(kind: Any, nullable: bool = True) -> dict[str, Any]:
    if isinstance(kind, tuple):
        return {"enum": [*kind, None]}
    if isinstance(kind, list):
        items = _field_schema(kind[0], nullable=False)
        return {"type": ["array", "null"], "items": items, "maxItems": MAX_ITEMS}
    schema: dict[str, Any] = {"type": [_JSON_TYPES[kind], "null"][: 1 + nullable]}
    if kind == "str":
        schema["maxLength"] = MAX_LENGTH
    elif kind != "bool":
        schema |= {"minimum": -_LARGEST, "maximum": _LARGEST}
    return schema


def _bounded(part: Any) -> Any:
    """The user's schema, with a bound on each list that has none."""
    if isinstance(part, list):
        return [_bounded(item) for item in part]
    if not isinstance(part, dict):
        return part
    part = {k: v if k in ("const", "enum") else _bounded(v) for k, v in part.items()}
    kinds = part.get("type")
    if "array" in (kinds if isinstance(kinds, list) else [kinds]):
        least = max(part.get("minItems", 0), len(part.get("prefixItems", ())))
        part.setdefault("maxItems", max(MAX_ITEMS, least))
    return part


def shown_fields(question: Question) -> str:
    """What the prompt says of the answer's form."""
    if question.fields is None:
        return f"Reply with JSON that follows this schema: {question.schema}"
    lines = [f"- {name}: {_shown(kind)}" for name, kind in question.fields.items()]
    return "\n".join(["Reply with JSON that has these keys, or null if the text has none:", *lines])


def _shown(kind: Any) -> str:
    if isinstance(kind, tuple):
        return "one of " + ", ".join(kind)
    return f"a list, each {_SHOWN[kind[0]]}" if isinstance(kind, list) else _SHOWN[kind]


def held_by(state: str, fields: Mapping[str, Any], answer: Mapping[str, Any]) -> dict[str, Any]:
    """The answer, with null for each text or number that the model did not take from `state`.

    A small model fills every field, whatever the prompt says. Lists also lose their repeats.
    """
    text, kept = state.casefold(), {}
    for name, kind in fields.items():
        value = answer.get(name)
        if isinstance(value, list):
            value = [item for item in dict.fromkeys(value) if _is_held(item, text)] or None
        elif not isinstance(kind, tuple) and not _is_held(value, text):
            value = None
        kept[name] = value
    return kept


def _is_held(value: object, text: str) -> bool:
    if isinstance(value, str):  # half of it, so that a date or a name may be tidied
        words = [word.lstrip("0") or "0" for word in re.findall(r"\w+", value.casefold())]
        found = sum(len(word) for word in words if word in text)
        is_nothing = value.strip().casefold() in _NOTHING or not words
        return not is_nothing and 2 * found >= sum(map(len, words))
    if isinstance(value, int | float) and not isinstance(value, bool):
        runs = _NUMBER.findall(text)
        parts = [part for run in runs for part in (run, *run.split(), *re.split(r"\D", run))]
        return _digits(f"{value:f}") in map(_digits, parts) or bool(_NUMBER_WORDS.search(text))
    return True


def _digits(number: str) -> str:
    """The same for 1,250.50, 1.250,5 and 1250.5."""
    return "".join(str(int(digit)) for digit in re.findall(r"\d", number)).strip("0")


def example_answer(question: Question, known: object) -> str | None:
    """The JSON that the model should write for `fields`. Raises PromptError for a wrong type."""
    if not isinstance(known, Mapping):
        return (known.strip() or None) if isinstance(known, str) else None
    kinds = question.fields or {}
    values = {name: _typed(known.get(name), kind) for name, kind in kinds.items()}
    for name, value in values.items():
        kind = kinds[name]
        if kind in ("int", "float", "bool") and isinstance(value, str):
            raise PromptError(
                f"Its {name} is {value!r:.60}, and must be {_SHOWN[kind]}, as in JSON."
            )
    filled = any(value is not None for value in values.values())
    return json.dumps(values, ensure_ascii=False, default=str) if filled else None


def _typed(cell: object, kind: object) -> object:
    """A table's cells hold every value as text."""
    if isinstance(cell, str):
        cell = cell.strip() or None
    if isinstance(cell, str) and kind != "str" and not isinstance(kind, tuple):
        try:
            cell = json.loads(cell.lower() if kind == "bool" else cell)
        except (ValueError, RecursionError):
            return [cell] if isinstance(kind, list) else cell
    return int(cell) if kind == "int" and isinstance(cell, float) and cell.is_integer() else cell
