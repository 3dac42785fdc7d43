"""A prompt with {name} in place of a row's values."""

import copy
import json
import re
from collections.abc import Mapping

from rowmill.errors import PromptError

# Braces around a quote, a line break or nothing are JSON or code, and doubled ones are Jinja.
_FIELD = re.compile(r"""\{\{[^{}]*\}\}|\{(?!\s*['"}])([^{}"\r\n]+)\}""")


def field_text(value: object) -> str:
    """A value as it reads in a prompt: null is nothing, and lists and objects are JSON."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool | list | tuple | dict):
        try:
            return json.dumps(value, ensure_ascii=False, default=str)
        except (TypeError, ValueError, RecursionError) as error:
            raise PromptError(f"A field cannot be written as text: {error}.") from error
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    return str(value)


class RowTemplate:
    """A name is looked up as it stands: it has no attributes, indexes or formats."""

    def __init__(self, text: str) -> None:
        self.text = text
        matches = [match for match in _FIELD.finditer(text) if match[1] is not None]
        self.slots: tuple[str, ...] = tuple(match[1] for match in matches)
        self.fields = tuple(dict.fromkeys(self.slots))
        starts = [0, *(match.end() for match in matches)]
        ends = [*(match.start() for match in matches), len(text)]
        # One before each slot, and one after the last.
        self.literals = tuple(text[start:end] for start, end in zip(starts, ends, strict=True))

    @classmethod
    def of_field(cls, name: str) -> "RowTemplate":
        """One field and nothing else. Its name may hold braces or quotes."""
        template = cls("{field}")
        template.slots = template.fields = (name,)
        return template

    def between(self, before: str, after: str) -> "RowTemplate":
        """With more text at each end, whose braces name no field."""
        template, literals = copy.copy(self), [*self.literals]
        literals[0] = before + literals[0]
        literals[-1] += after
        template.text, template.literals = before + self.text + after, tuple(literals)
        return template

    def values(self, fields: Mapping[str, object]) -> dict[str, str]:
        """The text of each field that the prompt uses."""
        try:
            return {name: field_text(fields[name]) for name in self.fields}
        except KeyError as error:
            present = ", ".join(map(str, list(fields)[:20])) or "none"
            raise PromptError(
                f'The row has no field "{error.args[0]}", which the prompt uses. It has: {present}.'
            ) from None

    def render(self, fields: Mapping[str, object]) -> str:
        return self.fill(self.values(fields), self.literals)

    def fill(self, values: Mapping[str, str], literals: tuple[str, ...]) -> str:
        parts = [literals[0]]
        for position, name in enumerate(self.slots, 1):
            parts += values[name], literals[position]
        return "".join(parts)
